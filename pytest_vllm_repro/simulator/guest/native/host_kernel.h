/* What every kernel that was translated for the host includes. */
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>

#include "floats.h"
#include "kernel_abi.h"

enum { ILLEGAL_ADDRESS = 700, ASSERTION_FAILED = 710, MISALIGNED_ADDRESS = 716, BUDGET_SPENT = -2, OVERRUN = 1 };

/* How many more addresses a kernel may check, where it runs only for that. */
static int64_t budget;

/* The storage of each parameter's tensor. */
static const Range *storages;

static inline int is_within(uint64_t address, Range *known, int parameter) {
    Range own = storages[parameter];
    if (address < own.start || address >= own.end) return 0;
    *known = (Range){own.start > known->start ? own.start : known->start, own.end < known->end ? own.end : known->end};
    return 1;
}

/* Faults as the card's page tables would, and also outside the tensor that the pointer came from.
 * `known` is the part of memory that this instruction last touched. */
#define CHECK(address, size, known, is_in_its_tensor) \
    if (__builtin_expect((address) - known.start >= known.end - known.start, 0)) { \
        if (!reachable(address, &known)) return ILLEGAL_ADDRESS; \
        if (!(is_in_its_tensor)) return OVERRUN; \
    } \
    if ((address) % size) return MISALIGNED_ADDRESS

/* A page that is never written costs no RAM. */
#define STORE(cell, value) { __typeof__(cell) stored = value; if (cell != stored) cell = stored; }

/* Adds a block of a matrix product, whose sums stay in registers. */
#define ROW(first, row, columns) *(Sixteen *)(first + (row) * columns)
#define ADD_4_BY_16(total, left, right, depth, columns) { \
    typedef __typeof__(*total) Sixteen __attribute__((vector_size(16 * sizeof *total), aligned(4))); \
    Sixteen a = ROW(total, 0, columns), b = ROW(total, 1, columns), c = ROW(total, 2, columns), d = ROW(total, 3, columns); \
    for (int step = 0; step < depth; step++) { \
        Sixteen factor = ROW(right, step, columns); \
        a += (left)[step] * factor, b += (left)[step + depth] * factor; \
        c += (left)[step + 2 * depth] * factor, d += (left)[step + 3 * depth] * factor; \
    } \
    ROW(total, 0, columns) = a, ROW(total, 1, columns) = b, ROW(total, 2, columns) = c, ROW(total, 3, columns) = d; \
}

static inline double rsqrt(double value) { return 1 / sqrt(value); }
static inline float rsqrtf(float value) { return 1 / sqrtf(value); }

/* PTX's directed rounding and its operations on bits. */
static inline float rounded_towards(double exact, float limit) {
    float nearest = exact;
    return (limit > exact ? nearest < exact : nearest > exact) ? nextafterf(nearest, limit) : nearest;
}
static inline float power_of_two_beside(float value, int above) {
    uint32_t bits = encode_f32(fabsf(value)) + (above ? 0x7fffff : 0) & 0x7f800000;
    return value != value ? value : decode_f32(bits < 0x7f000000 ? bits : 0x7f000000);
}
static inline double rectified(double value) { return value < 0 ? 0 : value; }
static inline int highest_bit(uint64_t bits) { return bits ? 63 - __builtin_clzll(bits) : -1; }
static inline uint64_t reverse_bits(uint64_t bits) {
    uint64_t result = 0;
    for (int place = 0; place < 64; place++) result = result << 1 | bits >> place & 1;
    return result;
}
static inline uint64_t low_bits(uint32_t count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }
static inline uint64_t extract_bits(__int128 bits, uint32_t first, uint32_t count, int is_signed) {
    uint64_t field = (uint64_t)(bits >> (first < 64 ? first : 64)) & low_bits(count);
    return is_signed && count && count < 64 && field >> (count - 1) ? field | ~low_bits(count) : field;
}
static inline uint64_t insert_bits(uint64_t field, uint64_t bits, uint32_t first, uint32_t count) {
    return first < 64 ? bits & ~(low_bits(count) << first) | (field & low_bits(count)) << first : bits;
}
static inline uint32_t permute_bytes(uint64_t low, uint64_t high, uint32_t selectors) {
    uint32_t result = 0;
    for (int place = 0; place < 4; place++, selectors >>= 4) {
        uint8_t byte = (high << 32 | low) >> (selectors & 7) * 8;
        result |= (uint32_t)(uint8_t)(selectors & 8 ? -(byte >> 7) : byte) << place * 8;
    }
    return result;
}
static inline uint32_t look_up_bits(uint32_t a, uint32_t b, uint32_t c, uint32_t table) {
    uint32_t result = 0;
    for (int row = 0; row < 8; row++)
        if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
}

/* A card's integer division never traps, and its conversions from floating point saturate. */
static inline uint64_t divide_signed(int64_t a, int64_t b) { return !b ? -1 : b == -1 ? -(uint64_t)a : (uint64_t)(a / b); }
static inline uint64_t remainder_signed(int64_t a, int64_t b) { return !b ? a : b == -1 ? 0 : a % b; }
static inline uint64_t to_signed(double value, int bits) {
    uint64_t limit = 1ull << (bits - 1);
    return value != value ? 0 : value >= limit ? limit - 1 : value <= -(double)limit ? -limit : (uint64_t)(int64_t)value;
}
static inline uint64_t to_unsigned(double value, int bits) {
    return !(value > 0) ? 0 : value >= ldexp(1, bits) ? ~0ull : (uint64_t)value;
}

/* What every Triton kernel that was translated for the host includes. */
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
typedef float Sixteen __attribute__((vector_size(64), aligned(4)));
static inline void add_4_by_16(float *total, const float *left, const float *right, int depth, int columns) {
#define ROW(of, row) *(Sixteen *)(of + (row) * columns)
    Sixteen a = ROW(total, 0), b = ROW(total, 1), c = ROW(total, 2), d = ROW(total, 3);
    for (int k = 0; k < depth; k++, left++) {
        Sixteen factor = ROW(right, k);
        a += left[0] * factor, b += left[depth] * factor, c += left[2 * depth] * factor, d += left[3 * depth] * factor;
    }
    ROW(total, 0) = a, ROW(total, 1) = b, ROW(total, 2) = c, ROW(total, 3) = d;
}

static inline double rsqrt(double value) { return 1 / sqrt(value); }
static inline float rsqrtf(float value) { return 1 / sqrtf(value); }

/* PTX's prmt and lop3. */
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

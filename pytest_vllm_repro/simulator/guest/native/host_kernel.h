/* What every Triton kernel that was translated for the host includes. */
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>

#include "floats.h"
#include "kernel_abi.h"

enum { ILLEGAL_ADDRESS = 700, ASSERTION_FAILED = 710, MISALIGNED_ADDRESS = 716, BUDGET_SPENT = -2 };

/* How many more addresses a kernel may check, where it runs only for that. */
static int64_t budget;

/* Faults as the card's page tables would. `known` is the allocation that this instruction last touched. */
#define CHECK(address, size, known) \
    if (__builtin_expect((address) - known.start >= known.end - known.start, 0) && !reachable(address, &known)) \
        return ILLEGAL_ADDRESS; \
    if ((address) % size) return MISALIGNED_ADDRESS

/* A page that is never written costs no RAM. */
#define STORE(cell, value) { __typeof__(cell) stored = value; if (cell != stored) cell = stored; }

static inline double rsqrt(double value) { return 1 / sqrt(value); }
static inline float rsqrtf(float value) { return 1 / sqrtf(value); }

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

/* Narrow floating-point formats, held as `float` and rounded to the nearest even value. */
#pragma once
#include <math.h>
#include <stdint.h>

static inline uint32_t encode_f32(float value) { return (union { float value; uint32_t bits; }){value}.bits; }
static inline float decode_f32(uint32_t bits) { return (union { uint32_t bits; float value; }){bits}.value; }
static inline uint64_t encode_f64(double value) { return (union { double value; uint64_t bits; }){value}.bits; }
static inline double decode_f64(uint64_t bits) { return (union { uint64_t bits; double value; }){bits}.value; }

static inline float decode_bf16(uint32_t bits) { return decode_f32(bits << 16); }
static inline uint32_t encode_bf16(float value) {
    uint32_t bits = encode_f32(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* `largest` is the code of the largest finite value. The codes above it are infinity, where there is one, and NaN. */
static inline float decode_narrow(uint32_t bits, int exponent_bits, int mantissa_bits, uint32_t largest) {
    uint32_t sign = 1u << (exponent_bits + mantissa_bits), magnitude = bits & (sign - 1), bias = (1 << (exponent_bits - 1)) - 1;
    float value = magnitude > largest ? (magnitude % (1u << mantissa_bits) ? NAN : INFINITY)
                : magnitude >> mantissa_bits ? decode_f32((magnitude << (23 - mantissa_bits)) + ((127 - bias) << 23))
                : magnitude * decode_f32((128 - bias - mantissa_bits) << 23);
    return bits & sign ? -value : value;
}

/* Values that are too large get the code `overflow`. */
static inline uint32_t encode_narrow(float value, int exponent_bits, int mantissa_bits, uint32_t overflow) {
    uint32_t sign = 1u << (exponent_bits + mantissa_bits), bias = (1 << (exponent_bits - 1)) - 1, dropped = 23 - mantissa_bits;
    uint32_t bits = encode_f32(fabsf(value)), code;
    if (value != value) return sign - 1;
    if (bits >> 23 > 127 - bias) code = (bits - ((127 - bias) << 23) + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
    else code = rintf(fabsf(value) * decode_f32((126 + bias + mantissa_bits) << 23));
    return (code < overflow ? code : overflow) | (signbit(value) ? sign : 0);
}

static inline float decode_f16(uint32_t bits) { return decode_narrow(bits, 5, 10, 0x7bff); }
static inline uint32_t encode_f16(float value) { return encode_narrow(value, 5, 10, 0x7c00); }
/* A card's conversions to 8 bits saturate. */
static inline float decode_f8E4M3FN(uint32_t bits) { return decode_narrow(bits, 4, 3, 0x7e); }
static inline uint32_t encode_f8E4M3FN(float value) { return encode_narrow(value, 4, 3, 0x7e); }
static inline float decode_f4E2M1(uint32_t bits) { return decode_narrow(bits, 2, 1, 7); }
static inline uint32_t encode_f4E2M1(float value) { return encode_narrow(value, 2, 1, 7); }
/* A block's scale: a power of two. */
static inline float decode_f8E8M0(uint32_t bits) { return bits == 255 ? NAN : ldexpf(1, (int)bits - 127); }
static inline uint32_t encode_f8E8M0(float power) { return encode_f32(power) >> 23 & 255; }
static inline float decode_f8E5M2(uint32_t bits) { return decode_narrow(bits, 5, 2, 0x7b); }
static inline uint32_t encode_f8E5M2(float value) { return encode_narrow(value, 5, 2, 0x7b); }

/* Philox4x32-10, the generator behind torch's random numbers on a card. */
#pragma GCC optimize("tree-vectorize", "fp-contract=off", "no-trapping-math", "no-math-errno")
#include <string.h>

#include "floats.h"

enum { BLOCK = 256 };
typedef enum { FLOAT32, BFLOAT16, FLOAT16 } Format;

#ifdef __x86_64__
#define WITH_WIDE_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WITH_WIDE_VECTORS
#endif

/* Fills `out`, as [round, word, thread], with numbers above `start` and up to `start + span`. One that rounds to
 * `excluded` becomes `start`. A thread's number is its subsequence, and `threads` is a multiple of BLOCK. */
WITH_WIDE_VECTORS
void simulator_philox(void *out, Format format, uint64_t count, uint64_t seed, uint64_t counter, uint64_t threads,
                      float start, float span, float excluded) {
    for (uint64_t round = 0; round < count; round += 4 * threads, counter++)
        for (uint64_t block = 0; block < threads; block += BLOCK) {
            uint32_t words[4][BLOCK];
            for (uint32_t thread = 0; thread < BLOCK; thread++) {
                uint32_t a = counter, b = counter >> 32, c = block + thread, d = 0, low_key = seed, high_key = seed >> 32;
#pragma GCC unroll 10
                for (int step = 0; step < 10; step++, low_key += 0x9E3779B9, high_key += 0xBB67AE85) {
                    uint64_t first = 0xD2511F53ull * a, second = 0xCD9E8D57ull * c;
                    a = second >> 32 ^ b ^ low_key, b = second, c = first >> 32 ^ d ^ high_key, d = first;
                }
                words[0][thread] = a, words[1][thread] = b, words[2][thread] = c, words[3][thread] = d;
            }
            for (uint64_t word = 0, at = round + block; word < 4 && at < count; word++, at += threads) {
#define STORE(Bits, name) { \
    Bits stored[BLOCK]; \
    for (int thread = 0; thread < BLOCK; thread++) { \
        uint32_t bits = encode_##name((words[word][thread] * 0x1p-32f + 0x1p-33f) * span + start); \
        stored[thread] = decode_##name(bits) == excluded ? encode_##name(start) : bits; \
    } \
    memcpy((Bits *)out + at, stored, sizeof(Bits) * (count - at < BLOCK ? count - at : BLOCK)); \
}
                if (format == FLOAT32) STORE(uint32_t, f32)
                else if (format == BFLOAT16) STORE(uint16_t, bf16)
                else STORE(uint16_t, f16)
            }
        }
}

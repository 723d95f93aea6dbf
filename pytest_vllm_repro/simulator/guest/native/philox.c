/* Philox4x32-10, the generator behind torch's random numbers on a card. */
#include "simulator.h"

/* Fills `unit`, as [round, word, thread], with numbers above 0 and up to 1. A thread's number is its subsequence. */
__attribute__((optimize("tree-vectorize")))
void simulator_philox(float *unit, uint64_t seed, uint64_t first_round, uint64_t rounds, uint64_t threads) {
    for (uint64_t counter = first_round; counter < first_round + rounds; counter++, unit += 4 * threads)
#pragma GCC ivdep
        for (uint64_t thread = 0; thread < threads; thread++) {
            uint32_t a = counter, b = counter >> 32, c = thread, d = 0, low_key = seed, high_key = seed >> 32;
#pragma GCC unroll 10
            for (int step = 0; step < 10; step++, low_key += 0x9E3779B9, high_key += 0xBB67AE85) {
                uint64_t first = 0xD2511F53ull * a, second = 0xCD9E8D57ull * c;
                a = second >> 32 ^ b ^ low_key, b = second, c = first >> 32 ^ d ^ high_key, d = first;
            }
#define PUT(word, bits) unit[word * threads + thread] = bits * 0x1p-32f + 0x1p-33f
            PUT(0, a), PUT(1, b), PUT(2, c), PUT(3, d);
        }
}

/* Unpacks quantised weights, for which torch's operators would take five passes. */
#include <stddef.h>
#include <stdint.h>

/* A row holds `count` fields of 4 or 8 bits, lowest first. Each one's value goes to its place in that row of `out`. */
void simulator_unpack(float *out, const uint8_t *fields, size_t rows, size_t row_bytes, size_t count, size_t bits,
                      const int32_t *places, const float *values) {
    for (; rows--; fields += row_bytes, out += count)
        if (bits == 8)
            for (size_t at = 0; at < count; at++) out[places[at]] = values[fields[at]];
        else
            for (size_t at = 0; at < count; at += 2) {
                out[places[at]] = values[fields[at / 2] & 15];
                out[places[at + 1]] = values[fields[at / 2] >> 4];
            }
}

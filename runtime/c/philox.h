/* Dropout bits. graph/philox.py defines them; this must give the same. */
#include <stdint.h>
#include <string.h>

typedef struct {
    int64_t seed0, seed1, threshold;
} Dropout;

/* keep[i] is whether the element with index start + i is kept. */
static void keep_run(uint8_t *keep, int64_t start, int64_t count, Dropout dropout, int64_t step) {
    enum { BLOCKS = 32 };
    const uint32_t threshold = dropout.threshold;
    uint8_t kept[4 * BLOCKS];
    while (count > 0) {
        const uint64_t first = start >> 2;
        uint32_t a[BLOCKS], b[BLOCKS], c[BLOCKS], d[BLOCKS], key0 = dropout.seed0, key1 = dropout.seed1;
        for (int i = 0; i < BLOCKS; i++) {
            a[i] = (uint32_t)first + i;
            b[i] = (uint32_t)(first >> 32) + (a[i] < (uint32_t)first);
            c[i] = step, d[i] = step >> 32;
        }
        for (int round = 0; round < 10; round++, key0 += 0x9E3779B9u, key1 += 0xBB67AE85u) {
#pragma omp simd
            for (int i = 0; i < BLOCKS; i++) {
                const uint32_t left = a[i], right = c[i];
                a[i] = (uint32_t)((uint64_t)right * 0xCD9E8D57u >> 32) ^ b[i] ^ key0;
                c[i] = (uint32_t)((uint64_t)left * 0xD2511F53u >> 32) ^ d[i] ^ key1;
                b[i] = right * 0xCD9E8D57u;
                d[i] = left * 0xD2511F53u;
            }
        }
        for (int i = 0; i < BLOCKS; i++) {
            kept[4 * i] = a[i] <= threshold, kept[4 * i + 1] = b[i] <= threshold;
            kept[4 * i + 2] = c[i] <= threshold, kept[4 * i + 3] = d[i] <= threshold;
        }
        const int64_t skipped = start & 3, ready = 4 * BLOCKS - skipped, used = count < ready ? count : ready;
        memcpy(keep, kept + skipped, used);
        keep += used, start += used, count -= used;
    }
}

/* AVX512-BF16 and AMX in plain C, after the pseudocode in Intel's Software Developer's Manual, volume 2. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static float emulated_dot(float sum, const void *a, const void *b) {
    for (int i = 1; i >= 0; i--) {
        union { uint32_t bits; float real; } x = {(uint32_t)((const uint16_t *)a)[i] << 16}, y = {(uint32_t)((const uint16_t *)b)[i] << 16};
        sum += x.real * y.real;
    }
#ifdef FAULT
    sum += 1;
#endif
    return sum;
}

static _Thread_local float emulated_tiles[8][16][16];
static _Thread_local int emulated_amx_is_on;

static void emulated_start(const uint8_t *shapes) {
    uint8_t wanted[64] = {1};
    for (int n = 0; n < 8; n++) wanted[16 + 2 * n] = 64, wanted[48 + n] = 16;
    if (memcmp(shapes, wanted, 64)) abort();
    emulated_amx_is_on = 1;
}

static void emulated_product(int sum, int a, int b) {
    if (!emulated_amx_is_on || sum == a || sum == b || a == b) abort();
    for (int i = 0; i < 16; i++)
        for (int k = 0; k < 16; k++)
            for (int j = 0; j < 16; j++)
                emulated_tiles[sum][i][j] = emulated_dot(emulated_tiles[sum][i][j], &emulated_tiles[a][i][k], &emulated_tiles[b][k][j]);
}

#define AMX_START(shapes) emulated_start((const uint8_t *)(shapes))
#define AMX_STOP() emulated_amx_is_on = 0
#define AMX_ZERO(n) memset(emulated_tiles[n], 0, 1024)
#define AMX_LOAD(n, m) for (int r = 0; r < 16; r++) memcpy(emulated_tiles[n][r], (m).at + r * (m).row, 64)
#define AMX_STORE(n, m) for (int r = 0; r < 16; r++) memcpy((m).at + r * (m).row, emulated_tiles[n][r], 64)
#define AMX_ADD_PRODUCT emulated_product
#define ADD_DOTS(sum, a, b) for (int n = 0; n < LANES; n++) sum[n] = emulated_dot(sum[n], &(float){(a)[n]}, &(float){(b)[n]})

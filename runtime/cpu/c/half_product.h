/* The same as `product.h`, for operands in half precision and sums that are floats.

   Two neighbours along the summed dimension make a pair, which is moved about as one float. That is the form in which
   the instructions of AVX512-BF16 (DOTS) and AMX take them. Without either (WIDENED), packing makes floats of them.
   HALF is 1 for bfloat16 and 2 for float16. */
#define WIDENED 0
#define DOTS 1
#define AMX 2
#if METHOD == AMX
#define TILE_VECTORS (128 / VECTOR_BYTES)
#elif METHOD == DOTS
#ifndef ADD_DOTS
#define ADD_DOTS(sum, a, b) __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#endif
#define ADD_PRODUCT ADD_DOTS
#endif
#include "product.h"
#include "pairs.h"
#if METHOD == AMX
#include "amx.h"
#endif

static void multiply_halves(Matrix c, Halves a, Halves b, const Product *s, float *panels) {
    const int64_t deep = part_of(s->depth, MOST_DEPTH * PER_FLOAT, 32), stride = deep / PER_FLOAT + LINE / 4;
    const int64_t wide = part_of(s->columns, s->block_elements / (deep / PER_FLOAT), 2 * BAND);
    const int64_t high = part_of(s->rows, s->strip_elements / stride, 3 * BAND);
    const Matrix strips = {panels + s->block_elements, stride, 1};
#if METHOD == AMX
    AMX_START(&AMX_SHAPES);
#endif
    for (int64_t top = 0; top < s->rows; top += high)
        for (int64_t k = 0; k < s->depth; k += deep) {
            const int64_t rows = least(high, s->rows - top), depth = least(deep, s->depth - k);
            const int64_t floats = round_up(depth, 32) / PER_FLOAT, adding = k || s->adding;
            pack_halves(strips.at, stride, 0, a, top, rows, k, depth);
            for (int64_t j = 0; j < s->columns; j += wide) {
                const int64_t columns = least(wide, s->columns - j);
                pack_halves(panels, floats, 1, b, j, columns, k, depth);
#if METHOD == AMX
                multiply_in_amx(from(c, top, j), strips, panels, rows, columns, floats, adding);
#else
                const int64_t next_j = j + wide < s->columns ? j + wide : 0, next_k = next_j ? k : k + deep;
                Ahead block = halves_ahead(b, next_j, least(wide, s->columns - next_j), next_k, least(deep, s->depth - next_k));
                for (int64_t i = 0; i < rows; i += TILE_ROWS) {
                    Ahead strip = ahead_of(from(strips, i + TILE_ROWS, 0), least(TILE_ROWS, rows - i - TILE_ROWS), floats);
                    sweep(TILE_ROWS, from(c, top + i, j), from(strips, i, 0), panels, least(TILE_ROWS, rows - i), columns,
                          floats, adding, &strip, &block);
                }
#endif
            }
        }
#if METHOD == AMX
    AMX_STOP();
#endif
}

/* dropout_gen_mask, or with AS_WORDS random_words, for a slice made of runs of consecutive indices. */
#include "philox.h"

typedef struct {
    int64_t runs, length;
    Dropout dropout;
} Masking;

static void draw_run(int64_t *out, int64_t start, int64_t count, Dropout key, int64_t step) {
    Pairs blocks[2];
    for (int i = 0; i < WORDS; i++) blocks[i % 2][i / 2] = (start >> 2) + i;
    for (int64_t done = -(start & 3); done < count; done += 4 * WORDS, blocks[0] += WORDS, blocks[1] += WORDS) {
        Words words[4];
        draw_blocks(words, blocks, key, step);
        for (int64_t i = done < 0 ? -done : 0; i < 4 * WORDS && done + i < count; i++) out[done + i] = words[i % 4][i / 4];
    }
}

/* arrays: the result, the index at which each run starts, the step. */
void KERNEL(void *const *arrays, const Masking *shape) {
    const int64_t *starts = arrays[1], step = *(const int64_t *)arrays[2];
    for (int64_t run = 0; run < shape->runs; run++)
        if (AS_WORDS) draw_run((int64_t *)arrays[0] + run * shape->length, starts[run], shape->length, shape->dropout, step);
        else keep_run((uint8_t *)arrays[0] + run * shape->length, starts[run], shape->length, shape->dropout, step);
}

/* Attention of one query for each head, with no dropout. The keys and values, of type STORED, are read where they lie,
   and only from the first to the last that a boolean mask shows. All rows are dense. */
#define TILE_VECTORS 1
#include "stored.h"
#include "scores.h"

enum { Q, K, V, MASK, OUT, LOG_TOTAL, TENSORS };
enum { OFFSETS = TENSORS, SCALE, SCRATCH };
enum { NO_MASK, BOOLEAN_MASK, ADDED_MASK };
enum { TOGETHER = 4 }; /* vectors of the result that are summed at a time */


typedef struct {
    int64_t heads, keys, size, value_size, mask, k_row, v_row, mask_column;
} Shape;

/* Of LANES keys, of which `count` exist. */
SW_INLINE Vector scores_of(const REAL *q, const STORED *k, int64_t count, const Shape s) {
    Vector sums[LANES] = {{0}};
    int64_t d = 0;
    for (; d + LANES <= s.size; d += LANES)
        UNROLLED for (int n = 0; n < LANES; n++) sums[n] += *(const Vector *)(q + d) * vector_at(k + least(n, count - 1) * s.k_row + d);
    Vector totals = sums_of(sums);
    for (; d < s.size; d++)
        for (int n = 0; n < least(LANES, count); n++) totals[n] += q[d] * element_at(k + n * s.k_row + d);
    return totals;
}

SW_INLINE void weighted_sum(REAL *out, const REAL *weights, const STORED *v, int64_t count, int64_t stride, REAL share, const int width) {
    Vector sums[TOGETHER] = {{0}};
    for (int64_t j = 0; j < count; j++)
        UNROLLED for (int n = 0; n < width; n++) sums[n] += weights[j] * vector_at(v + j * stride + n * LANES);
    UNROLLED for (int n = 0; n < width; n++) ((Vector *)out)[n] = sums[n] * share;
}

void KERNEL(void *const *arrays, const Shape *shape) {
    const Shape s = *shape;
    const REAL scale = *(const double *)arrays[SCALE];
    REAL *restrict scores = arrays[SCRATCH];
    for (int64_t head = 0; head < s.heads; head++) {
        const int64_t *at = (const int64_t *)arrays[OFFSETS] + head * TENSORS;
        const uint8_t *shown = (const uint8_t *)arrays[MASK] + at[MASK];
        int64_t start = 0, stop = s.keys;
        if (s.mask == BOOLEAN_MASK) {
            for (uint64_t word; s.mask_column == 1 && stop >= 8 && (memcpy(&word, shown + stop - 8, 8), !word);) stop -= 8;
            while (stop > 0 && !shown[(stop - 1) * s.mask_column]) stop--;
            while (start < stop && !shown[start * s.mask_column]) start++;
        }
        const int64_t count = stop - start;
        const REAL *q = (const REAL *)arrays[Q] + at[Q], *added = (const REAL *)arrays[MASK] + at[MASK];
        const STORED *k = (const STORED *)arrays[K] + at[K] + start * s.k_row, *v = (const STORED *)arrays[V] + at[V] + start * s.v_row;
        for (int64_t j = 0; j < count; j += LANES) *(Vector *)(scores + j) = scores_of(q, k + j * s.k_row, count - j, s) * scale;
        for (int64_t j = 0; j < count && s.mask; j++)
            if (s.mask == ADDED_MASK) scores[j] += added[j * s.mask_column];
            else if (!shown[(start + j) * s.mask_column]) scores[j] = HIDDEN;
        REAL top = HIDDEN, total = 0;
#pragma omp simd reduction(max : top)
        for (int64_t j = 0; j < count; j++) top = scores[j] > top ? scores[j] : top;
        top = top == HIDDEN ? LOWEST : top;
#pragma omp simd reduction(+ : total)
        for (int64_t j = 0; j < count; j++) {
            const REAL shifted = scores[j] - top;
            total += scores[j] = sw_exp(shifted);
        }
        total = total == 0 ? 1 : total; /* no key gives zeros */
        ((REAL *)arrays[LOG_TOTAL])[at[LOG_TOTAL]] = top + sw_log(total);
        REAL *out = (REAL *)arrays[OUT] + at[OUT];
        int64_t e = 0;
        for (; e + TOGETHER * LANES <= s.value_size; e += TOGETHER * LANES) weighted_sum(out + e, scores, v + e, count, s.v_row, 1 / total, TOGETHER);
        for (; e + LANES <= s.value_size; e += LANES) weighted_sum(out + e, scores, v + e, count, s.v_row, 1 / total, 1);
        for (; e < s.value_size; e++) {
            REAL sum = 0;
            for (int64_t j = 0; j < count; j++) sum += scores[j] * element_at(v + j * s.v_row + e);
            out[e] = sum / total;
        }
    }
}

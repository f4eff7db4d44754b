/* cumsum; or with SORTING, argsort. Both take each line along an axis as a whole. REAL may be any type of number. */
enum { X, OUT, STARTS, SCRATCH };

typedef struct {
    int64_t lines, length, x_step, out_step, is_reversed;
} Lines;

/* NaN is the largest. */
SW_INLINE int is_below(REAL a, REAL b) { return (a < b) | ((b != b) & (a == a)); }

/* A merge sort, so equal elements keep their order. It gives whichever of the two lists has the result. */
static const int64_t *sorted(int64_t *order, int64_t *spare, const REAL *x, const Lines *s) {
    const int64_t n = s->length;
    for (int64_t i = 0; i < n; i++) order[i] = i;
    for (int64_t width = 1; width < n; width *= 2) {
        for (int64_t start = 0; start < n; start += 2 * width) {
            const int64_t middle = start + width < n ? start + width : n, stop = middle + width < n ? middle + width : n;
            int64_t left = start, right = middle, made = start;
            while (left < middle && right < stop) {
                const REAL a = x[order[left] * s->x_step], b = x[order[right] * s->x_step];
                const int takes_right = s->is_reversed ? is_below(a, b) : is_below(b, a);
                spare[made++] = order[takes_right ? right : left], right += takes_right, left += !takes_right;
            }
            while (made < stop) spare[made++] = order[left < middle ? left++ : right++];
        }
        int64_t *const merged = spare;
        spare = order, order = merged;
    }
    return order;
}

void KERNEL(void *const *arrays, const Lines *s) {
    const int64_t *starts = arrays[STARTS];
    for (int64_t line = 0; line < s->lines; line++, starts += 2) {
        const REAL *x = (const REAL *)arrays[X] + starts[X];
        if (SORTING) {
            const int64_t *order = sorted(arrays[SCRATCH], (int64_t *)arrays[SCRATCH] + s->length, x, s);
            for (int64_t i = 0; i < s->length; i++) ((int64_t *)arrays[OUT])[starts[OUT] + i * s->out_step] = order[i];
            continue;
        }
        REAL sum = -0.0;
        for (int64_t n = 0; n < s->length; n++) {
            const int64_t i = s->is_reversed ? s->length - 1 - n : n;
            ((REAL *)arrays[OUT])[starts[OUT] + i * s->out_step] = sum += x[i * s->x_step];
        }
    }
}

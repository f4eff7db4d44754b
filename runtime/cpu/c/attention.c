/* Attention on elements of type REAL: forward, or with BACKWARD the gradients of q, k and v. With OF_SCORES
   too, it makes only the scores' gradient, in the place of q's.

   One head at a time, and BLOCK queries at a time. A block's scores are all that is ever stored, with a row for each
   key and a lane for each query, so that the softmax works on whole vectors. Each panel of queries, a tile wide, meets
   only the keys from the first to the last that it can see. The backward pass makes the scores and their dropout bits
   again. Consecutive heads may have the same keys and values, and then add up their gradients. PAD and BLOCK
   come from attention.py, which sizes the scratch space. */
#define TILE_VECTORS 2
#include "philox.h"
#include "tiles.h"
#include "scores.h"

enum { Q, K, V, MASK, OUT, LOG_TOTAL, GRAD, BY_Q, BY_K, BY_V, TENSORS };
enum { OFFSETS = TENSORS, ROWS, STEP, SCALES, SCRATCH };
enum { NO_MASK, BOOLEAN_MASK, ADDED_MASK };
enum { PANEL = TILE_COLUMNS, PANELS = BLOCK / PANEL, PITCH = BLOCK + LINE / sizeof(REAL) };
enum { RUN = sizeof(uint64_t) };
enum { DRAWN = (PANEL + WORDS - 1) / WORDS * WORDS };

#define EACH_LANE _Pragma("omp simd") for (int i = 0; i < PANEL; i++)

typedef struct {
    int64_t heads, queries, keys, size, value_size, mask, causal, all_queries, first_key, all_keys, drops;
    Dropout dropout;
    int64_t strides[TENSORS][2];
} Shape;

typedef struct {
    int64_t count, start, stop; /* its queries, and the keys that any of them sees */
    int64_t rows[PANEL];
    int32_t seen[PANEL];
    const char *mask;
    REAL share[PANEL];
} Panel;

/* c = a b, or c += a b. The rows of b and c are dense, and padded to whole tiles. */
static __attribute__((noinline, noclone)) void product(Matrix c, Matrix a, Matrix b, int64_t rows, int64_t columns,
                                                       int64_t depth, int adding) {
    for (int64_t i = 0; i < rows; i += TILE_ROWS)
        for (int64_t j = 0; j < columns; j += TILE_COLUMNS)
            if (rows - i > 4) tile(TILE_ROWS, from(c, i, j), from(a, i, 0), from(b, 0, j), rows - i, depth, adding, 0);
            else tile(4, from(c, i, j), from(a, i, 0), from(b, 0, j), rows - i, depth, adding, 0);
}

/* The next matrix of the scratch space, zeroed. Its rows are an odd number of lines long, to spread over the cache. */
static Matrix carve(REAL **scratch, int64_t rows, int64_t columns) {
    const Matrix m = {*scratch, round_up(columns, PAD) + LINE / sizeof(REAL), 1};
    memset(m.at, 0, rows * m.row * sizeof(REAL));
    *scratch += rows * m.row;
    return m;
}

static int64_t mask_bytes(const Shape *s) { return s->mask == BOOLEAN_MASK ? 1 : sizeof(REAL); }

static int hides_all(const Panel *p, const Shape *s, int64_t key) {
    const int64_t *strides = s->strides[MASK];
    for (int i = 0; i < (strides[0] ? p->count : 1); i++)
        if (p->mask[i * strides[0] + key * strides[1]]) return 0;
    return 1;
}

/* Of RUN keys that lie side by side in a boolean mask: whether the panel's queries see none of them, and all. */
typedef struct { int none, all; } Sight;

static Sight sight(const Panel *p, const Shape *s, int64_t key) {
    if (s->mask != BOOLEAN_MASK || s->strides[MASK][1] != 1 || key < p->start || key + RUN > p->stop) return (Sight){0, 0};
    uint64_t any = 0, all = ~(uint64_t)0, word;
    for (int i = 0; i < (s->strides[MASK][0] ? p->count : 1); i++) {
        memcpy(&word, p->mask + i * s->strides[MASK][0] + key, RUN);
        any |= word, all &= word;
    }
    return (Sight){!any, all == 0x0101010101010101};
}

static void find_keys(Panel *p, const Shape *s, const int64_t *rows) {
    p->start = p->stop = 0;
    for (int i = 0; i < PANEL; i++) {
        p->rows[i] = rows[least(i, p->count - 1)];
        const int64_t seen = s->causal ? p->rows[i] % s->all_queries + 1 - s->first_key : s->keys;
        p->seen[i] = seen < 0 ? 0 : least(seen, s->keys);
        p->stop = p->seen[i] > p->stop ? p->seen[i] : p->stop;
    }
    if (s->mask != BOOLEAN_MASK) return;
    while (sight(p, s, p->stop - RUN).none) p->stop -= RUN;
    while (p->stop > 0 && hides_all(p, s, p->stop - 1)) p->stop--;
    while (sight(p, s, p->start).none) p->start += RUN;
    while (p->start < p->stop && hides_all(p, s, p->start)) p->start++;
    p->start &= ~3; /* dropout bits come in fours */
}

static void apply_masks(REAL *scores, const Panel *p, const Shape *s) {
    const int64_t down = s->strides[MASK][0], across = s->strides[MASK][1];
    for (int64_t j = p->start; j < p->stop && s->mask; j++) {
        if (j % RUN == 0 && sight(p, s, j).all) {
            j += RUN - 1;
            continue;
        }
        REAL *restrict row = scores + j * PITCH;
        const uint8_t *shown = (const uint8_t *)p->mask + j * across;
        const REAL *added = (const REAL *)p->mask + j * across;
        if (s->mask == ADDED_MASK)
            for (int i = 0; i < p->count; i++) row[i] += added[i * down];
        else if (down || !*shown)
            for (int i = 0; i < p->count; i++) row[i] = shown[i * down] ? row[i] : HIDDEN;
    }
    int32_t all_see = p->stop;
    for (int i = 0; i < PANEL; i++) all_see = p->seen[i] < all_see ? p->seen[i] : all_see;
    for (int32_t j = all_see; j < p->stop; j++) EACH_LANE scores[j * PITCH + i] = j < p->seen[i] ? scores[j * PITCH + i] : HIDDEN;
}

/* Turn scores into unnormalised probabilities, and note each query's share and the logarithm of its sum. */
static void exponentiate(REAL *restrict scores, Panel *restrict p, Matrix log_total) {
    REAL top[PANEL];
    double total[PANEL] = {0};
    EACH_LANE top[i] = HIDDEN;
    for (int64_t j = p->start; j < p->stop; j++) EACH_LANE top[i] = scores[j * PITCH + i] > top[i] ? scores[j * PITCH + i] : top[i];
    EACH_LANE top[i] = top[i] == HIDDEN ? LOWEST : top[i];
    for (int64_t first = p->start; first < p->stop; first += 32) {
        REAL part[PANEL] = {0};
        for (int64_t j = first; j < least(first + 32, p->stop); j++) EACH_LANE {
            const REAL shifted = scores[j * PITCH + i] - top[i];
            part[i] += scores[j * PITCH + i] = sw_exp(shifted);
        }
        EACH_LANE total[i] += part[i];
    }
    EACH_LANE total[i] = total[i] == 0 ? 1 : total[i], p->share[i] = 1 / (REAL)total[i]; /* no key gives zeros */
    for (int i = 0; i < p->count && !BACKWARD; i++) from(log_total, i, 0).at[0] = top[i] + sw_log((REAL)total[i]);
}

/* All ones where a query keeps each of four keys, the first of which is a multiple of four. */
SW_INLINE void draw(uint32_t keep[4][DRAWN], Pairs blocks[][2], const Panel *p, const Shape *s, int64_t key, int64_t step) {
    for (int n = 0; n < DRAWN / WORDS; n++) {
        const Pairs at[2] = {blocks[n][0] + (uint64_t)key / 4, blocks[n][1] + (uint64_t)key / 4};
        Words words[4];
        keep_blocks(words, at, s->dropout, step);
        for (int w = 0; w < 4; w++) *(Words *)&keep[w][n * WORDS] = words[w];
    }
}

/* The forward pass drops probabilities. The backward pass also normalises them, and makes the scores' gradients. */
static void weigh(REAL *restrict scores, REAL *restrict by_scores, const REAL *restrict means, const Panel *p,
                  const Shape *s, int64_t step, REAL boost) {
    uint32_t drawn[2][4][DRAWN], keep[4][DRAWN], skew[DRAWN], skewed = 0;
    Pairs blocks[DRAWN / WORDS][2];
    for (int i = 0; i < DRAWN; i++) {
        const uint64_t first = p->rows[i % PANEL] * s->all_keys + s->first_key;
        blocks[i / WORDS][i % 2][i % WORDS / 2] = first / 4, skewed |= skew[i] = first % 4;
    }
    memset(keep, 0xFF, sizeof keep);
    if (s->drops && skewed) draw(drawn[1], blocks, p, s, p->start, step);
    for (int64_t key = p->start; key < p->stop; key += 4) {
        if (s->drops && !skewed) draw(keep, blocks, p, s, key, step);
        if (s->drops && skewed) { /* a row starts inside a block, so its four keys lie in two */
            memcpy(drawn[0], drawn[1], sizeof keep);
            draw(drawn[1], blocks, p, s, key + 4, step);
            const uint32_t(*both)[DRAWN] = (const uint32_t(*)[DRAWN])drawn;
            for (int w = 0; w < 4; w++) EACH_LANE {
                const uint32_t a = both[w][i], b = both[w + 1][i], c = both[w + 2][i], d = both[w + 3][i];
                keep[w][i] = skew[i] & 2 ? (skew[i] & 1 ? d : c) : (skew[i] & 1 ? b : a);
            }
        }
        for (int64_t j = key; j < least(key + 4, p->stop); j++) EACH_LANE {
            const REAL factor = keep[j - key][i] ? boost : 0;
            const REAL probability = BACKWARD ? scores[j * PITCH + i] * p->share[i] : scores[j * PITCH + i];
            if (BACKWARD) by_scores[j * PITCH + i] = probability * (by_scores[j * PITCH + i] * factor - means[i]);
            scores[j * PITCH + i] = probability * factor;
        }
    }
}

#if BACKWARD && !OF_SCORES
/* Add to the keys' or values' gradients what a block gives them, leaving out the panels that do not see a key. */
static void add_by_keys(Matrix total, Matrix scores, Matrix block, const Panel *panels, int count, int64_t columns) {
    int64_t start = panels[0].start, stop = 0;
    for (int n = 0; n < count; n++) start = least(start, panels[n].start), stop = panels[n].stop > stop ? panels[n].stop : stop;
    for (int64_t j = start; j < stop; j += TILE_ROWS) {
        const int64_t rows = least(TILE_ROWS, stop - j);
        int first = 0, last = count - 1;
        while (first < last && panels[first].stop <= j) first++;
        while (first < last && panels[last].start >= j + rows) last--;
        for (int n = first; n <= last; n++)
            for (int64_t key = j; key < j + rows && (j < panels[n].start || j + rows > panels[n].stop); key++)
                if (key < panels[n].start || key >= panels[n].stop) EACH_LANE scores.at[key * PITCH + n * PANEL + i] = 0;
        const int64_t depth = (last - first) * PANEL + panels[last].count;
        product(from(total, j, 0), from(scores, j, first * PANEL), from(block, first * PANEL, 0), rows, columns, depth, 1);
    }
}
#endif

void KERNEL(void *const *arrays, const Shape *s) {
    const int64_t *offsets = arrays[OFFSETS], step = *(const int64_t *)arrays[STEP];
    const REAL scale = ((const double *)arrays[SCALES])[0], boost = ((const double *)arrays[SCALES])[1];
    const int64_t keys = s->keys, size = s->size, value_size = s->value_size;
    REAL *scratch = arrays[SCRATCH];
    const Matrix k = carve(&scratch, keys, size), v = carve(&scratch, keys, value_size);
    const Matrix scores = carve(&scratch, keys, BLOCK), q_across = carve(&scratch, size, PANEL);
    const Matrix out_across = carve(&scratch, value_size, PANEL);
#if BACKWARD
    const Matrix by_scores = carve(&scratch, keys, BLOCK), by_q_across = carve(&scratch, size, PANEL);
    const Matrix block_q = carve(&scratch, BLOCK, size), block_grad = carve(&scratch, BLOCK, value_size);
#endif

#if BACKWARD && !OF_SCORES
    Matrix by_k = {0}, by_v = {0};
#endif
    int64_t copied = 0; /* of the keys and values. A cache's unused slots are never read */
#define IS_NEW(tensor, head) \
    ((head) % s->heads == 0 || offsets[tensor * s->heads + (head)] != offsets[tensor * s->heads + (head) - 1])
    for (int64_t head = 0; head < s->heads; head++) {
        Matrix t[TENSORS];
        for (int i = 0; i < TENSORS; i++)
            t[i] = (Matrix){(REAL *)arrays[i] + offsets[i * s->heads + head], s->strides[i][0], s->strides[i][1]};
        if (IS_NEW(K, head) || IS_NEW(V, head)) copied = 0;
#if BACKWARD && !OF_SCORES
        REAL *rest = scratch;
        if (IS_NEW(BY_K, head)) by_k = carve(&rest, keys, size), by_v = carve(&rest, keys, value_size);
#endif
        for (int64_t block = 0; block < s->queries; block += BLOCK) {
            Panel panels[PANELS];
            int count = 0;
            for (int64_t first = block; first < least(block + BLOCK, s->queries); first += PANEL, count++) {
                Panel *p = panels + count;
                REAL *own = scores.at + count * PANEL;
                p->count = least(PANEL, s->queries - first);
                p->mask = (const char *)arrays[MASK] + (offsets[MASK * s->heads + head] + first * t[MASK].row) * mask_bytes(s);
                find_keys(p, s, (const int64_t *)arrays[ROWS] + head * s->queries + first);
                const int64_t start = p->start, seen = p->stop - start;
                if (p->stop > copied) {
                    copy(from(k, copied, 0), from(t[K], copied, 0), p->stop - copied, size, 1);
                    copy(from(v, copied, 0), from(t[V], copied, 0), p->stop - copied, value_size, 1);
                    copied = p->stop;
                }
                const Matrix weights = from(scores, start, count * PANEL);
                copy(transposed(q_across), from(t[Q], first, 0), p->count, size, scale);
                product(weights, from(k, start, 0), q_across, seen, PANEL, size, 0);
                apply_masks(own, p, s);
                exponentiate(own, p, from(t[LOG_TOTAL], first, 0));
#if BACKWARD
                const Matrix by_weights = from(by_scores, start, count * PANEL), grad = from(block_grad, count * PANEL, 0);
                REAL means[PANEL] = {0};
                copy(from(block_q, count * PANEL, 0), from(t[Q], first, 0), p->count, size, scale);
                copy(grad, from(t[GRAD], first, 0), p->count, value_size, 1);
                for (int i = 0; i < p->count; i++) {
                    const Matrix out = from(t[OUT], first + i, 0);
                    REAL mean = 0;
#pragma omp simd reduction(+ : mean)
                    for (int j = 0; j < value_size; j++) mean += grad.at[i * grad.row + j] * out.at[j * out.column];
                    means[i] = mean;
                }
                copy(transposed(out_across), grad, p->count, value_size, 1);
                product(by_weights, from(v, start, 0), out_across, seen, PANEL, value_size, 0);
                weigh(own, by_scores.at + count * PANEL, means, p, s, step, boost);
#if OF_SCORES
                memset(from(t[BY_Q], first, 0).at, 0, p->count * keys * sizeof(REAL));
                copy(from(t[BY_Q], first, start), transposed(by_weights), p->count, seen, 1);
#else
                product(by_q_across, transposed(from(k, start, 0)), by_weights, size, PANEL, seen, 0);
                copy(from(t[BY_Q], first, 0), transposed(by_q_across), p->count, size, scale);
#endif
#else
                if (s->drops) weigh(own, 0, 0, p, s, step, boost);
                product(out_across, transposed(from(v, start, 0)), weights, value_size, PANEL, seen, 0);
                for (int64_t j = 0; j < value_size; j++) EACH_LANE out_across.at[j * out_across.row + i] *= p->share[i];
                copy(from(t[OUT], first, 0), transposed(out_across), p->count, value_size, 1);
#endif
            }
#if BACKWARD && !OF_SCORES
            add_by_keys(by_v, scores, block_grad, panels, count, value_size);
            add_by_keys(by_k, by_scores, block_q, panels, count, size);
#endif
        }
#if BACKWARD && !OF_SCORES
        if (!IS_NEW(BY_K, head + 1)) continue;
        copy(t[BY_K], by_k, keys, size, 1);
        copy(t[BY_V], by_v, keys, value_size, 1);
#endif
    }
}

/* Attention on elements of type REAL: forward, or with BACKWARD the gradients of q, k and v.

   One head at a time, BLOCK query rows at a time, against only the keys that a causal block can see. The
   scores of one block are all that is ever stored; the backward pass makes them and their dropout bits
   again. PAD and BLOCK come from kernels.py, which sizes the scratch space. */
#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
typedef REAL Vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(REAL))));
enum { LANES = VECTOR_BYTES / sizeof(REAL), TILE_ROWS = 6, TILE_COLUMNS = 2 * LANES };

enum { Q, K, V, MASK, OUT, LOG_TOTAL, GRAD, BY_Q, BY_K, BY_V, TENSORS };
enum { OFFSETS = TENSORS, ROWS, STEP, SCALES, SCRATCH };
enum { NO_MASK, BOOLEAN_MASK, ADDED_MASK };

typedef struct {
    int64_t heads, queries, keys, size, value_size, mask, causal, all_queries, drops;
    Dropout dropout;
    int64_t strides[TENSORS][2];
} Shape;

typedef struct {
    REAL *at;
    int64_t row, column;
} Matrix;

static int64_t round_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }
static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static Matrix transposed(Matrix m) { return (Matrix){m.at, m.column, m.row}; }
static Matrix from_row(Matrix m, int64_t row) { return (Matrix){m.at + row * m.row, m.row, m.column}; }

/* c = a b, or c += a b. The rows of b and c are dense, and padded to whole tiles. */
static void product(Matrix c, Matrix a, Matrix b, int64_t rows, int64_t columns, int64_t depth, int adding) {
    for (int64_t j = 0; j < columns; j += TILE_COLUMNS)
        for (int64_t i = 0; i < rows; i += TILE_ROWS) {
            Vector sums[TILE_ROWS][2] = {{{0}}};
            int64_t starts[TILE_ROWS];
            for (int r = 0; r < TILE_ROWS; r++) starts[r] = least(i + r, rows - 1) * a.row;
            const REAL *left = a.at, *right = b.at + j;
            for (int64_t k = 0; k < depth; k++, left += a.column, right += b.row) {
                const Vector low = *(const Vector *)right, high = *(const Vector *)(right + LANES);
                for (int r = 0; r < TILE_ROWS; r++) {
                    sums[r][0] += left[starts[r]] * low;
                    sums[r][1] += left[starts[r]] * high;
                }
            }
#pragma GCC unroll 6
            for (int r = 0; r < TILE_ROWS; r++)
                if (i + r < rows) {
                    Vector *out = (Vector *)(c.at + (i + r) * c.row + j);
                    out[0] = adding ? out[0] + sums[r][0] : sums[r][0];
                    out[1] = adding ? out[1] + sums[r][1] : sums[r][1];
                }
        }
}

static void copy(Matrix to, Matrix from, int64_t rows, int64_t columns, REAL scale) {
    for (int64_t i = 0; i < rows; i++) {
        REAL *restrict target = to.at + i * to.row;
        const REAL *restrict source = from.at + i * from.row;
        if (to.column == 1 && from.column == 1)
            for (int64_t j = 0; j < columns; j++) target[j] = source[j] * scale;
        else
            for (int64_t j = 0; j < columns; j++) target[j * to.column] = source[j * from.column] * scale;
    }
}

/* The next matrix of the scratch space, zeroed. Its rows are an odd number of PADs long, to spread over the cache. */
static Matrix carve(REAL **scratch, int64_t rows, int64_t columns) {
    const Matrix m = {*scratch, round_up(columns, PAD) | PAD, 1};
    memset(m.at, 0, rows * m.row * sizeof(REAL));
    *scratch += rows * m.row;
    return m;
}

/* Turn a row of scores into unnormalised probabilities, zero from `seen` to `width`, and return their sum. */
static REAL exponentiate(REAL *restrict row, int seen, int width, const Shape *s, const void *mask, REAL *largest) {
    const int64_t stride = s->strides[MASK][1];
    const int padded = round_up(seen, LANES);
    const REAL hidden = -__builtin_inf();
    if (s->mask == BOOLEAN_MASK)
        for (int j = 0; j < seen; j++) row[j] = ((const uint8_t *)mask)[j * stride] ? row[j] : hidden;
    if (s->mask == ADDED_MASK)
        for (int j = 0; j < seen; j++) row[j] += ((const REAL *)mask)[j * stride];
    for (int j = seen; j < padded; j++) row[j] = hidden;
    REAL top = hidden, total = 0;
#pragma omp simd reduction(max : top)
    for (int j = 0; j < padded; j++) top = row[j] > top ? row[j] : top;
    top = top == hidden ? 0 : top;
#pragma omp simd reduction(+ : total)
    for (int j = 0; j < padded; j++) {
        const REAL shifted = row[j] - top;
        total += row[j] = sw_exp(shifted);
    }
    for (int j = padded; j < width; j++) row[j] = 0;
    *largest = top;
    return total == 0 ? 1 : total; /* a row that sees no key gives zeros */
}

void KERNEL(void *const *arrays, const Shape *s) {
    const int64_t *offsets = arrays[OFFSETS], step = *(const int64_t *)arrays[STEP];
    const REAL scale = ((const double *)arrays[SCALES])[0], boost = ((const double *)arrays[SCALES])[1];
    const int64_t keys = s->keys, size = s->size, value_size = s->value_size;
    REAL *scratch = arrays[SCRATCH];
    const Matrix keys_across = carve(&scratch, size, keys), scores = carve(&scratch, BLOCK, keys);
    const Matrix block_q = carve(&scratch, BLOCK, size), block_out = carve(&scratch, BLOCK, value_size);
    uint8_t *restrict keep = (uint8_t *)carve(&scratch, 1, keys).at;
    memset(keep, 1, keys);
#if BACKWARD
    const Matrix values_across = carve(&scratch, value_size, keys), by_scores = carve(&scratch, BLOCK, keys);
    const Matrix keys_down = carve(&scratch, keys, size), block_by_q = carve(&scratch, BLOCK, size);
#else
    const Matrix values = carve(&scratch, keys, value_size);
#endif

    for (int64_t head = 0; head < s->heads; head++) {
        const int64_t *rows = (const int64_t *)arrays[ROWS] + head * s->queries;
        Matrix t[TENSORS];
        for (int i = 0; i < TENSORS; i++)
            t[i] = (Matrix){(REAL *)arrays[i] + offsets[i * s->heads + head], s->strides[i][0], s->strides[i][1]};
        const int64_t mask_bytes = s->mask == BOOLEAN_MASK ? 1 : sizeof(REAL);
        const char *mask = (const char *)arrays[MASK] + offsets[MASK * s->heads + head] * mask_bytes;
        copy(transposed(keys_across), t[K], keys, size, 1);
#if BACKWARD
        REAL *rest = scratch;
        const Matrix by_k = carve(&rest, keys, size), by_v = carve(&rest, keys, value_size);
        copy(transposed(values_across), t[V], keys, value_size, 1);
        copy(keys_down, t[K], keys, size, 1);
#else
        copy(values, t[V], keys, value_size, 1);
#endif

        for (int64_t first = 0; first < s->queries; first += BLOCK) {
            const int64_t count = least(BLOCK, s->queries - first);
            int seen[BLOCK], width = 0;
            for (int i = 0; i < count; i++) {
                seen[i] = s->causal ? least(keys, rows[first + i] % s->all_queries + 1) : keys;
                width = seen[i] > width ? seen[i] : width;
            }
            copy(block_q, from_row(t[Q], first), count, size, scale);
            product(scores, block_q, keys_across, count, width, size, 0);
#if BACKWARD
            copy(block_out, from_row(t[GRAD], first), count, value_size, 1);
            product(by_scores, block_out, values_across, count, width, value_size, 0);
#endif
            for (int i = 0; i < count; i++) {
                REAL *restrict row = from_row(scores, i).at, largest;
                const char *mask_row = mask + (first + i) * s->strides[MASK][0] * mask_bytes;
                const REAL total = exponentiate(row, seen[i], width, s, mask_row, &largest), share = 1 / total;
                if (s->drops) keep_run(keep, rows[first + i] * keys, seen[i], s->dropout, step);
#if BACKWARD
                REAL *restrict by_row = from_row(by_scores, i).at, mean = 0;
                const REAL *grad = from_row(block_out, i).at, *out = from_row(t[OUT], first + i).at;
#pragma omp simd reduction(+ : mean)
                for (int j = 0; j < value_size; j++) mean += grad[j] * out[j * t[OUT].column];
                for (int j = 0; j < width; j++) {
                    const REAL probability = row[j] * share, factor = keep[j] * boost;
                    by_row[j] = probability * (by_row[j] * factor - mean);
                    row[j] = probability * factor;
                }
#else
                *from_row(t[LOG_TOTAL], first + i).at = largest + sw_log(total);
                for (int j = 0; j < width; j++) row[j] *= keep[j] * (share * boost);
#endif
            }
#if BACKWARD
            product(by_v, transposed(scores), block_out, width, value_size, count, 1);
            product(by_k, transposed(by_scores), block_q, width, size, count, 1);
            product(block_by_q, by_scores, keys_down, count, size, width, 0);
            copy(from_row(t[BY_Q], first), block_by_q, count, size, scale);
#else
            product(block_out, scores, values, count, value_size, width, 0);
            copy(from_row(t[OUT], first), block_out, count, value_size, 1);
#endif
        }
#if BACKWARD
        copy(t[BY_K], by_k, keys, size, 1);
        copy(t[BY_V], by_v, keys, value_size, 1);
#endif
    }
}

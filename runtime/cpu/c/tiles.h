/* What products and attention are made of: a tile of sums that stays in registers, and copies of matrices.

   The includer defines REAL, and TILE_VECTORS: the width of a tile. */
typedef REAL Vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(REAL))));
typedef REAL Quad __attribute__((vector_size(4 * sizeof(REAL)), aligned(sizeof(REAL))));
enum { LANES = VECTOR_BYTES / sizeof(REAL), TILE_ROWS = 6, TILE_COLUMNS = TILE_VECTORS * LANES, LINE = 64 };

#define UNROLLED _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")

typedef struct {
    REAL *at;
    int64_t row, column;
} Matrix;

/* Runs of bytes that will soon be read. A tile asks for a line of them every few steps, so that memory works while
   the core multiplies. */
typedef struct {
    const char *run;
    int64_t done, length, stride, runs;
} Ahead;

SW_INLINE int64_t round_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }
SW_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
SW_INLINE Matrix transposed(Matrix m) { return (Matrix){m.at, m.column, m.row}; }
SW_INLINE Matrix from(Matrix m, int64_t row, int64_t column) {
    return (Matrix){m.at + row * m.row + column * m.column, m.row, m.column};
}

SW_INLINE void fetch(Ahead *ahead) {
    if (ahead->runs <= 0) return;
    __builtin_prefetch(ahead->run + ahead->done, 0, 2);
    if ((ahead->done += LINE) >= ahead->length) ahead->run += ahead->stride, ahead->done = 0, ahead->runs--;
}

/* Left to itself, GCC picks forms of this instruction that overwrite a factor, which is slower with 16 registers. */
SW_INLINE Vector add_product(Vector sum, REAL a, Vector b) {
#if defined(ADD_PRODUCT)
    ADD_PRODUCT(sum, a - (Vector){0}, b);
    return sum;
#elif defined(__FMA__) && VECTOR_BYTES <= NATIVE_BYTES
    const Vector each = a - (Vector){0};
    if (sizeof(REAL) == 4) __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(each), "v"(b));
    else __asm__("vfmadd231pd %2, %1, %0" : "+v"(sum) : "v"(each), "v"(b));
    return sum;
#else
    return sum + a * b;
#endif
}

/* c = a b, or c += a b, for the first `rows` of `height` rows. The rows of b and c are dense and a tile wide. */
SW_INLINE void tile(const int height, Matrix c, Matrix a, Matrix b, int64_t rows, int64_t depth, int adding,
                    Ahead *ahead) {
    Vector sums[TILE_ROWS][TILE_VECTORS] = {{{0}}};
    int64_t starts[TILE_ROWS];
    UNROLLED for (int r = 0; r < height; r++) starts[r] = (r < rows ? r : 0) * a.row;
    const REAL *left = a.at, *right = b.at;
#define TILE_STEP \
    { \
        Vector across[TILE_VECTORS]; \
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) across[v] = ((const Vector *)right)[v]; \
        UNROLLED for (int r = 0; r < height; r++) \
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = add_product(sums[r][v], left[starts[r]], across[v]); \
        left += a.column, right += b.row; \
        __asm__("" : "+r"(left)); /* or the compiler keeps a pointer for every row and step, and spills them */ \
    }
    for (; depth >= 8; depth -= 8) {
        if (ahead) fetch(ahead);
        ROLLED for (int half = 0; half < 2; half++) UNROLLED for (int k = 0; k < 4; k++) TILE_STEP
    }
    ROLLED for (; depth > 0; depth--) TILE_STEP
    UNROLLED for (int r = 0; r < height; r++)
        if (r < rows) {
            Vector *out = (Vector *)(c.at + r * c.row);
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) out[v] = adding ? out[v] + sums[r][v] : sums[r][v];
        }
}

#if defined(__clang__) || __GNUC__ >= 12
#define MIXED __builtin_shufflevector
#else
#define MIXED(x, y, ...) __builtin_shuffle(x, y, (__typeof__(x < y)){__VA_ARGS__})
#endif

/* Four dense columns of four elements, times a scale, become four dense rows. */
SW_INLINE void turn_four(Matrix to, const REAL *a, const REAL *b, const REAL *c, const REAL *d, REAL scale) {
    const Quad w = *(const Quad *)a, x = *(const Quad *)b, y = *(const Quad *)c, z = *(const Quad *)d;
    const Quad low = MIXED(w, x, 0, 4, 1, 5), high = MIXED(w, x, 2, 6, 3, 7);
    const Quad lower = MIXED(y, z, 0, 4, 1, 5), higher = MIXED(y, z, 2, 6, 3, 7);
    const Quad rows[4] = {MIXED(low, lower, 0, 1, 4, 5), MIXED(low, lower, 2, 3, 6, 7), MIXED(high, higher, 0, 1, 4, 5),
                          MIXED(high, higher, 2, 3, 6, 7)};
    UNROLLED for (int n = 0; n < 4; n++) *(Quad *)(to.at + n * to.row) = rows[n] * scale;
}

/* The second halves of x's blocks of 2 `width` lanes change places with the first halves of y's. */
SW_INLINE void trade(Vector *x, Vector *y, const int width) {
    const Vector a = *x, b = *y;
#ifdef __clang__
    UNROLLED for (int i = 0; i < LANES; i++) (*x)[i] = i & width ? b[i ^ width] : a[i], (*y)[i] = i & width ? b[i] : a[i ^ width];
#else
    __typeof__(a < b) first = a != a; /* every lane is set below */
    UNROLLED for (int i = 0; i < LANES; i++) first[i] = i & width ? LANES + i - width : i;
    *x = __builtin_shuffle(a, b, first), *y = __builtin_shuffle(a, b, first + width);
#endif
}

/* The same as `turn_four` for a square of whole vectors, which touches each cache line only once or twice. */
SW_INLINE void turn_square(Matrix to, Matrix source, REAL scale) {
    Vector lines[LANES];
    UNROLLED for (int n = 0; n < LANES; n++) lines[n] = *(const Vector *)(source.at + n * source.column) * scale;
    UNROLLED for (int bit = 0; bit < 4; bit++)
        UNROLLED for (int n = 0; n < LANES; n++)
            if (1 << bit < LANES && !(n & 1 << bit)) trade(lines + n, lines + n + (1 << bit), 1 << bit);
    UNROLLED for (int n = 0; n < LANES; n++) *(Vector *)(to.at + n * to.row) = lines[n];
}

static __attribute__((noinline, noclone)) void turn_edge(Matrix to, Matrix source, int64_t rows, int64_t columns, REAL scale) {
    const int64_t even_rows = rows / 4 * 4, even_columns = columns / 4 * 4, next = source.column;
    to.column = 1;
    for (int64_t j = 0; j < even_columns; j += 4)
        for (int64_t i = 0; i < even_rows; i += 4) {
            const REAL *at = source.at + j * next + i;
            turn_four(from(to, i, j), at, at + next, at + 2 * next, at + 3 * next, scale);
        }
    for (int64_t i = even_columns < columns ? 0 : even_rows; i < rows; i++)
        for (int64_t j = i < even_rows ? even_columns : 0; j < columns; j++)
            to.at[i * to.row + j] = source.at[j * source.column + i] * scale;
}

/* to = scale source, where the rows of `to` and the columns of `source` are dense. */
SW_INLINE void turn(Matrix to, Matrix source, int64_t rows, int64_t columns, REAL scale) {
    const int64_t high = rows / LANES * LANES, wide = high ? columns / LANES * LANES : 0;
    for (int64_t j = 0; j < wide; j += LANES)
        for (int64_t i = 0; i < high; i += LANES) turn_square(from(to, i, j), from(source, i, j), scale);
    if (high < rows && wide) turn_edge(from(to, high, 0), from(source, high, 0), rows - high, wide, scale);
    if (wide < columns) turn_edge(from(to, 0, wide), from(source, 0, wide), rows, columns - wide, scale);
}

/* to = scale source. */
static __attribute__((noinline, noclone)) void copy(Matrix to, Matrix source, int64_t rows, int64_t columns, REAL scale) {
    if (to.column != 1 && to.row == 1) return copy(transposed(to), transposed(source), columns, rows, scale);
    if (to.column == 1 && source.column != 1 && source.row == 1) return turn(to, source, rows, columns, scale);
    const int64_t whole = to.column == 1 && source.column == 1 ? columns / LANES * LANES : 0;
    for (int64_t i = 0; i < rows; i++, to.at += to.row, source.at += source.row) {
        for (int64_t j = 0; j < whole; j += LANES) *(Vector *)(to.at + j) = *(const Vector *)(source.at + j) * scale;
        for (int64_t j = whole; j < columns; j++) to.at[j * to.column] = source.at[j * source.column] * scale;
    }
}

/* c = a b, or c += a b, for a batch of matrices of type REAL. The rows of c are dense; a and b have any strides.

   A block of b is packed into panels a tile wide, which stay in the second-level cache. Strips of a, a tile high, pass
   over them from the first-level cache: in place if their rows are dense, and else packed. While it multiplies, the
   kernel fetches the next strip and the next block. Each sum is added up in an order that depends on the depth alone,
   so its bits do not change with the other sizes, the strides or the number of threads. */
#if VECTOR_BYTES == 64 || defined(__aarch64__)
#define TILE_VECTORS 4
#else
#define TILE_VECTORS 2
#endif
#include "tiles.h"

enum { A, B, C, OFFSETS, SCRATCH };

typedef struct {
    int64_t batch, rows, columns, depth, adding;
    int64_t most_depth, block_elements, strip_elements; /* the scratch space holds a block, and then the strips */
    int64_t strides[3][2];
} Product;

/* The length of the fewest equal parts that have at most `most`, in whole units. */
static int64_t part_of(int64_t count, int64_t most, int64_t unit) {
    most = most < unit ? unit : most / unit * unit;
    const int64_t parts = (count + most - 1) / most;
    return round_up((count + parts - 1) / parts, unit);
}

SW_INLINE Ahead ahead_of(Matrix m, int64_t rows, int64_t columns) {
    if (rows <= 0 || columns <= 0 || (m.row != 1 && m.column != 1)) return (Ahead){0};
    const int64_t lead = (uintptr_t)m.at % LINE, by_rows = m.column == 1;
    return (Ahead){(const char *)m.at - lead, 0, lead + (by_rows ? columns : rows) * sizeof(REAL),
                   (by_rows ? m.row : m.column) * sizeof(REAL), by_rows ? rows : columns};
}

static void pack_panels(REAL *panels, Matrix b, int64_t depth, int64_t columns) {
    const int64_t whole = b.column == 1 ? columns / TILE_COLUMNS * TILE_COLUMNS : 0;
    for (int64_t first = 0; first < depth; first += 4)
        for (int64_t j = 0; j < whole; j += TILE_COLUMNS)
            for (int64_t k = first; k < least(first + 4, depth); k++)
                UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                    ((Vector *)(panels + j * depth + k * TILE_COLUMNS))[v] = ((const Vector *)(b.at + k * b.row + j))[v];
    for (int64_t j = whole; j < columns; j += TILE_COLUMNS) {
        if (columns - j < TILE_COLUMNS) memset(panels + j * depth, 0, depth * TILE_COLUMNS * sizeof(REAL));
        copy((Matrix){panels + j * depth, TILE_COLUMNS, 1}, from(b, 0, j), depth, least(TILE_COLUMNS, columns - j), 1);
    }
}

static void pack_strips(REAL *strips, Matrix a, int64_t rows, int64_t depth) {
    const int64_t whole = a.row == 1 ? rows / TILE_ROWS * TILE_ROWS : 0;
    for (int64_t first = 0; first < depth; first += 8)
        for (int64_t i = 0; i < whole; i += TILE_ROWS)
            for (int64_t k = first; k < least(first + 8, depth); k++)
                memcpy(strips + i * depth + k * TILE_ROWS, a.at + k * a.column + i, TILE_ROWS * sizeof(REAL));
    for (int64_t i = whole; i < rows; i += TILE_ROWS)
        copy((Matrix){strips + i * depth, 1, TILE_ROWS}, from(a, i, 0), least(TILE_ROWS, rows - i), depth, 1);
}

/* One strip times a block. */
SW_INLINE void sweep(const int height, Matrix c, Matrix a, REAL *panels, int64_t rows, int64_t columns, int64_t depth,
                     int adding, Ahead *strip, Ahead *block) {
    REAL edge[TILE_ROWS * TILE_COLUMNS];
    for (int64_t j = 0; j < columns; j += TILE_COLUMNS) {
        const int64_t width = least(TILE_COLUMNS, columns - j), is_whole = width == TILE_COLUMNS;
        const Matrix place = from(c, 0, j), out = is_whole ? place : (Matrix){edge, TILE_COLUMNS, 1};
        UNROLLED for (int r = 0; r < height; r++)
            UNROLLED for (int byte = 0; byte < TILE_VECTORS * VECTOR_BYTES; byte += LINE)
                __builtin_prefetch((char *)(place.at + r * c.row + TILE_COLUMNS) - 1 - byte, 1, 3);
        if (!is_whole && adding) memset(edge, 0, sizeof edge), copy(out, place, rows, width, 1);
        const Matrix panel = {panels + j * depth, TILE_COLUMNS, 1};
        tile(height, out, a, panel, rows, depth, adding, strip->runs > 0 ? strip : block);
        if (!is_whole) copy(place, out, rows, width, 1);
    }
}

static void multiply(Matrix c, Matrix a, Matrix b, const Product *s, REAL *panels) {
    REAL *const strips = panels + s->block_elements;
    const int packs = a.column != 1;
    const int64_t deep = part_of(s->depth, s->most_depth, 8);
    const int64_t wide = part_of(s->columns, s->block_elements / deep, TILE_COLUMNS);
    const int64_t high = packs ? part_of(s->rows, s->strip_elements / deep, TILE_ROWS) : s->rows;
    for (int64_t top = 0; top < s->rows; top += high)
        for (int64_t k = 0; k < s->depth; k += deep) {
            const int64_t rows = least(high, s->rows - top), depth = least(deep, s->depth - k);
            if (packs) pack_strips(strips, from(a, top, k), rows, depth);
            for (int64_t j = 0; j < s->columns; j += wide) {
                const int64_t columns = least(wide, s->columns - j);
                const int64_t next_j = j + wide < s->columns ? j + wide : 0, next_k = next_j ? k : k + deep;
                Ahead block =
                    ahead_of(from(b, next_k, next_j), least(deep, s->depth - next_k), least(wide, s->columns - next_j));
                pack_panels(panels, from(b, k, j), depth, columns);
                for (int64_t i = 0; i < rows; i += TILE_ROWS) {
                    const int64_t count = least(TILE_ROWS, rows - i), next = i + TILE_ROWS < rows ? i + TILE_ROWS : 0;
                    const Matrix left = packs ? (Matrix){strips + i * depth, 1, TILE_ROWS} : from(a, top + i, k);
                    const Matrix out = from(c, top + i, j);
                    Ahead strip = packs ? ahead_of((Matrix){strips + next * depth, 0, 1}, 1, TILE_ROWS * depth)
                                        : ahead_of(from(a, next, k), least(TILE_ROWS, rows - next), depth);
                    if (rows * depth * 2 < s->block_elements) strip.runs = 0; /* all strips stay in cache */
                    if (count > 4) sweep(TILE_ROWS, out, left, panels, count, columns, depth, k || s->adding, &strip, &block);
                    else sweep(4, out, left, panels, count, columns, depth, k || s->adding, &strip, &block);
                }
            }
        }
}

void KERNEL(void *const *arrays, const Product *s) {
    const int64_t *offsets = arrays[OFFSETS];
    for (int64_t n = 0; n < s->batch; n++) {
        Matrix m[3];
        for (int i = A; i <= C; i++)
            m[i] = (Matrix){(REAL *)arrays[i] + offsets[i * s->batch + n], s->strides[i][0], s->strides[i][1]};
        multiply(m[C], m[A], m[B], s, arrays[SCRATCH]);
    }
}

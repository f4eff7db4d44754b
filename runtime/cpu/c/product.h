/* c = a b, or c += a b, for matrices of type REAL. The rows of c are dense; a and b may be folded.

   A block of b is packed into panels a tile wide, which stay in the second-level cache. Strips of a, a tile high, pass
   over them from the first-level cache: in place if their rows are dense, and else packed. While it multiplies, the
   kernel fetches the next strip and the next block. Each sum is added up in an order that depends on the depth alone,
   so its bits do not change with the other sizes, the strides or the number of threads. */
#include "tile_width.h"
#include "tiles.h"
#include "folded.h"

typedef struct {
    int64_t batch, rows, columns, depth, adding, c_row;
    int64_t block_elements, strip_elements; /* the scratch space holds a block, and then the strips */
    Runs runs[2][2];
} Product;

/* The length of the fewest equal parts that have at most `most`, in whole units. */
static int64_t part_of(int64_t count, int64_t most, int64_t unit) {
    most = most < unit ? unit : most / unit * unit;
    const int64_t parts = (count + most - 1) / most;
    return round_up((count + parts - 1) / parts, unit);
}

SW_INLINE Ahead ahead_of(Matrix m, int64_t rows, int64_t columns) {
    if (!m.at || rows <= 0 || columns <= 0 || (m.row != 1 && m.column != 1)) return (Ahead){0};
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

/* Pack a block of b that is not a plain matrix. */
static void gather_panels(REAL *panels, Folded b, int64_t k, int64_t depth, int64_t start, int64_t columns) {
    int64_t down[MOST_DEPTH], across[TILE_COLUMNS];
    list_offsets(down, b.rows, k, depth);
    for (int64_t j = 0; j < columns; j += TILE_COLUMNS) {
        const int64_t width = least(TILE_COLUMNS, columns - j);
        if (width < TILE_COLUMNS) memset(panels + j * depth, 0, depth * TILE_COLUMNS * sizeof(REAL));
        list_offsets(across, b.columns, start + j, width);
        gather((Matrix){panels + j * depth, TILE_COLUMNS, 1}, b.at, down, across, depth, width);
    }
}

/* Some rows of a. Strip i of them starts at `at + i * row`, and has the strides of `strip`. */
typedef struct {
    Matrix all, strip;
} Strips;

static Strips strips_of(REAL *space, Folded a, int64_t top, int64_t rows, int64_t k, int64_t depth) {
    const Matrix plain = plain_part(a, top, rows, k, depth), packed = {space, depth, 1};
    if (plain.at && plain.column == 1) return (Strips){plain, plain};
    if (plain.at) return pack_strips(space, plain, rows, depth), (Strips){packed, {space, 1, TILE_ROWS}};
    int64_t down[8], across[MOST_DEPTH];
    list_offsets(across, a.columns, k, depth);
    for (int64_t i = 0; i < rows; i += 8) {
        list_offsets(down, a.rows, top + i, least(8, rows - i));
        gather(from(packed, i, 0), a.at, down, across, least(8, rows - i), depth);
    }
    return (Strips){packed, packed};
}

static void multiply(Matrix c, Folded a, Folded b, const Product *s, REAL *panels) {
    const int is_in_place = a.rows->count == 1 && a.columns->count == 1 && a.columns->strides[0] == 1;
    const int64_t deep = part_of(s->depth, MOST_DEPTH, 8);
    const int64_t wide = part_of(s->columns, s->block_elements / deep, TILE_COLUMNS);
    const int64_t high = is_in_place ? s->rows : part_of(s->rows, s->strip_elements / deep, TILE_ROWS);
    for (int64_t top = 0; top < s->rows; top += high)
        for (int64_t k = 0; k < s->depth; k += deep) {
            const int64_t rows = least(high, s->rows - top), depth = least(deep, s->depth - k);
            const Strips strips = strips_of(panels + s->block_elements, a, top, rows, k, depth);
            const int adding = k || s->adding, are_cached = rows * depth * 2 < s->block_elements;
            for (int64_t j = 0; j < s->columns; j += wide) {
                const int64_t columns = least(wide, s->columns - j);
                const int64_t next_j = j + wide < s->columns ? j + wide : 0, next_k = next_j ? k : k + deep;
                const int64_t next_depth = least(deep, s->depth - next_k), next_columns = least(wide, s->columns - next_j);
                Ahead block = ahead_of(plain_part(b, next_k, next_depth, next_j, next_columns), next_depth, next_columns);
                const Matrix plain = plain_part(b, k, depth, j, columns);
                if (plain.at) pack_panels(panels, plain, depth, columns);
                else gather_panels(panels, b, k, depth, j, columns);
                for (int64_t i = 0; i < rows; i += TILE_ROWS) {
                    const int64_t count = least(TILE_ROWS, rows - i), next = i + TILE_ROWS < rows ? i + TILE_ROWS : 0;
                    const Matrix left = {from(strips.all, i, 0).at, strips.strip.row, strips.strip.column};
                    const Matrix out = from(c, top + i, j);
                    Ahead strip = ahead_of(from(strips.all, next, 0), are_cached ? 0 : least(TILE_ROWS, rows - next), depth);
                    if (count > 4) sweep(TILE_ROWS, out, left, panels, count, columns, depth, adding, &strip, &block);
                    else sweep(4, out, left, panels, count, columns, depth, adding, &strip, &block);
                }
            }
        }
}

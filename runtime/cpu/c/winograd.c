/* Convolution with filters of 3 by 3 in Winograd's form F(2x2, 3x3), of elements of type REAL (arXiv:1509.09308).
   It makes y; or with BY_WEIGHT, the weight's gradient from x and y's gradient.

   A patch is 2 by 2 pixels of y, and the 4 by 4 of x that they read. Patches and filters are each transformed into 16
   planes, and each plane is one matmul over the channels. That is 16 multiplications in the place of 36. The transforms
   only add and halve, and a pixel's result still reads nothing outside its own window. */
#include "tile_width.h"
#include "tiles.h"
#include "pixels.h"

enum { X, WEIGHT, Y, SCRATCH };
enum { PLANES = 16, TAPS = 9, GAP = LINE / sizeof(REAL) };

typedef struct {
    int64_t rows, channels, filters, before[2], is_flipped;
    int64_t tile[2], together; /* the patches down and across in a tile, and the tiles in a batch */
    int64_t first, stop;       /* this thread's tiles */
    int64_t room, block[2];    /* a tile's pixels; the channels and filters whose planes are held at once */
    int64_t filter, channel, tap;
    Image x, y;
} Problem;

typedef struct {
    int64_t row;
    Range along[2]; /* in patches */
} Tile;

/* Sixteen matrices, which lie `step` apart. */
typedef struct {
    REAL *at;
    int64_t row, step;
} Planes;

static Tile tile_of(const Problem *s, int64_t number) {
    Tile t;
    for (int d = 1; d >= 0; d--) {
        const int64_t patches = (s->y.lengths[d] + 1) / 2, count = (patches + s->tile[d] - 1) / s->tile[d];
        t.along[d].start = number % count * s->tile[d], t.along[d].count = least(s->tile[d], patches - t.along[d].start);
        number /= count;
    }
    t.row = number;
    return t;
}

static int64_t patches_in(const Problem *s, int64_t first, int64_t stop) {
    int64_t count = 0;
    for (; first < stop; first++) count += tile_of(s, first).along[0].count * tile_of(s, first).along[1].count;
    return count;
}

/* The gap keeps the planes out of each other's cache sets. */
SW_INLINE Planes carve(REAL **scratch, int64_t rows, int64_t row) {
    const Planes planes = {*scratch, row, round_up(rows * row, 2 * GAP) + GAP};
    *scratch += PLANES * planes.step;
    return planes;
}

#define PLANE(to, step, i, j) (*(Vector *)((to) + (4 * (i) + (j)) * (step)))

SW_INLINE void spread_x(REAL *to, int64_t step, const Vector *x, int64_t line) {
    UNROLLED for (int i = 0; i < 4; i++) {
        const Vector *a = x + (i == 0 ? 0 : i == 2 ? 2 : 1) * line, *b = x + (i == 3 ? 3 : i == 2 ? 1 : 2) * line;
        Vector t[4];
        UNROLLED for (int j = 0; j < 4; j++) t[j] = i == 1 ? a[j] + b[j] : a[j] - b[j];
        PLANE(to, step, i, 0) = t[0] - t[2], PLANE(to, step, i, 1) = t[1] + t[2];
        PLANE(to, step, i, 2) = t[2] - t[1], PLANE(to, step, i, 3) = t[1] - t[3];
    }
}

SW_INLINE void spread_y(REAL *to, int64_t step, const Vector *y, int64_t line) {
    UNROLLED for (int i = 0; i < 4; i++) {
        Vector t[2];
        UNROLLED for (int j = 0; j < 2; j++) t[j] = i == 0 ? y[j] : i == 1 ? y[j] + y[line + j] : i == 2 ? y[j] - y[line + j] : -y[line + j];
        PLANE(to, step, i, 0) = t[0], PLANE(to, step, i, 1) = t[0] + t[1];
        PLANE(to, step, i, 2) = t[0] - t[1], PLANE(to, step, i, 3) = -t[1];
    }
}

/* One vector of channels of x or y, for some tiles. Each patch becomes a row of the planes. */
static void spread(const int of_x, Planes to, REAL *at, int64_t lanes, int64_t first, int64_t stop, const Problem *s, Vector *pixels) {
    const Image *image = of_x ? &s->x : &s->y;
    for (int64_t number = first; number < stop; number++) {
        const Tile t = tile_of(s, number);
        Range read[2];
        for (int d = 0; d < 2; d++) read[d] = (Range){2 * t.along[d].start - of_x * s->before[d], 2 * (t.along[d].count + of_x)};
        load(pixels, pixels + s->room, at + t.row * image->row, image, read[0], read[1], lanes);
        for (int64_t i = 0; i < t.along[0].count; i++)
            ROLLED for (int64_t j = 0; j < t.along[1].count; j++, to.at += to.row) {
                if (of_x) spread_x(to.at, to.step, pixels + 2 * (i * read[1].count + j), read[1].count);
                else spread_y(to.at, to.step, pixels + 2 * (i * read[1].count + j), read[1].count);
            }
    }
}

/* The same for so many channels, which become the planes' columns. */
static Planes spread_rows(int of_x, REAL *scratch, REAL *at, int64_t count, int64_t first, int64_t stop, const Problem *s, Vector *pixels) {
    const Planes planes = carve(&scratch, patches_in(s, first, stop), round_up(count, 2 * GAP) + GAP);
    for (int64_t c = 0; c < count; c += LANES) {
        const Planes to = {planes.at + c, planes.row, planes.step};
        spread(of_x, to, at + c * (of_x ? &s->x : &s->y)->channel, least(LANES, count - c), first, stop, s, pixels);
    }
    return planes;
}

static __attribute__((noinline)) void multiply(Matrix c, Matrix a, REAL *panel, int64_t rows, int64_t depth, int adding) {
    for (int64_t i = 0; i < rows; i += TILE_ROWS) {
        const Matrix b = {panel, TILE_COLUMNS, 1};
        if (rows - i > 4) tile(TILE_ROWS, from(c, i, 0), from(a, i, 0), b, least(TILE_ROWS, rows - i), depth, adding, 0);
        else tile(4, from(c, i, 0), from(a, i, 0), b, rows - i, depth, adding, 0);
    }
}

#if BY_WEIGHT
/* The gradients of one filter's taps, for a vector of channels. */
SW_INLINE void collect_taps(Vector *taps, const REAL *at, int64_t step) {
    Vector t[3][4];
    UNROLLED for (int j = 0; j < 4; j++) {
        const Vector sum = (PLANE(at, step, 1, j) + PLANE(at, step, 2, j)) / 2;
        t[0][j] = PLANE(at, step, 0, j) + sum, t[2][j] = sum + PLANE(at, step, 3, j);
        t[1][j] = (PLANE(at, step, 1, j) - PLANE(at, step, 2, j)) / 2;
    }
    UNROLLED for (int i = 0; i < 3; i++) {
        const Vector sum = (t[i][1] + t[i][2]) / 2;
        taps[3 * i] = t[i][0] + sum, taps[3 * i + 1] = (t[i][1] - t[i][2]) / 2, taps[3 * i + 2] = sum + t[i][3];
    }
}

/* The totals have a panel of all the block's filters for each tile's width of channels. */
static void add_up(REAL *totals, REAL *scratch, REAL *x, REAL *y, int64_t channels, int64_t filters, const Problem *s, Vector *pixels) {
    REAL *const panel = scratch;
    carve(&scratch, s->together * s->tile[0] * s->tile[1], TILE_COLUMNS);
    for (int64_t first = s->first; first < s->stop; first += s->together) {
        const int64_t stop = least(first + s->together, s->stop), patches = patches_in(s, first, stop);
        const Planes of_y = spread_rows(0, scratch, y, filters, first, stop, s, pixels);
        REAL *next = totals, *own = panel;
        const Planes of_x = carve(&own, patches, TILE_COLUMNS);
        for (int64_t c = 0; c < channels; c += TILE_COLUMNS) {
            const Planes total = carve(&next, filters, TILE_COLUMNS);
            if (channels - c <= TILE_COLUMNS - LANES) memset(of_x.at, 0, PLANES * of_x.step * sizeof(REAL));
            for (int64_t v = c; v < least(c + TILE_COLUMNS, channels); v += LANES)
                spread(1, (Planes){of_x.at + v - c, of_x.row, of_x.step}, x + v * s->x.channel, least(LANES, channels - v), first, stop, s, pixels);
            for (int p = 0; p < PLANES; p++)
                multiply((Matrix){total.at + p * total.step, TILE_COLUMNS, 1}, (Matrix){of_y.at + p * of_y.step, 1, of_y.row},
                         of_x.at + p * of_x.step, filters, patches, first > s->first);
        }
    }
}

void KERNEL(void *const *arrays, const Problem *s) {
    Vector *pixels = arrays[SCRATCH], taps[TAPS];
    REAL *const totals = (REAL *)(pixels + 2 * s->room), *scratch = totals;
    for (int64_t c = 0; c < s->block[0]; c += TILE_COLUMNS) carve(&scratch, s->block[1], TILE_COLUMNS);
    for (int64_t left = 0; left < s->channels; left += s->block[0])
        for (int64_t top = 0; top < s->filters; top += s->block[1]) {
            const int64_t channels = least(s->block[0], s->channels - left), filters = least(s->block[1], s->filters - top);
            add_up(totals, scratch, (REAL *)arrays[X] + left * s->x.channel, (REAL *)arrays[Y] + top * s->y.channel, channels, filters, s, pixels);
            REAL *next = totals;
            for (int64_t c = 0; c < channels; c += TILE_COLUMNS) {
                const Planes total = carve(&next, filters, TILE_COLUMNS);
                for (int64_t k = 0; k < filters; k++)
                    for (int64_t v = c; v < least(c + TILE_COLUMNS, channels); v += LANES) {
                        REAL *out = (REAL *)arrays[WEIGHT] + (top + k) * s->filter + (left + v) * s->channel;
                        collect_taps(taps, total.at + k * TILE_COLUMNS + v - c, total.step);
                        copy((Matrix){out, s->tap, s->channel}, (Matrix){(REAL *)taps, LANES, 1}, TAPS, least(LANES, channels - v), 1);
                    }
            }
        }
}
#else
SW_INLINE void spread_taps(REAL *to, int64_t step, const Vector *taps, int64_t apart) {
    UNROLLED for (int i = 0; i < 4; i++) {
        Vector t[3];
        UNROLLED for (int j = 0; j < 3; j++) {
            const Vector top = taps[j * apart], middle = taps[(3 + j) * apart], bottom = taps[(6 + j) * apart];
            t[j] = i == 0 ? top : i == 3 ? bottom : (i == 1 ? top + bottom + middle : top + bottom - middle) / 2;
        }
        PLANE(to, step, i, 0) = t[0], PLANE(to, step, i, 1) = (t[0] + t[2] + t[1]) / 2;
        PLANE(to, step, i, 2) = (t[0] + t[2] - t[1]) / 2, PLANE(to, step, i, 3) = t[2];
    }
}

/* A tile's width of filters, as panels with a row for each channel. */
static void spread_filters(Planes to, REAL *weight, int64_t filters, const Problem *s) {
    enum { SOME = 16 };
    Vector taps[SOME * TAPS * TILE_VECTORS] = {{0}};
    const int64_t together = s->channel == TAPS * s->tap ? SOME : 1;
    for (int64_t first = 0; first < s->channels; first += SOME) {
        const int64_t count = least(SOME, s->channels - first);
        for (int64_t c = 0; c < count; c += together) {
            const Matrix own = {(REAL *)taps + c * TAPS * TILE_COLUMNS, TILE_COLUMNS, 1};
            copy(own, (Matrix){weight + (first + c) * s->channel, s->tap, s->filter}, TAPS * least(together, count), filters, 1);
        }
        for (int64_t c = 0; c < count; c++)
            ROLLED for (int v = 0; v < TILE_VECTORS; v++)
                spread_taps(to.at + (first + c) * TILE_COLUMNS + v * LANES, to.step,
                            taps + (c * TAPS + (s->is_flipped ? TAPS - 1 : 0)) * TILE_VECTORS + v, s->is_flipped ? -TILE_VECTORS : TILE_VECTORS);
    }
}

/* One vector of filters of y, for some tiles. */
static void collect(REAL *y, Planes sums, int64_t lanes, int64_t first, int64_t stop, const Problem *s, Vector *pixels) {
    for (int64_t number = first; number < stop; number++) {
        const Tile t = tile_of(s, number);
        Range made[2];
        for (int d = 0; d < 2; d++) made[d] = within((Range){2 * t.along[d].start, 2 * t.along[d].count}, s->y.lengths[d]);
        for (int64_t i = 0; i < t.along[0].count; i++)
            ROLLED for (int64_t j = 0; j < made[1].count; j += 2, sums.at += sums.row) {
                Vector u[2][4], *out = pixels + 2 * i * made[1].count + j;
                UNROLLED for (int n = 0; n < 4; n++) {
                    const Vector second = PLANE(sums.at, sums.step, 1, n), third = PLANE(sums.at, sums.step, 2, n);
                    u[0][n] = PLANE(sums.at, sums.step, 0, n) + (second + third), u[1][n] = second - third - PLANE(sums.at, sums.step, 3, n);
                }
                UNROLLED for (int n = 0; n < 2; n++) {
                    out[n * made[1].count] = u[n][0] + (u[n][1] + u[n][2]);
                    if (j + 1 < made[1].count) out[n * made[1].count + 1] = u[n][1] - u[n][2] - u[n][3];
                }
            }
        move(pixels, y + t.row * s->y.row, &s->y, made[0], made[1], lanes, 1);
    }
}

void KERNEL(void *const *arrays, const Problem *s) {
    Vector *pixels = arrays[SCRATCH];
    REAL *scratch = (REAL *)(pixels + 2 * s->room);
    const Planes sums = carve(&scratch, s->together * s->tile[0] * s->tile[1], TILE_COLUMNS);
    REAL *const panels = scratch;
    const int are_kept = s->block[1] >= s->filters;
    for (int64_t k = 0; k < (are_kept ? s->filters : 1); k += TILE_COLUMNS) carve(&scratch, s->channels, TILE_COLUMNS);
    for (int64_t first = s->first; first < s->stop; first += s->together) {
        const int64_t stop = least(first + s->together, s->stop), patches = patches_in(s, first, stop);
        const Planes of_x = spread_rows(1, scratch, arrays[X], s->channels, first, stop, s, pixels);
        REAL *next = panels;
        for (int64_t k = 0; k < s->filters; k += TILE_COLUMNS, next = are_kept ? next : panels) {
            const Planes panel = carve(&next, s->channels, TILE_COLUMNS);
            const int64_t filters = least(TILE_COLUMNS, s->filters - k);
            if (!are_kept || first == s->first) spread_filters(panel, (REAL *)arrays[WEIGHT] + k * s->filter, filters, s);
            for (int p = 0; p < PLANES; p++)
                multiply((Matrix){sums.at + p * sums.step, TILE_COLUMNS, 1}, (Matrix){of_x.at + p * of_x.step, of_x.row, 1},
                         panel.at + p * panel.step, patches, s->channels, 0);
            for (int64_t v = 0; v < filters; v += LANES)
                collect((REAL *)arrays[Y] + (k + v) * s->y.channel, (Planes){sums.at + v, sums.row, sums.step},
                        least(LANES, filters - v), first, stop, s, pixels);
        }
    }
}
#endif

/* Depthwise convolution in two dimensions, of elements of type REAL. PASS says which of x, y and the weight is made.

   A vector holds one pixel of several channels, so no stride, dilation or small image wastes a lane. The arrays may
   have any layout: each tile is turned into that form in the scratch space, where it also gets its padding. */
#define TILE_VECTORS 1
#include "tiles.h"
#include "pixels.h"

enum { X, WEIGHT, Y, SCRATCH };
enum { PIXELS = 8, TAPS = 9 }; /* the sums that stay in registers */

typedef struct {
    int64_t size, stride, dilation, before, tile;
} Axis;

typedef struct {
    int64_t rows, channels, room; /* room: the vectors of one tile */
    Axis axes[2];
    Image images[3];
} Problem;

SW_INLINE int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }

/* What a range of x (for PASS X) or else of y is made from. */
SW_INLINE Range source_of(Range made, const Axis *a) {
    const int64_t reach = (a->size - 1) * a->dilation;
    if (PASS != X) return (Range){made.start * a->stride - a->before, (made.count - 1) * a->stride + reach + 1};
    const int64_t first = floor_div(made.start + a->before - reach, a->stride);
    return (Range){first, floor_div(made.start + made.count - 1 + a->before, a->stride) - first + 1};
}

/* Where in the source a tap lies, for the element `phase` of what is made. It is -1 if the stride skips that tap. */
SW_INLINE int64_t place_of(int64_t tap, int64_t phase, Range made, Range source, const Axis *a) {
    if (PASS != X) return tap * a->dilation;
    const int64_t padded = made.start + phase + a->before - tap * a->dilation;
    return padded % a->stride ? -1 : padded / a->stride - source.start;
}

/* One line of weighted sums. It reads up to PIXELS steps past its end. */
SW_INLINE void weigh(Vector *out, int64_t out_step, const Vector *in, const int64_t step, int64_t count,
                     const Vector *weights, const int64_t *places, int64_t taps) {
    for (int64_t j = 0; j < count; j += PIXELS) {
        Vector sums[PIXELS] = {{0}};
        ROLLED for (int64_t t = 0; t < taps; t++) {
            const Vector weight = weights[t], *at = in + j * step + places[t];
            UNROLLED for (int k = 0; k < PIXELS; k++) sums[k] += weight * at[k * step];
        }
        UNROLLED for (int k = 0; k < PIXELS; k++)
            if (j + k < count) out[(j + k) * out_step] = sums[k];
    }
}

/* For x, the elements that are a stride apart have the same taps, and are made together. */
static void convolve(Vector *out, const Vector *in, const Range *made, const Range *source, const Axis *axes,
                     const Vector *weights, Vector *chosen, int64_t *places) {
    const int64_t apart[2] = {PASS == X ? axes[0].stride : 1, PASS == X ? axes[1].stride : 1};
    const int64_t down = PASS == X ? 1 : axes[0].stride, step = PASS == X ? 1 : axes[1].stride;
    for (int64_t p = 0; p < least(apart[0], made[0].count); p++)
        for (int64_t q = 0; q < least(apart[1], made[1].count); q++) {
            int64_t taps = 0;
            for (int64_t a = 0; a < axes[0].size; a++) {
                const int64_t i = place_of(a, p, made[0], source[0], axes);
                for (int64_t b = 0; i >= 0 && b < axes[1].size; b++) {
                    const int64_t j = place_of(b, q, made[1], source[1], axes + 1);
                    if (j >= 0) chosen[taps] = weights[a * axes[1].size + b], places[taps++] = i * source[1].count + j;
                }
            }
            const int64_t count = (made[1].count - q + apart[1] - 1) / apart[1];
            for (int64_t i = p, line = 0; i < made[0].count; i += apart[0], line += down) {
                Vector *to = out + i * made[1].count + q;
                if (step == 1) weigh(to, apart[1], in + line * source[1].count, 1, count, chosen, places, taps);
                else weigh(to, 1, in + line * source[1].count, step, count, chosen, places, taps);
            }
        }
}

/* Add to so many taps' totals the products of a tile of y with what they meet in x. */
SW_INLINE void add_taps(const int most, Vector *totals, int64_t first, int64_t taps, const Vector *y, const Vector *x,
                        const Range *made, int64_t wide, const Axis *axes) {
    Vector sums[TAPS] = {{0}};
    int64_t places[TAPS];
    UNROLLED for (int k = 0; k < most; k++) {
        const int64_t t = least(first + k, taps - 1);
        places[k] = t / axes[1].size * axes[0].dilation * wide + t % axes[1].size * axes[1].dilation;
    }
    for (int64_t i = 0; i < made[0].count; i++) {
        const Vector *at = x + i * axes[0].stride * wide;
        ROLLED for (int64_t j = 0; j < made[1].count; j++, at += axes[1].stride, y++) {
            UNROLLED for (int k = 0; k < most; k++) sums[k] += *y * at[places[k]];
            __asm__("" : "+r"(at)); /* or the compiler keeps a pointer for every tap */
        }
    }
    UNROLLED for (int k = 0; k < most; k++)
        if (first + k < taps) totals[first + k] += sums[k];
}

void KERNEL(void *const *arrays, const Problem *s) {
    enum { MADE = PASS == X ? X : Y, SOURCE = PASS == X ? Y : X };
    const Image *images = s->images;
    const Axis *axes = s->axes;
    const int64_t taps = axes[0].size * axes[1].size, *lengths = images[MADE].lengths;
    Vector *in = arrays[SCRATCH], *out = in + s->room, *spare = out + s->room, *weights = spare + s->room;
    const Range filter[2] = {{0, axes[0].size}, {0, axes[1].size}};
    for (int64_t c = 0; c < s->channels; c += LANES) {
        const int64_t lanes = least(LANES, s->channels - c);
        REAL *weight = (REAL *)arrays[WEIGHT] + c * images[WEIGHT].channel;
        if (PASS == WEIGHT) memset(weights, 0, taps * sizeof(Vector));
        else load(weights, spare, weight, images + WEIGHT, filter[0], filter[1], lanes);
        for (int64_t n = 0; n < s->rows; n++)
            for (int64_t top = 0; top < lengths[0]; top += axes[0].tile)
                for (int64_t left = 0; left < lengths[1]; left += axes[1].tile) {
                    REAL *at[3];
                    for (int i = X; i <= Y; i += Y) at[i] = (REAL *)arrays[i] + n * images[i].row + c * images[i].channel;
                    const Range made[2] = {{top, least(axes[0].tile, lengths[0] - top)},
                                           {left, least(axes[1].tile, lengths[1] - left)}};
                    const Range source[2] = {source_of(made[0], axes), source_of(made[1], axes + 1)};
                    load(in, spare, at[SOURCE], images + SOURCE, source[0], source[1], lanes);
                    if (PASS != WEIGHT) {
                        convolve(out, in, made, source, axes, weights, weights + taps, (int64_t *)(weights + 2 * taps));
                        move(out, at[MADE], images + MADE, made[0], made[1], lanes, 1);
                        continue;
                    }
                    if (lanes < LANES) memset(out, 0, made[0].count * made[1].count * sizeof(Vector));
                    move(out, at[Y], images + Y, made[0], made[1], lanes, 0);
                    for (int64_t t = 0; t < taps; t += TAPS)
                        if (taps - t > 4) add_taps(TAPS, weights, t, taps, out, in, made, source[1].count, axes);
                        else add_taps(4, weights, t, taps, out, in, made, source[1].count, axes);
                }
        if (PASS == WEIGHT) move(weights, weight, images + WEIGHT, filter[0], filter[1], lanes, 1);
    }
}

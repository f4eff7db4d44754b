/* routed_linear, y = x weight[index]^T; or with OUTER routed_outer, which makes the weight's gradient from x and y's.

   Each expert's tokens are copied together, so many at a time, and multiplied as one matrix. */
#include "operands.h"

enum { X, Y, INDICES, WEIGHT, OFFSETS, NUMBERS, SCRATCH };

typedef struct {
    int64_t first, stop; /* this thread's experts */
    int64_t experts, tokens, most, widths[2], columns[2], weight_strides[3], block_elements, strip_elements, adds;
} Routes;

typedef struct {
    Operand *at;
    int64_t row, column;
} Factor;

static void multiply_plain(Matrix c, Factor a, Factor b, int64_t rows, int64_t columns, int64_t depth, int adding,
                           const Routes *s, REAL *panels) {
    const Product p = {1, rows, columns, depth, adding, c.row, s->block_elements, s->strip_elements,
                       {{{0, 1, {rows}, {a.row}}, {0, 1, {depth}, {a.column}}},
                        {{0, 1, {depth}, {b.row}}, {0, 1, {columns}, {b.column}}}}};
    multiply_operands(c, a.at, b.at, &p, panels);
}

SW_INLINE int is_held(int64_t index, const int64_t *numbers, int64_t count) {
    int found = 0;
    for (int64_t e = 0; e < count; e++) found |= numbers[e] == index;
    return found;
}

void KERNEL(void *const *arrays, const Routes *s) {
    const int64_t *offsets = arrays[OFFSETS], *numbers = arrays[NUMBERS], *widths = s->widths;
    REAL *panels = arrays[SCRATCH], *rows = panels + s->block_elements + s->strip_elements;
    REAL *const together[2] = {rows, rows + s->most * widths[X]};
    int64_t *chosen = (int64_t *)(rows + round_up(s->most * (widths[X] + widths[Y]), 2));
    const Factor x = {(Operand *)together[X], widths[X], 1};
#define INDEX(t) ((const int64_t *)arrays[INDICES])[offsets[INDICES * s->tokens + (t)]]
#define ROW(type, side, t) ((type *)arrays[side] + offsets[(side) * s->tokens + (t)])
    for (int64_t t = 0; !OUTER && !s->first && t < s->tokens; t++)
        if (!is_held(INDEX(t), numbers, s->experts)) memset(ROW(REAL, Y, t), 0, widths[Y] * sizeof(REAL));
    for (int64_t e = s->first; e < s->stop; e++) {
        const int64_t *strides = s->weight_strides;
        const Matrix gradient = {(REAL *)arrays[WEIGHT] + OUTER * e * strides[0], strides[1], strides[2]};
        const Factor turned = {(Operand *)arrays[WEIGHT] + e * strides[0], strides[2], strides[1]};
        int is_begun = s->adds;
        for (int64_t t = 0; t < s->tokens;) {
            int64_t count = 0;
            for (; t < s->tokens && count < s->most; t++) chosen[count] = t, count += INDEX(t) == numbers[e];
            if (!count) break;
            for (int side = X; side <= (OUTER ? Y : X); side++)
                for (int64_t i = 0; i < count; i++) {
                    Operand *to = (Operand *)together[side] + i * widths[side], *row = ROW(Operand, side, chosen[i]);
                    for (int64_t j = 0; j < widths[side]; j++) to[j] = row[j * s->columns[side]];
                }
            const Factor y_turned = {(Operand *)together[Y], 1, widths[Y]};
            const Matrix y = {together[Y], widths[Y], 1};
            if (OUTER) multiply_plain(gradient, y_turned, x, widths[Y], widths[X], count, is_begun, s, panels);
            else multiply_plain(y, x, turned, count, widths[Y], widths[X], 0, s, panels);
            for (int64_t i = 0; !OUTER && i < count; i++)
                copy((Matrix){ROW(REAL, Y, chosen[i]), 0, s->columns[Y]}, from(y, i, 0), 1, widths[Y], 1);
            is_begun = 1;
        }
        if (OUTER && !is_begun) memset(gradient.at, 0, widths[X] * widths[Y] * sizeof(REAL));
    }
}

/* Pack an operand of `half_product.h`. Its lines are the rows of the left one, or the columns of the right one.

   A band of lines is read a stretch at a time, in the order in which it lies in memory, into a small array of pairs
   that is padded with zeros. Squares of that are then stored, and turned if need be. */
enum { BAND = 32, STRETCH = 128, PER_FLOAT = METHOD == WIDENED ? 1 : 2 };

typedef struct {
    const uint16_t *at;
    const Runs *lines, *depth;
} Halves;

SW_INLINE float widened(uint16_t x) { return HALF == 1 ? sw_from_bfloat16(x) : sw_from_float16(x); }

SW_INLINE Ahead halves_ahead(Halves x, int64_t line, int64_t lines, int64_t k, int64_t depth) {
    const int64_t next_line = x.lines->strides[0], next_k = x.depth->strides[0], by_lines = next_k == 1;
    if (depth <= 0 || x.lines->count + x.depth->count > 2 || (next_line != 1 && !by_lines)) return (Ahead){0};
    const char *at = (const char *)(x.at + offset_of(x.lines, line) + offset_of(x.depth, k));
    const int64_t lead = (uintptr_t)at % LINE;
    return (Ahead){at - lead, 0, lead + 2 * (by_lines ? depth : lines), 2 * (by_lines ? next_line : next_k), by_lines ? lines : depth};
}

/* to[i][j] = at[down[i] + across[j]] */
static void gather_halves(uint16_t *to, const int64_t stride, const uint16_t *at, const int64_t *down,
                          const int64_t *across, int64_t rows, int64_t columns) {
    for (int64_t j = 0; j < columns;) {
        const uint16_t *source = at + across[j];
#define COPIED_IF_ADJACENT(count) \
    if (j + count <= columns && are_adjacent(across + j, count)) { \
        for (int64_t i = 0; i < rows; i++) memcpy(to + i * stride + j, source + down[i], 2 * count); \
        j += count; \
        continue; \
    }
        COPIED_IF_ADJACENT(32) COPIED_IF_ADJACENT(8) COPIED_IF_ADJACENT(2)
        for (int64_t i = 0; i < rows; i++) to[i * stride + j] = source[down[i]];
        j++;
    }
}

/* LANES pairs, which are of one line or, for a panel, of neighbouring lines. */
SW_INLINE void store_pairs(float *to, const float *pairs, const int is_panel) {
    if (METHOD != WIDENED) {
        *(Vector *)to = *(const Vector *)pairs;
    } else if (is_panel) {
#pragma omp simd
        for (int i = 0; i < LANES; i++) to[i] = widened(sw_bits(pairs[i])), to[TILE_COLUMNS + i] = widened(sw_bits(pairs[i]) >> 16);
    } else {
#pragma omp simd
        for (int i = 0; i < 2 * LANES; i++) to[i] = widened(((const uint16_t *)pairs)[i]);
    }
}

/* Each line takes `stride` floats: one after the other, or side by side in panels a tile wide. */
SW_INLINE void pack_halves(float *to, int64_t stride, const int is_panel, Halves x, int64_t first, int64_t lines,
                           int64_t first_k, int64_t depth) {
    const int by_lines = x.depth->strides[0] <= x.lines->strides[0];
    int64_t starts[BAND], steps[MOST_DEPTH * PER_FLOAT];
    float pairs[BAND * STRETCH / 2] __attribute__((aligned(LINE))), square[LANES * LANES];
    uint16_t apart[STRETCH * BAND] __attribute__((aligned(LINE)));
    list_offsets(steps, x.depth, first_k, depth);
    for (int64_t band = 0; band < (is_panel ? round_up(lines, TILE_COLUMNS) : lines); band += BAND) {
        const int64_t count = band < lines ? least(BAND, lines - band) : 0;
        list_offsets(starts, x.lines, first + band, count);
        for (int64_t k = 0; k < depth; k += STRETCH) {
            const int64_t length = least(STRETCH, depth - k), padded = round_up(length, 32) / 2;
            if (count < BAND || length % 32) memset(by_lines ? (void *)pairs : apart, 0, sizeof apart);
            if (by_lines) gather_halves((uint16_t *)pairs, STRETCH, x.at, starts, steps + k, count, length);
            else gather_halves(apart, BAND, x.at, steps + k, starts, length, count);
            for (int64_t p = 0; p < padded && !by_lines; p++)
#pragma omp simd
                for (int i = 0; i < BAND; i++)
                    ((uint32_t *)pairs)[p * BAND + i] = apart[2 * p * BAND + i] | (uint32_t)apart[(2 * p + 1) * BAND + i] << 16;
            for (int64_t i = 0; i < BAND; i += LANES)
                for (int64_t p = 0; p < padded; p += LANES) {
                    Matrix found = by_lines ? (Matrix){pairs + i * STRETCH / 2 + p, STRETCH / 2} : (Matrix){pairs + p * BAND + i, BAND};
                    if (by_lines == is_panel) {
                        turn_square((Matrix){square, LANES}, transposed(found), 1);
                        found = (Matrix){square, LANES};
                    }
                    const int64_t line = band + i, along = (k + 2 * p) / PER_FLOAT, lane = line % TILE_COLUMNS;
                    float *place = to + (is_panel ? (line - lane) * stride + along * TILE_COLUMNS + lane : line * stride + along);
                    const int64_t next = is_panel ? 2 / PER_FLOAT * TILE_COLUMNS : stride;
                    ROLLED for (int n = 0; n < LANES; n++) store_pairs(place + n * next, found.at + n * found.row, is_panel);
                }
        }
    }
}

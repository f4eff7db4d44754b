/* Move rectangles of pixels between an image of any layout and a tile, whose vectors hold one pixel of several channels. */
typedef struct {
    int64_t lengths[2], row, channel, strides[2];
} Image;

typedef struct {
    int64_t start, count;
} Range;

SW_INLINE Matrix pixels(Vector *at) { return (Matrix){(REAL *)at, LANES, 1}; }
SW_INLINE Matrix line_of(REAL *at, const Image *image, int64_t top, int64_t left) {
    return (Matrix){at + top * image->strides[0] + left * image->strides[1], image->strides[1], image->channel};
}

/* Between an image and a dense tile that lies within it. Whole lines that follow each other are turned in one go. */
static void move(Vector *tile, REAL *at, const Image *image, Range down, Range across, int64_t lanes, int storing) {
    const int is_flat = image->strides[0] == across.count * image->strides[1];
    const int64_t length = is_flat ? down.count * across.count : across.count;
    for (int64_t i = 0; i < (is_flat ? 1 : down.count); i++) {
        const Matrix own = pixels(tile + i * length), other = line_of(at, image, down.start + i, across.start);
        copy(storing ? other : own, storing ? own : other, length, lanes, 1);
    }
}

SW_INLINE Range within(Range range, int64_t length) {
    const int64_t start = least(range.start < 0 ? 0 : range.start, length), stop = least(range.start + range.count, length);
    return (Range){start, stop > start ? stop - start : 0};
}

/* A tile with zeros where it lies outside the image. */
static void load(Vector *tile, Vector *spare, REAL *at, const Image *image, Range down, Range across, int64_t lanes) {
    const Range high = within(down, image->lengths[0]), wide = within(across, image->lengths[1]);
    if (lanes < LANES) memset(spare, 0, high.count * wide.count * sizeof(Vector));
    move(spare, at, image, high, wide, lanes, 0);
    for (int64_t i = 0; i < down.count; i++, tile += across.count) {
        const int64_t line = down.start + i - high.start, is_inside = line >= 0 && line < high.count && wide.count;
        const int64_t lead = is_inside ? wide.start - across.start : 0, count = is_inside ? wide.count : 0;
        memset(tile, 0, lead * sizeof(Vector));
        if (count) memcpy(tile + lead, spare + line * count, count * sizeof(Vector));
        memset(tile + lead + count, 0, (across.count - lead - count) * sizeof(Vector));
    }
}

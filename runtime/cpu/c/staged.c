/* Run a loop's kernel a tile at a time. An array whose innermost elements lie apart is staged: each of its tiles is
   turned into dense rows in the scratch space, or back from there. Such elements have four bytes. */
#define REAL uint32_t
#define TILE_VECTORS 1
#include "tiles.h"

enum { LOOP, SCRATCH, ARRAYS };
enum { LOADED = 1, STORED = 2 };

typedef struct {
    int64_t rank, count, dense_axis, pitch;
    int64_t lists[]; /* the tile's sizes; each array's element size; how each is staged; the loop's own numbers */
} Staging;

void KERNEL(void *const *arrays, const Staging *s) {
    const int64_t rank = s->rank, count = s->count, last = rank - 1, each = rank + 2;
    const int64_t *tile = s->lists, *bytes = tile + rank, *staging = bytes + count, *sizes = staging + count;
    int64_t numbers[rank + count * each], corner[rank];
    void *pointers[count];
    Matrix own[count], staged[count];
    memcpy(numbers, sizes, sizeof numbers), memset(corner, 0, sizeof corner);
    for (int64_t a = 0, used = 0; a < count; a++) {
        int64_t *strides = numbers + rank + a * each;
        own[a] = (Matrix){0, 1, strides[last]}, staged[a] = (Matrix){(REAL *)arrays[SCRATCH] + used, s->pitch, 1};
        if (staging[a]) strides[s->dense_axis] = s->pitch, used += tile[s->dense_axis] * s->pitch;
    }
    for (int64_t d = 0; d >= 0;) {
        for (d = 0; d < rank; d++) numbers[d] = least(tile[d], sizes[d] - corner[d]);
        for (int64_t a = 0; a < count; a++) {
            const int64_t *strides = sizes + rank + a * each;
            int64_t offset = 0;
            for (d = 0; d < rank; d++) offset += corner[d] * strides[d];
            own[a].at = (REAL *)((char *)arrays[ARRAYS + a] + offset * bytes[a]);
            pointers[a] = staging[a] ? staged[a].at : own[a].at, numbers[rank + a * each + rank] = strides[rank] + offset;
            if (staging[a] & LOADED) copy(staged[a], own[a], numbers[s->dense_axis], numbers[last], 1);
        }
        ((void (*)(void *const *, const int64_t *))arrays[LOOP])(pointers, numbers);
        for (int64_t a = 0; a < count; a++) {
            if (staging[a] & STORED) copy(own[a], staged[a], numbers[s->dense_axis], numbers[last], 1);
            numbers[rank + a * each + rank + 1] = 0; /* only the first tile clears the sums */
        }
        for (d = last; d >= 0 && (corner[d] += tile[d]) >= sizes[d]; d--) corner[d] = 0;
    }
}

/* A batch of matmuls. */
#include "operands.h"

enum { A, B, C, OFFSETS, SCRATCH };

void KERNEL(void *const *arrays, const Product *s) {
    const int64_t *offsets = arrays[OFFSETS];
    for (int64_t n = 0; n < s->batch; n++, offsets++) {
        const Matrix c = {(REAL *)arrays[C] + offsets[C * s->batch], s->c_row, 1};
        multiply_operands(c, (Operand *)arrays[A] + offsets[A * s->batch], (Operand *)arrays[B] + offsets[B * s->batch], s,
                          arrays[SCRATCH]);
    }
}

/* A product whose operands are of type REAL, or with HALF in half precision. They lie in the runs that `s` has. */
#if HALF
#include "half_product.h"
typedef uint16_t Operand;

SW_INLINE void multiply_operands(Matrix c, Operand *a, Operand *b, const Product *s, REAL *scratch) {
    multiply_halves(c, (Halves){a, &s->runs[0][0], &s->runs[0][1]}, (Halves){b, &s->runs[1][1], &s->runs[1][0]}, s, scratch);
}
#else
#include "product.h"
typedef REAL Operand;

SW_INLINE void multiply_operands(Matrix c, Operand *a, Operand *b, const Product *s, REAL *scratch) {
    multiply(c, (Folded){a, &s->runs[0][0], &s->runs[0][1]}, (Folded){b, &s->runs[1][0], &s->runs[1][1]}, s, scratch);
}
#endif

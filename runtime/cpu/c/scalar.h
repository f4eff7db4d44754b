/* The functions that ops' scalar expressions call.

   Those that activations use are branch-free polynomials in float, so that loops vectorise. The coefficients are
   weighted least-squares fits at Chebyshev nodes, or Taylor's; the results are within 3 units in the last place.
   Fused multiply-adds are spelt out, because the compiler is told to add none: a value must not depend
   on which loop it was fused into, or copies of a weight on different ranks would drift apart. */
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define NATIVE_BYTES 64
#elif defined(__AVX__)
#define NATIVE_BYTES 32
#else
#define NATIVE_BYTES 16
#endif
#ifndef VECTOR_BYTES /* tests set it, to run the other processors' shapes of tile */
#define VECTOR_BYTES NATIVE_BYTES
#endif

#define SW_INLINE static inline __attribute__((always_inline))

#ifdef __FP_FAST_FMAF
#define SW_FMA(a, b, c) __builtin_fmaf(a, b, c)
#else
#define SW_FMA(a, b, c) ((a) * (b) + (c))
#endif

/* A selection that cannot become a jump. The condition is 0 or 1. */
SW_INLINE float sw_select(int condition, float x, float y) {
    union { float real; int32_t bits; } first = {x}, second = {y};
    first.bits = (first.bits & -condition) | (second.bits & (condition - 1));
    return first.real;
}

SW_INLINE float sw_expf(float x) {
    const float rounder = 12582912.0f; /* 1.5 * 2^23: adding it leaves an integer in the low bits */
    float bounded = x > 89.0f ? 89.0f : x;
    union { float real; uint32_t bits; } power = {SW_FMA(bounded, 1.442695041f, rounder)};
    float n = power.real - rounder;
    float r = SW_FMA(n, -0.693359375f, bounded); /* ln 2 in two parts */
    r = SW_FMA(n, 2.12194440e-4f, r);
    float p = SW_FMA(r, 1.394608842e-03f, 8.369078013e-03f);
    p = SW_FMA(r, p, 4.166626961e-02f);
    p = SW_FMA(r, p, 1.666651680e-01f);
    p = SW_FMA(r, p, 0.5f);
    p = SW_FMA(r, p, 1.0f);
    p = SW_FMA(r, p, 1.0f);
    power.bits = (power.bits + 126) << 23; /* 2^(n - 1), which exists where 2^n may not */
    return x < -86.5f ? 0.0f : (p + p) * power.real;
}

SW_INLINE float sw_erff(float x) {
    float s = x * x, a = __builtin_fabsf(x);
    float near = SW_FMA(s, 7.882497111e-05f, -8.018854993e-04f);
    near = SW_FMA(s, near, 5.189311943e-03f);
    near = SW_FMA(s, near, -2.685432880e-02f);
    near = SW_FMA(s, near, 1.128359746e-01f);
    near = SW_FMA(s, near, -3.761262690e-01f);
    near = SW_FMA(s, near, 1.128379166e+00f);
    float b = a > 4.0f ? 4.0f : a; /* far is log(erfc(b)) */
    float far = SW_FMA(b, 1.478725826e-04f, -2.568081970e-03f);
    far = SW_FMA(b, far, 2.031918602e-02f);
    far = SW_FMA(b, far, -9.994420170e-02f);
    far = SW_FMA(b, far, -6.417638113e-01f);
    far = SW_FMA(b, far, -1.124928170e+00f);
    far = SW_FMA(b, far, -8.683325878e-04f);
    float outer = __builtin_copysignf(1.0f - sw_expf(far), x);
    return a < 1.0f ? x * near : outer;
}

SW_INLINE float sw_tanhf(float x) {
    float s = x * x, a = __builtin_fabsf(x);
    float p = SW_FMA(s, -5.769623999e-03f, 2.070324735e-02f);
    p = SW_FMA(s, p, -5.376206700e-02f);
    p = SW_FMA(s, p, 1.333175841e-01f);
    p = SW_FMA(s, p, -3.333329666e-01f);
    float outer = __builtin_copysignf(1.0f - 2.0f / (sw_expf(a + a) + 1.0f), x);
    return a < 0.62f ? SW_FMA(x * s, p, x) : outer;
}

SW_INLINE float sw_expm1f(float x) {
    float p = SW_FMA(x, 1.0f / 3628800, 1.0f / 362880);
    p = SW_FMA(x, SW_FMA(x, SW_FMA(x, p, 1.0f / 40320), 1.0f / 5040), 1.0f / 720);
    p = SW_FMA(x, SW_FMA(x, SW_FMA(x, SW_FMA(x, p, 1.0f / 120), 1.0f / 24), 1.0f / 6), 0.5f);
    return __builtin_fabsf(x) < 0.7f ? SW_FMA(x * x, p, x) : sw_expf(x) - 1.0f;
}

/* x is 2^n (1 + f), with 1 + f near 1, whose logarithm is 2 atanh(s). */
SW_INLINE float sw_logf(float x) {
    const int is_tiny = x < 0x1p-126f;
    union { float real; int32_t bits; } m = {is_tiny ? x * 0x1p23f : x};
    const int32_t shift = (m.bits - 0x3F3504F3) >> 23; /* the bits of the root of a half */
    m.bits -= (uint32_t)shift << 23;
    const float n = shift - (is_tiny ? 23 : 0), f = m.real - 1.0f, s = f / (2.0f + f), t = s * s;
    const float rest = t * SW_FMA(t, SW_FMA(t, SW_FMA(t, 2.0f / 9, 2.0f / 7), 2.0f / 5), 2.0f / 3);
    const float usual = SW_FMA(n, 0.693359375f, SW_FMA(n, -2.12194440e-4f, SW_FMA(s, rest - f, f)));
    const float odd = sw_select(x == 0, -__builtin_inff(), sw_select(x > 0, x, __builtin_nanf("")));
    return sw_select((x > 0) & (x < __builtin_inff()), usual, odd);
}

SW_INLINE float sw_log1pf(float x) {
    const float sum = 1.0f + x, lost = (x - (sum - 1.0f)) / sum;
    return sw_logf(sum) + sw_select((sum > 0) & (sum < 0x1p24f), lost, 0);
}

/* sin(x + 2 pi shift). The parts of 1 / (2 pi) have 29 bits each, so their products with any float are exact. */
SW_INLINE float sw_sinf(float x, const double shift) {
    static const double parts[] = {0x1.45f306d0p-3, 0x1.93910540p-32, 0x1.4fe13ab0p-61, 0x1.d1f534d0p-90,
                                   0x1.b81b6c50p-119, 0x1.5993c400p-150, 0x1.c820ff20p-177};
    double turns = shift;
#pragma GCC unroll 7
    for (int i = 0; i < 7; i++) turns += x * parts[i] - __builtin_rint(x * parts[i]);
    const double halves = __builtin_rint(2 * turns), sign = 1 - 2 * __builtin_fabs(halves - 2 * __builtin_rint(halves / 2));
    const float r = (2 * turns - halves) * sign * 3.141592653589793, t = r * r;
    float p = SW_FMA(t, SW_FMA(t, 1.0f / 6227020800, -1.0f / 39916800), 1.0f / 362880);
    p = SW_FMA(t, SW_FMA(t, SW_FMA(t, p, -1.0f / 5040), 1.0f / 120), -1.0f / 6);
    return SW_FMA(r * t, p, r);
}

#define SW_PICK(x, name, in_float) _Generic((x), float: in_float(x), default: __builtin_##name(x))
#define sw_exp(x) SW_PICK(x, exp, sw_expf)
#define sw_erf(x) SW_PICK(x, erf, sw_erff)
#define sw_tanh(x) SW_PICK(x, tanh, sw_tanhf)
#define sw_expm1(x) SW_PICK(x, expm1, sw_expm1f)
#define sw_log(x) SW_PICK(x, log, sw_logf)
#define sw_log1p(x) SW_PICK(x, log1p, sw_log1pf)
#define sw_sqrt(x) SW_PICK(x, sqrt, __builtin_sqrtf)
#define sw_sin(x) _Generic((x), float: sw_sinf(x, 0), default: __builtin_sin(x))
#define sw_cos(x) _Generic((x), float: sw_sinf(x, 0.25), default: __builtin_cos(x))
#define sw_floor(x) SW_PICK(x, floor, __builtin_floorf)
#define sw_tan(x) SW_PICK(x, tan, __builtin_tanf)
#define sw_asin(x) SW_PICK(x, asin, __builtin_asinf)
#define sw_acos(x) SW_PICK(x, acos, __builtin_acosf)
#define sw_atan(x) SW_PICK(x, atan, __builtin_atanf)
#define sw_sinh(x) SW_PICK(x, sinh, __builtin_sinhf)
#define sw_cosh(x) SW_PICK(x, cosh, __builtin_coshf)
#define sw_asinh(x) SW_PICK(x, asinh, __builtin_asinhf)
#define sw_acosh(x) SW_PICK(x, acosh, __builtin_acoshf)
#define sw_atanh(x) SW_PICK(x, atanh, __builtin_atanhf)
#define sw_erfc(x) SW_PICK(x, erfc, __builtin_erfcf)
#define sw_ceil(x) SW_PICK(x, ceil, __builtin_ceilf)
#define sw_rint(x) SW_PICK(x, rint, __builtin_rintf)
#define sw_trunc(x) SW_PICK(x, trunc, __builtin_truncf)
#define sw_atan2(y, x) _Generic((y), float: __builtin_atan2f(y, x), default: __builtin_atan2(y, x))
#define sw_pow(x, y) \
    _Generic((x), float: __builtin_powf(x, y), double: __builtin_pow(x, y), default: sw_pow_integer(x, y))

#define SW_MATH(name) __builtin_##name
#define SW_BY_KIND(x, name) _Generic((x), float: name##_real, double: name##_real, default: name##_integer)
#define sw_floor_div(x, y) SW_BY_KIND(x, sw_floor_div)(x, y)
#define sw_remainder(x, y) SW_BY_KIND(x, sw_remainder)(x, y)

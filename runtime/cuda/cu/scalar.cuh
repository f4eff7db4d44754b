// The narrow types, and the functions that ops' scalar expressions call. No CUDA header is needed.
#define SW_INFINITY __uint_as_float(0x7F800000u)

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

struct bfloat16 { unsigned short bits; };
struct float16 { unsigned short bits; };

#if SW_ARCH < 800
SW_INLINE unsigned short to_bfloat16(float x) {
    const unsigned bits = __float_as_uint(x);
    return (x != x ? 0x7FC00000u : bits + 0x7FFFu + (bits >> 16 & 1)) >> 16;
}
#endif

// From a stored element to the type that is computed in, and back.
template <class T> SW_INLINE T widen(T x) { return x; }
SW_INLINE float widen(bfloat16 x) { return __uint_as_float((unsigned)x.bits << 16); }
SW_INLINE float widen(float16 x) { return from_float16(x.bits); }

template <class T, class Wide> SW_INLINE T narrow(Wide x) {
    if constexpr (is_same<T, bfloat16>) return {to_bfloat16(x)};
    else if constexpr (is_same<T, float16>) return {to_float16(x)};
    else return x;
}

// A power of two that brings numbers up to this size to 256 at most, so that dividing by it rounds nothing.
SW_INLINE float sw_float8_scale(float largest) {
    const unsigned exponent = __float_as_uint(largest) >> 23 & 0xFF;
    return __uint_as_float((exponent < 8 ? 1 : exponent - 7) << 23);
}

// The bits of the nearest float8 with four bits of exponent and three of mantissa. Beyond its range that is NaN.
SW_INLINE unsigned char sw_float8_bits(float x) {
    const unsigned bits = __float_as_uint(x), size = bits & 0x7FFFFFFFu, sign = bits >> 24 & 0x80;
    if (size > 0x43E00000u) return sign | 0x7F;
    if (size < 0x3C800000u) return sign | (unsigned)rintf(__uint_as_float(size) * 512);
    return sign | ((size + 0x7FFFFu + (size >> 20 & 1) >> 20) - (120 << 3));
}

#define SW_REAL(name)                                         \
    SW_INLINE float sw_##name(float x) { return name##f(x); } \
    SW_INLINE double sw_##name(double x) { return name(x); }
SW_REAL(exp) SW_REAL(expm1) SW_REAL(log) SW_REAL(log1p) SW_REAL(sqrt)
SW_REAL(sin) SW_REAL(cos) SW_REAL(tanh) SW_REAL(erf) SW_REAL(floor)
SW_REAL(tan) SW_REAL(asin) SW_REAL(acos) SW_REAL(atan) SW_REAL(sinh) SW_REAL(cosh) SW_REAL(asinh)
SW_REAL(acosh) SW_REAL(atanh) SW_REAL(erfc) SW_REAL(ceil) SW_REAL(rint) SW_REAL(trunc)

SW_INLINE float sw_atan2(float y, float x) { return atan2f(y, x); }
SW_INLINE double sw_atan2(double y, double x) { return atan2(y, x); }

SW_INLINE float sw_fma(float a, float b, float c) { return fmaf(a, b, c); }
SW_INLINE double sw_fma(double a, double b, double c) { return fma(a, b, c); }

template <class T> constexpr bool is_real = is_same<T, float> || is_same<T, double>;

template <class T> SW_INLINE T sw_pow(T x, T y) {
    if constexpr (is_same<T, float>) return powf(x, y);
    else if constexpr (is_same<T, double>) return pow(x, y);
    else return sw_pow_integer(x, y);
}

template <class T> SW_INLINE T sw_floor_div(T x, T y) {
    if constexpr (is_real<T>) return sw_floor_div_real(x, y);
    else return sw_floor_div_integer(x, y);
}

template <class T> SW_INLINE T sw_remainder(T x, T y) {
    if constexpr (is_real<T>) return sw_remainder_real(x, y);
    else return sw_remainder_integer(x, y);
}

// CUDA's built-ins, and the functions that runtime/cuda/cu/hardware.cuh writes in PTX, for a C++ compiler.
//
// The arrangements of mma and ldmatrix are those of the PTX manual's sections on them. They are written here as
// strides, in the form in which NVIDIA's CUTLASS states them (MMA_Traits<SM80_16x8x16_F32BF16BF16F32_TN>, and
// Copy_Traits of SM75_U32x4_LDSM_N and SM75_U16x8_LDSM_T), so that they do not merely repeat the kernels' arithmetic.
#include "threads.h"

static Machine *machine;

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)
#define threadIdx (machine->thread)
#define blockIdx (machine->block)

#define MATH(name) extern "C" float name##f(float); extern "C" double name(double);
MATH(exp) MATH(expm1) MATH(log) MATH(log1p) MATH(sqrt) MATH(sin) MATH(cos) MATH(tanh) MATH(erf) MATH(floor) MATH(rint)
MATH(tan) MATH(asin) MATH(acos) MATH(atan) MATH(sinh) MATH(cosh) MATH(asinh)
MATH(acosh) MATH(atanh) MATH(erfc) MATH(ceil) MATH(trunc)
extern "C" float atan2f(float, float);
extern "C" double atan2(double, double);
extern "C" float powf(float, float), fmaf(float, float, float), ldexpf(float, int), frexpf(float, int *);
extern "C" double pow(double, double), fmod(double, double), fma(double, double, double);
#define __expf expf
#define __ffs __builtin_ffs
#define __popc __builtin_popcount

template <class To, class From> static To reread(const From &from) {
    To to{};
    __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}
static float __uint_as_float(unsigned x) { return reread<float>(x); }
static unsigned __float_as_uint(float x) { return reread<unsigned>(x); }

static void __syncthreads() { machine->meet_block(); }
static bool __syncthreads_or(bool vote) {
    static bool any;
    __syncthreads();
    any = false;
    __syncthreads();
    any |= vote;
    __syncthreads();
    return any;
}
static unsigned char *dynamic_shared() { return machine->shared; }

// Every lane shows its value, and `read` may then look at any lane's.
template <class T, class Read> static void in_warp(const T &own, Read read) {
    static_assert(sizeof(T) <= sizeof machine->posts[0]);
    __builtin_memcpy(machine->posts[threadIdx.x], &own, sizeof(T));
    machine->meet_warp();
    const unsigned first = threadIdx.x / 32 * 32;
    read([&](int lane) -> const T & { return *(const T *)machine->posts[first + lane]; }, (int)threadIdx.x % 32);
    machine->meet_warp();
}

template <class T> static T __shfl_sync(unsigned, T x, int source) {
    in_warp(x, [&](auto of, int) { x = of(source % 32); });
    return x;
}
template <class T> static T __shfl_xor_sync(unsigned all, T x, int bits) { return __shfl_sync(all, x, threadIdx.x % 32 ^ bits); }
template <class T> static T __shfl_up_sync(unsigned all, T x, unsigned distance) {
    const unsigned lane = threadIdx.x % 32;
    return __shfl_sync(all, x, lane < distance ? lane : lane - distance);
}
static unsigned __ballot_sync(unsigned, bool vote) {
    unsigned votes = 0;
    in_warp(vote, [&](auto of, int) { for (int lane = 0; lane < 32; lane++) votes |= (unsigned)of(lane) << lane; });
    return votes;
}

// A float with so many bits of significand and exponent, by arithmetic and not by the kernels' bit tricks.
template <int BITS, int EXPONENT_BITS> struct Format {
    static constexpr int BIAS = (1 << (EXPONENT_BITS - 1)) - 1, INFINITE = ((1 << EXPONENT_BITS) - 1) << BITS;

    static float decode(unsigned short x) {
        const int size = x & 0x7FFF, exponent = size >> BITS, fraction = size & ((1 << BITS) - 1);
        float value = ldexpf(exponent ? fraction + (1 << BITS) : fraction, (exponent ? exponent : 1) - BIAS - BITS);
        if (size >= INFINITE) value = fraction ? __builtin_nanf("") : __builtin_inff();
        return x >> 15 ? -value : value;
    }

    static unsigned short encode(float x) {
        if (x != x) return 0x7FFF;
        const float size = __builtin_fabsf(x);
        int exponent = 0;
        frexpf(size, &exponent);
        exponent = size == 0 || exponent - 1 < 1 - BIAS ? 1 - BIAS : exponent - 1;
        const double bits = rintf(ldexpf(size, BITS - exponent)) + (double)((exponent + BIAS - 1) << BITS);
        return (__builtin_signbit(x) ? 0x8000 : 0) | (bits < INFINITE ? (int)bits : INFINITE);
    }
};
static float from_float16(unsigned short x) { return Format<10, 5>::decode(x); }
static unsigned short to_float16(float x) { return Format<10, 5>::encode(x); }

#if __CUDA_ARCH__ >= 800
static unsigned short to_bfloat16(float x) { return Format<7, 8>::encode(x); }

template <bool BFLOAT> static unsigned pack(float low, float high) {
    const auto encode = BFLOAT ? to_bfloat16 : to_float16;
    return encode(low) | (unsigned)encode(high) << 16;
}

static void check_aligned(const void *address) {
    if ((unsigned long)address % 16) machine->fault = "an address for ldmatrix or cp.async is not a multiple of 16";
}

template <bool TRANSPOSED> static void load_matrices(unsigned (&to)[4], const void *row) {
    check_aligned(row);
    in_warp(row, [&](auto of, int lane) {
        unsigned short values[8];
        for (int v = 0; v < 8; v++) {  // `bit` counts through the 32 rows of 128 bits that the lanes point to
            const int bit = v / 2 * 1024 + (TRANSPOSED ? lane % 4 * 256 + lane / 4 * 16 + v % 2 * 128 : lane * 32 + v % 2 * 16);
            values[v] = ((const unsigned short *)of(bit / 128))[bit % 128 / 16];
        }
        __builtin_memcpy(to, values, sizeof values);
    });
}

template <bool BFLOAT> static void multiply_add(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    static float left[16 * 16], right[8 * 16];  // (m, k) and (n, k), with the first index dense
    const unsigned b[2] = {b0, b1};
    const int lane = threadIdx.x % 32;
    const auto element = [](const unsigned *registers, int v) {
        const unsigned short bits = registers[v / 2] >> v % 2 * 16;
        return BFLOAT ? __uint_as_float((unsigned)bits << 16) : from_float16(bits);
    };
    for (int v = 0; v < 8; v++) left[lane % 4 * 32 + lane / 4 + v % 2 * 16 + v / 2 % 2 * 8 + v / 4 * 128] = element(a, v);
    for (int v = 0; v < 4; v++) right[lane % 4 * 16 + lane / 4 + v % 2 * 8 + v / 2 * 64] = element(b, v);
    machine->meet_warp();
    for (int v = 0; v < 4; v++) {
        const int at = lane % 4 * 32 + lane / 4 + v % 2 * 16 + v / 2 * 8;
        for (int k = 0; k < 16; k++) sums[v] += left[at % 16 + 16 * k] * right[at / 16 + 8 * k];
    }
    machine->meet_warp();
}

// The target holds NaNs from the moment that a copy starts until it is waited for.
static void start_copy(void *to, const void *from, bool wanted) {
    check_aligned(to), check_aligned(from);
    __builtin_memset(to, 0xFF, 16);
    machine->copies[threadIdx.x][machine->copies_started[threadIdx.x]++] = {to, wanted ? from : nullptr};
}

static void finish_copies() {
    static const char zeros[16] = {};
    for (int &count = machine->copies_started[threadIdx.x]; count; count--) {
        const Machine::Copy copy = machine->copies[threadIdx.x][count - 1];
        __builtin_memcpy(copy.to, copy.from ? copy.from : zeros, 16);
    }
}
#endif

template <class... Parameters> static void call(void (*kernel)(Parameters...), void **arguments) {
    static_assert(((sizeof(Parameters) == 8) && ...));
    struct InOrder { InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); } };
    InOrder{kernel, *(Parameters *)*arguments++...};
}

#define EXPORT(kernel) \
    extern "C" void enter_##kernel(Machine *running, void **arguments) { machine = running, call(kernel, arguments); }

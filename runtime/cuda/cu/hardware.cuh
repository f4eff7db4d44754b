// The instructions that are written in PTX. The tests' CPU shim defines the same functions from the PTX manual.
#define SW_INLINE static __device__ __forceinline__
#define SW_MATH(name) name

// The plain form of a kernel does without all that came with compute capability 8.0.
#ifdef SW_PLAIN
#define SW_ARCH 750
#else
#define SW_ARCH __CUDA_ARCH__
#endif

#ifdef __CUDACC_RTC__
SW_INLINE float from_float16(unsigned short bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

SW_INLINE unsigned short to_float16(float x) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

SW_INLINE unsigned char *dynamic_shared() {
    extern __shared__ __align__(16) unsigned char bytes[];
    return bytes;
}

#if SW_ARCH >= 800
SW_INLINE unsigned short to_bfloat16(float x) {
    unsigned short bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

// Two floats rounded into one register, the first in its low half.
template <bool BFLOAT> SW_INLINE unsigned pack(float low, float high) {
    unsigned both;
    if constexpr (BFLOAT) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}

// Four 8 x 8 matrices of 16-bit elements from shared memory. Lane i points to row i % 8 of matrix i / 8.
#define SW_LDMATRIX(how)                                                          \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])             \
                 : "r"((unsigned)__cvta_generic_to_shared(row))                   \
                 : "memory")
template <bool TRANSPOSED> SW_INLINE void load_matrices(unsigned (&to)[4], const void *row) {
    if constexpr (TRANSPOSED) SW_LDMATRIX(".trans");
    else SW_LDMATRIX("");
}

// On tensor cores: sums (16 x 8) += a (16 x 16) b (16 x 8), each spread over the warp.
#define SW_MMA(type)                                                                                 \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                      \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                   \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                        \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
template <bool BFLOAT> SW_INLINE void multiply_add(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    if constexpr (BFLOAT) SW_MMA("bf16");
    else SW_MMA("f16");
}

// Start copying 16 bytes to shared memory, or zeros if they are not `wanted`.
SW_INLINE void start_copy(void *to, const void *from, bool wanted) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"((unsigned)__cvta_generic_to_shared(to)), "l"(__cvta_generic_to_global(from)), "r"(wanted ? 16 : 0)
                 : "memory");
}

// Wait for this thread's copies.
SW_INLINE void finish_copies() { asm volatile("cp.async.wait_all;" : : : "memory"); }
#endif
#endif

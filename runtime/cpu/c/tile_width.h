/* The widest tile of sums that fits in the processor's registers. */
#if defined(TILE_VECTORS)
#elif VECTOR_BYTES == 64 || defined(__aarch64__)
#define TILE_VECTORS 4
#else
#define TILE_VECTORS 2
#endif

/* Dropout bits. graph/philox.py defines them; this must give the same. */
typedef struct {
    int64_t seed0, seed1, threshold;
} Dropout;

typedef uint32_t Words __attribute__((vector_size(VECTOR_BYTES), aligned(1)));
typedef uint64_t Pairs __attribute__((vector_size(VECTOR_BYTES), aligned(1)));
enum { WORDS = VECTOR_BYTES / 4 };

/* The products of the lanes' low halves. Compilers do not find this instruction by themselves. */
SW_INLINE Pairs widening_product(Pairs a, Pairs b) {
#if defined(__AVX2__) && VECTOR_BYTES <= NATIVE_BYTES
    __asm__("vpmuludq %2, %1, %0" : "=v"(a) : "v"(a), "vm"(b));
    return a;
#else
    return (a & 0xFFFFFFFFu) * (b & 0xFFFFFFFFu);
#endif
}

/* For a vector of blocks, given as its even and its odd lanes: each block's four words. */
SW_INLINE void draw_blocks(Words words[4], const Pairs blocks[2], Dropout dropout, uint64_t step) {
    const Pairs zero = {0};
    Pairs x[2][4]; /* only the low half of a lane counts */
    for (int h = 0; h < 2; h++) x[h][0] = blocks[h], x[h][1] = blocks[h] >> 32, x[h][2] = zero + step, x[h][3] = zero + (step >> 32);
    Pairs key0 = zero + (uint64_t)dropout.seed0, key1 = zero + (uint64_t)dropout.seed1;
#pragma GCC unroll 10
    for (int round = 0; round < 10; round++, key0 += 0x9E3779B9u, key1 += 0xBB67AE85u)
        for (int h = 0; h < 2; h++) {
            const Pairs left = widening_product(x[h][0], zero + 0xD2511F53u);
            const Pairs right = widening_product(x[h][2], zero + 0xCD9E8D57u);
            x[h][0] = right >> 32 ^ (x[h][1] ^ key0), x[h][1] = right;
            x[h][2] = left >> 32 ^ (x[h][3] ^ key1), x[h][3] = left;
        }
    for (int i = 0; i < 4; i++) words[i] = (Words)((x[0][i] & 0xFFFFFFFFu) | x[1][i] << 32);
}

/* All ones where a word keeps its element. */
SW_INLINE void keep_blocks(Words keep[4], const Pairs blocks[2], Dropout dropout, uint64_t step) {
    draw_blocks(keep, blocks, dropout, step);
    for (int i = 0; i < 4; i++) keep[i] = (Words)(keep[i] <= (uint32_t)dropout.threshold);
}

/* keep[i] is whether the element with index start + i is kept. */
static __attribute__((noinline)) void keep_run(uint8_t *keep, int64_t start, int64_t count, Dropout dropout, int64_t step) {
    Pairs blocks[2];
    for (int i = 0; i < WORDS; i++) blocks[i % 2][i / 2] = (start >> 2) + i;
    for (int64_t done = -(start & 3); done < count; done += 4 * WORDS, blocks[0] += WORDS, blocks[1] += WORDS) {
        Words words[4];
        keep_blocks(words, blocks, dropout, step);
        const Words bytes = (words[0] & 1) | (words[1] & 1 << 8) | (words[2] & 1 << 16) | (words[3] & 1 << 24);
        const int64_t first = done < 0 ? 0 : done, stop = done + 4 * WORDS < count ? done + 4 * WORDS : count;
        if (stop - first == 4 * WORDS) *(Words *)(keep + done) = bytes;
        else memcpy(keep + first, (const uint8_t *)&bytes + (first - done), stop - first);
    }
}

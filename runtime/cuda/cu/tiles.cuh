// Tiles of matrices in shared memory, and a warp's products of them.
//
// A warp's result has 16 rows and is spread over its lanes as tensor cores spread it: sums[j][e] of a lane is in row
// lane / 4 + 8 * (e / 2) and column 8 * j + 2 * (lane % 4) + e % 2. Narrow types are multiplied on tensor cores.
// float and double, which those would round, use fused multiply-adds in the same arrangement.
template <class T> constexpr bool on_tensor_cores = SW_ARCH >= 800 && sizeof(T) == 2;

SW_INLINE int row_in_warp(int e) { return threadIdx.x % 32 / 4 + 8 * (e / 2); }
SW_INLINE int column_of(int j, int e) { return 8 * j + 2 * (threadIdx.x % 4) + e % 2; }

// Where a matrix starts and how it lies. ALIGNED says that its rows are made of aligned vectors of 16 bytes.
template <class Index, bool ALIGNED> struct Layout {
    long long start;
    Index row, column;
};

// Rows of WIDTH elements, padded with zeros to whole products, and by 16 bytes more to spread them over the banks.
template <class T, int ROWS, int WIDTH> struct Tile {
    static constexpr int PER_COPY = 16 / sizeof(T), PADDED = WIDTH ? (WIDTH + 15) / 16 * 16 : 16, PITCH = PADDED + PER_COPY;
    T at[ROWS][PITCH];

    // Start to fetch the rows from `first` on of a matrix that has `rows`. All THREADS of the block call this.
    template <int THREADS, class Index, bool ALIGNED>
    __device__ __forceinline__ void fetch(const T *matrix, Layout<Index, ALIGNED> layout, Index first, Index rows) {
        matrix += layout.start;
#if SW_ARCH >= 800
        if constexpr (ALIGNED) {
            constexpr int COPIES = PADDED / PER_COPY;
#pragma unroll
            for (int start = 0; start < ROWS * COPIES; start += THREADS) {
                const int i = start + threadIdx.x, row = i / COPIES, column = i % COPIES * PER_COPY;
                const bool inside = first + row < rows && column < WIDTH;
                if (i < ROWS * COPIES)
                    start_copy(&at[row][column], matrix + (inside ? (first + row) * layout.row + column : 0), inside);
            }
            return;
        }
#endif
        for (int i = threadIdx.x; i < ROWS * PADDED; i += THREADS) {
            const int row = i / PADDED, column = i % PADDED;
            const bool inside = first + row < rows && column < WIDTH;
            at[row][column] = inside ? matrix[(first + row) * layout.row + column * layout.column] : T{};
        }
    }
};

// After this the whole block sees what was fetched or written, and has finished with what it read before.
SW_INLINE void await_tiles() {
#if SW_ARCH >= 800
    finish_copies();
#endif
    __syncthreads();
}

// sums = (this warp's 16 rows of a) b^T.
template <class Sum, class T, int A_ROWS, int B_ROWS, int WIDTH>
SW_INLINE void multiply_rows(Sum (&sums)[B_ROWS / 8][4], const Tile<T, A_ROWS, WIDTH> &a, const Tile<T, B_ROWS, WIDTH> &b) {
    const int lane = threadIdx.x % 32, top = threadIdx.x / 32 * 16;
#pragma unroll
    for (int j = 0; j < B_ROWS / 8; j++) sums[j][0] = sums[j][1] = sums[j][2] = sums[j][3] = 0;
    if constexpr (on_tensor_cores<T>) {
#if SW_ARCH >= 800
#pragma unroll
        for (int k = 0; k < Tile<T, A_ROWS, WIDTH>::PADDED; k += 16) {
            unsigned left[4], right[4];
            load_matrices<false>(left, &a.at[top + lane % 16][k + lane / 16 * 8]);
#pragma unroll
            for (int j = 0; j < B_ROWS / 8; j += 2) {
                load_matrices<false>(right, &b.at[8 * j + lane / 16 * 8 + lane % 8][k + lane / 8 % 2 * 8]);
                multiply_add<is_same<T, bfloat16>>(sums[j], left, right[0], right[1]);
                multiply_add<is_same<T, bfloat16>>(sums[j + 1], left, right[2], right[3]);
            }
        }
#endif
    } else {
#pragma unroll 2
        for (int k = 0; k < WIDTH; k++) {
#pragma unroll
            for (int j = 0; j < B_ROWS / 8; j++) {
#pragma unroll
                for (int e = 0; e < 4; e++)
                    sums[j][e] = sw_fma(widen(a.at[top + row_in_warp(e)][k]), widen(b.at[column_of(j, e)][k]), sums[j][e]);
            }
        }
    }
}

// sums += weights b, where the weights are an earlier result.
template <class Sum, int PARTS, class T, int ROWS, int WIDTH>
SW_INLINE void add_weighted_rows(Sum (&sums)[PARTS][4], const Sum (&weights)[ROWS / 8][4], const Tile<T, ROWS, WIDTH> &b) {
    const int lane = threadIdx.x % 32;
    if constexpr (on_tensor_cores<T>) {
#if SW_ARCH >= 800
        constexpr bool BFLOAT = is_same<T, bfloat16>;
#pragma unroll
        for (int k = 0; k < ROWS; k += 16) {
            unsigned left[4], right[4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                left[i] = pack<BFLOAT>(weights[k / 8 + i / 2][i % 2 * 2], weights[k / 8 + i / 2][i % 2 * 2 + 1]);
#pragma unroll
            for (int j = 0; j < PARTS; j += 2) {
                load_matrices<true>(right, &b.at[k + lane % 16][8 * j + lane / 16 * 8]);
                multiply_add<BFLOAT>(sums[j], left, right[0], right[1]);
                multiply_add<BFLOAT>(sums[j + 1], left, right[2], right[3]);
            }
        }
#endif
    } else {
#pragma unroll
        for (int part = 0; part < ROWS / 8; part++) {
#pragma unroll 1
            for (int k = 0; k < 8; k++) {
                const Sum(&own)[4] = weights[part];
                const int holder = lane / 4 * 4 + k / 2;
                const Sum upper = __shfl_sync(WHOLE_WARP, k % 2 ? own[1] : own[0], holder);
                const Sum lower = __shfl_sync(WHOLE_WARP, k % 2 ? own[3] : own[2], holder);
#pragma unroll
                for (int j = 0; j < PARTS; j++) {
#pragma unroll
                    for (int e = 0; e < 4; e++)
                        sums[j][e] = sw_fma(e < 2 ? upper : lower, widen(b.at[8 * part + k][column_of(j, e)]), sums[j][e]);
                }
            }
        }
    }
}

// Write a warp's result, whose rows are scaled by the two factors, from row `top` on of a matrix that has `rows`.
template <int WIDTH, class T, class Sum, int PARTS, class Index, bool ALIGNED>
SW_INLINE void store_rows(T *matrix, Layout<Index, ALIGNED> layout, Index top, Index rows, const Sum (&sums)[PARTS][4], Sum upper, Sum lower) {
    matrix += layout.start;
#pragma unroll
    for (int j = 0; j < PARTS; j++) {
#pragma unroll
        for (int e = 0; e < 4; e += 2) {
            const Index row = top + row_in_warp(e);
            const int column = column_of(j, e);
            const Sum factor = e ? lower : upper;
            const Vector<T, 2> pair = {{narrow<T>(sums[j][e] * factor), narrow<T>(sums[j][e + 1] * factor)}};
            if (row >= rows || column >= WIDTH) continue;
            T *to = matrix + (row * layout.row + column * layout.column);
            if constexpr (ALIGNED) {
                store(pair, to);
            } else {
                to[0] = pair.at[0];
                if (column + 1 < WIDTH) to[layout.column] = pair.at[1];
            }
        }
    }
}

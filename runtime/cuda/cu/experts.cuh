// The products of routed_linear and routed_outer, on tokens that routes.cuh has sorted.
//
// A block makes one square of EDGE x EDGE of one expert's result, and each of its four warps a quarter, spread over the
// lanes as in tiles.cuh. It takes DEPTH terms of the sums at a time, and fetches the next while it multiplies. Tokens'
// rows are read and written where they lie, so there is no sorted copy of them.
constexpr long long NO_ROW = -1;

// One operand's part of a step. Its rows in memory run along the sums, or else ACROSS them.
template <class C, bool ACROSS> struct Panel {
    using T = typename C::T;
    using Index = typename C::Index;
    static constexpr int ROWS = ACROSS ? C::DEPTH : C::EDGE, WIDTH = ACROSS ? C::EDGE : C::DEPTH;
    Tile<T, ROWS, WIDTH> tile;

    // Start to fetch the columns from `first` on, of `columns` in all. `offset_of` gives a row's start, or NO_ROW.
    template <bool ALIGNED, class Offsets>
    __device__ __forceinline__ void fetch(const T *array, Offsets offset_of, Index first, Index columns, long long stride) {
#if SW_ARCH >= 800
        if constexpr (ALIGNED) {
            constexpr int PER_COPY = 16 / sizeof(T), COPIES = WIDTH / PER_COPY;
            const int column = threadIdx.x % COPIES * PER_COPY;
#pragma unroll
            for (int top = 0; top < ROWS; top += C::THREADS / COPIES) {
                const int row = top + threadIdx.x / COPIES;
                const long long offset = offset_of(row);
                const bool inside = offset != NO_ROW && first + column < columns;
                start_copy(&tile.at[row][column], array + (inside ? offset + first + column : 0), inside);
            }
            return;
        }
#endif
#pragma unroll 4
        for (int i = threadIdx.x; i < ROWS * WIDTH; i += C::THREADS) {
            const int row = i / WIDTH, column = i % WIDTH;
            const long long offset = offset_of(row);
            tile.at[row][column] = offset != NO_ROW && first + column < columns ? array[offset + (first + column) * stride] : T{};
        }
    }

    // Term k of a row or a column of the result.
    __device__ __forceinline__ auto term(int line, int k) const { return widen(ACROSS ? tile.at[k][line] : tile.at[line][k]); }

#if SW_ARCH >= 800
    // Four matrices of 8 x 8. Each lane names the corner of matrix lane / 8.
    __device__ __forceinline__ void load(unsigned (&to)[4], int line, int k) const {
        const int row = threadIdx.x % 8;
        load_matrices<ACROSS>(to, ACROSS ? &tile.at[k + row][line] : &tile.at[line + row][k]);
    }
#endif
};

// A block's square of the result.
template <class C> struct Square {
    using T = typename C::T;
    using Index = typename C::Index;
    static constexpr int HALF = C::EDGE / 2, DOWN = HALF / 16, ALONG = HALF / 8;
    typename C::Sum sums[DOWN][ALONG][4];

    SW_INLINE int top() { return threadIdx.x / 64 * HALF; }
    SW_INLINE int side() { return threadIdx.x / 32 % 2 * HALF; }

    template <class Left, class Right> __device__ __forceinline__ void add_product(const Left &left, const Right &right) {
        if constexpr (on_tensor_cores<T>) {
#if SW_ARCH >= 800
            const int odd = threadIdx.x / 8 % 2 * 8, later = threadIdx.x / 16 % 2 * 8;
#pragma unroll
            for (int k = 0; k < C::DEPTH; k += 16) {
                unsigned a[DOWN][4], b[4];
#pragma unroll
                for (int i = 0; i < DOWN; i++) left.load(a[i], top() + 16 * i + odd, k + later);
#pragma unroll
                for (int j = 0; j < ALONG; j += 2) {
                    right.load(b, side() + 8 * j + later, k + odd);
#pragma unroll
                    for (int i = 0; i < DOWN; i++) {
                        multiply_add<is_same<T, bfloat16>>(sums[i][j], a[i], b[0], b[1]);
                        multiply_add<is_same<T, bfloat16>>(sums[i][j + 1], a[i], b[2], b[3]);
                    }
                }
            }
#endif
        } else {
#pragma unroll 1
            for (int k = 0; k < C::DEPTH; k++) {
                typename C::Sum a[DOWN][2];
#pragma unroll
                for (int i = 0; i < 2 * DOWN; i++) a[i / 2][i % 2] = left.term(top() + 8 * i + row_in_warp(0), k);
#pragma unroll
                for (int j = 0; j < 2 * ALONG; j++) {
                    const auto b = right.term(side() + column_of(j / 2, j % 2), k);
#pragma unroll
                    for (int i = 0; i < 2 * DOWN; i++) {
                        auto &sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
                        sum = sw_fma(a[i / 2][i % 2], b, sum);
                    }
                }
            }
        }
    }

    // To the columns from `first` on. `offset_of` gives a row's start, or NO_ROW.
    template <class Out, class Offsets>
    __device__ __forceinline__ void write(Out *out, Offsets offset_of, Index first, Index columns, long long stride) const {
#pragma unroll
        for (int i = 0; i < 2 * DOWN; i++) {
            const long long offset = offset_of(top() + 8 * i + row_in_warp(0));
#pragma unroll
            for (int j = 0; j < ALONG; j++) {
                const Index column = first + side() + column_of(j, 0);
                if (offset == NO_ROW || column >= columns) continue;
                const auto &own = sums[i / 2][j];
                Vector<Out, 2> pair = {{narrow<Out>(own[i % 2 * 2]), narrow<Out>(own[i % 2 * 2 + 1])}};
                if constexpr (C::ADDS) {
                    const Out *before = out + offset + column * stride;
                    const Out second = column + 1 < columns ? before[stride] : 0;
                    pair = {{own[i % 2 * 2] + before[0], own[i % 2 * 2 + 1] + second}};
                }
                if constexpr (C::OUT_ALIGNED) store(pair, out + offset + column);
                else store_some(pair, out + offset + column * stride, stride, at_most<2>(columns - column));
            }
        }
    }
};

template <class C> struct Experts {
    using T = typename C::T;
    using Index = typename C::Index;
    static constexpr int EDGE = C::EDGE, DEPTH = C::DEPTH;

    C c;
    const long long *starts, *left, *right;

    template <bool LEFT_ACROSS, bool RIGHT_ACROSS> struct Shared {
        Panel<C, LEFT_ACROSS> left[2];
        Panel<C, RIGHT_ACROSS> right[2];
        long long offsets[2][EDGE];
    };

    template <bool LEFT_ACROSS, bool RIGHT_ACROSS> SW_INLINE Shared<LEFT_ACROSS, RIGHT_ACROSS> &shared() {
        static_assert(sizeof(Shared<LEFT_ACROSS, RIGHT_ACROSS>) <= C::SHARED_BYTES, "the launch reserves too little shared memory");
        static_assert(C::THREADS == 128 && 2 * DEPTH <= EDGE && EDGE <= 128, "a thread fetches one offset");
        return *reinterpret_cast<Shared<LEFT_ACROSS, RIGHT_ACROSS> *>(dynamic_shared());
    }

    // Blocks that run together cover a band of BAND rows of squares, so that they find each other's operands in the cache.
    __device__ __forceinline__ Index row_of_squares() const { return blockIdx.x / C::BAND / c.SQUARES_ALONG * C::BAND + blockIdx.x % C::BAND; }
    __device__ __forceinline__ Index first_column() const { return blockIdx.x / C::BAND % c.SQUARES_ALONG * EDGE; }

    // The host cannot know the groups' sizes. Rounding each up to whole squares adds less than one row of squares, so a
    // group's rows can begin here, and a row that is left over does nothing.
    __device__ __forceinline__ Index first_row_of(Index group) const { return (Index)starts[group] / EDGE + group; }

    // `left` has the offsets in x, and `right` those in out. The last group's sums have no terms.
    __device__ __forceinline__ void linear(const T *x, const T *weight, T *out) const {
        const Index row = row_of_squares(), column = first_column();
        Index group = 0;
        for (Index high = c.EXPERTS; group < high;) {
            const Index middle = (group + high + 1) / 2;
            if (first_row_of(middle) <= row) group = middle;
            else high = middle - 1;
        }
        const long long token = starts[group] + (long long)(row - first_row_of(group)) * EDGE, stop = starts[group + 1];
        if (token >= stop) return;
        auto &tiles = shared<false, C::TRANSPOSED>();
        if (threadIdx.x < EDGE) {
            const bool inside = token + threadIdx.x < stop;
            tiles.offsets[0][threadIdx.x] = inside ? left[token + threadIdx.x] : NO_ROW;
            tiles.offsets[1][threadIdx.x] = inside ? right[token + threadIdx.x] : NO_ROW;
        }
        __syncthreads();
        const Index terms = group < c.EXPERTS ? c.INPUTS : 0;
        const auto fetch = [&](Index k) {
            const int stage = k / DEPTH % 2;
            tiles.left[stage].template fetch<C::LEFT_ALIGNED>(x, [&](int i) { return tiles.offsets[0][i]; }, k, terms, c.LEFT_COLUMN);
            const Index top = C::TRANSPOSED ? k : column, rows = C::TRANSPOSED ? terms : c.OUTPUTS;
            const auto in_weight = [&](int i) { return top + i < rows ? in_stack(group, top + i) : NO_ROW; };
            tiles.right[stage].template fetch<C::RIGHT_ALIGNED>(
                weight, in_weight, C::TRANSPOSED ? column : k, C::TRANSPOSED ? c.OUTPUTS : terms, c.RIGHT_COLUMN);
        };
        Square<C> square = {};
        if (terms) fetch(0);
#pragma unroll 1
        for (Index k = 0; k < terms; k += DEPTH) {
            await_tiles();
            if (k + DEPTH < terms) fetch(k + DEPTH);
            square.add_product(tiles.left[k / DEPTH % 2], tiles.right[k / DEPTH % 2]);
        }
        square.write(out, [&](int i) { return tiles.offsets[1][i]; }, column, c.OUTPUTS, c.OUT_COLUMN);
    }

    // `left` has the offsets in grad, and `right` those in x. They are read a step before the rows that they lead to.
    __device__ __forceinline__ void outer(const T *grad, const T *x, typename C::Sum *out) const {
        const Index group = row_of_squares() / c.SQUARES_DOWN, top = row_of_squares() % c.SQUARES_DOWN * EDGE, column = first_column();
        if (group >= c.EXPERTS) return;
        const Index start = starts[group], terms = starts[group + 1] - start;
        auto &tiles = shared<true, true>();
        const auto read_offset = [&](Index k) {
            k += threadIdx.x % DEPTH;
            return threadIdx.x < 2 * DEPTH && k < terms ? (threadIdx.x < DEPTH ? left : right)[start + k] : NO_ROW;
        };
        const auto post_offset = [&](int stage, long long offset) {
            if (threadIdx.x < 2 * DEPTH) tiles.offsets[threadIdx.x / DEPTH][stage * DEPTH + threadIdx.x % DEPTH] = offset;
        };
        const auto fetch = [&](int stage) {
            const long long *in_grad = tiles.offsets[0] + stage * DEPTH, *in_x = tiles.offsets[1] + stage * DEPTH;
            tiles.left[stage].template fetch<C::LEFT_ALIGNED>(grad, [=](int i) { return in_grad[i]; }, top, c.OUTPUTS, c.LEFT_COLUMN);
            tiles.right[stage].template fetch<C::RIGHT_ALIGNED>(x, [=](int i) { return in_x[i]; }, column, c.INPUTS, c.RIGHT_COLUMN);
        };
        post_offset(0, read_offset(0)), post_offset(1, read_offset(DEPTH));
        __syncthreads();
        Square<C> square = {};
        if (terms) fetch(0);
#pragma unroll 1
        for (Index k = 0; k < terms; k += DEPTH) {
            const int stage = k / DEPTH % 2;
            await_tiles();
            if (k + DEPTH < terms) fetch(1 - stage);
            const long long later = read_offset(k + 2 * DEPTH);
            square.add_product(tiles.left[stage], tiles.right[stage]);
            post_offset(stage, later);
        }
        square.write(out, [&](int i) { return top + i < c.OUTPUTS ? in_stack(group, top + i) : NO_ROW; }, column, c.INPUTS, c.OUT_COLUMN);
    }

    __device__ __forceinline__ long long in_stack(Index expert, Index row) const {
        return (long long)expert * c.STACK_MATRIX + (long long)row * c.STACK_ROW;
    }
};

// Attention and its gradients, after Dao, "FlashAttention-2" (2023). C describes the shapes and layouts.
//
// A block owns OWN rows of one head, 16 to a warp, and passes over the other side TILE rows at a time, leaving out
// the tiles that a causal mask hides, and those at either end that a boolean mask does. Scores live only in registers.
// The backward pass makes them and their dropout bits again, once for the queries' gradient and once for the keys' and
// values', so that no addition is atomic. REPEATS consecutive heads have the same keys and values.
template <class C> struct Attention {
    using T = typename C::T;
    using Sum = typename C::Sum;
    using Index = typename C::Index;
    static constexpr int THREADS = C::THREADS, OWN = THREADS / 2, TILE = C::TILE, SIZE = C::SIZE, VALUE_SIZE = C::VALUE_SIZE;
    static constexpr int PARTS = Tile<T, 1, SIZE>::PADDED / 8, VALUE_PARTS = Tile<T, 1, VALUE_SIZE>::PADDED / 8;

    static constexpr Sum LOWEST = sizeof(Sum) == 4 ? -0x1.fffffep127 : -0x1.fffffffffffffp1023;

    C c;
    const T *q, *k, *v;
    const typename C::MaskType *mask;
    Dropout dropout;
    long long offset;  // of the slice's first query row among those of the whole tensor
    long long first_key, all_keys;
    Sum scale, boost;
    Index head, first;

    // Find the block's head and first row. Blocks that run together have one head, whose keys and values so stay in
    // the L2 cache. With a causal mask the last queries see the most, so they start first.
    __device__ __forceinline__ void locate_queries() {
        head = blockIdx.x / c.QUERY_BLOCKS;
        first = (c.QUERY_BLOCKS - 1 - blockIdx.x % c.QUERY_BLOCKS) * OWN;
        mask += c.mask(head).start;
    }

    __device__ __forceinline__ long long row_in_whole(Index query) const { return offset + c.whole_row(head * c.QUERIES + query); }

    // How many keys a query sees. It never falls from one query of the slice to the next.
    __device__ __forceinline__ Index seen(Index query) const {
        if (query >= c.QUERIES) return 0;
        const long long causal = (long long)(row_in_whole(query) % c.ALL_QUERIES) + 1 - first_key;
        return !C::CAUSAL || causal >= (long long)c.KEYS ? c.KEYS : causal < 0 ? 0 : (Index)causal;
    }

    __device__ __forceinline__ Index seen_by_last(Index from, int count) const {
        return seen(from + count < c.QUERIES ? from + count - 1 : c.QUERIES - 1);
    }

    // Whether a boolean mask shows any of the scores between the block's own rows and a tile. All threads must ask.
    template <bool OWNS_KEYS> __device__ __forceinline__ bool shows(Index tile) const {
        constexpr int COLUMNS = OWNS_KEYS ? OWN : TILE;
        bool any = false;
#pragma unroll 8
        for (int i = threadIdx.x; i < OWN * TILE; i += THREADS) {
            const Index query = (OWNS_KEYS ? tile : first) + i / COLUMNS, key = (OWNS_KEYS ? first : tile) + i % COLUMNS;
            if (query < c.QUERIES && key < c.KEYS) any |= (bool)mask[query * c.mask(head).row + key * c.mask(head).column];
        }
        return __syncthreads_or(any);
    }

    struct Range { Index start, stop; };

    // The other side's rows below `stop`, without the tiles at either end that a boolean mask hides.
    template <bool OWNS_KEYS> __device__ __forceinline__ Range shown(Index stop) const {
        Index start = 0;
        if constexpr (C::MASKED && sizeof(*mask) == 1) {
            while (start < stop && !shows<OWNS_KEYS>(start)) start += TILE;
            while (start + TILE < stop && !shows<OWNS_KEYS>((stop - 1) / TILE * TILE)) stop = (stop - 1) / TILE * TILE;
        }
        return {start, stop};
    }

    __device__ __forceinline__ Sum score(Sum product, Index query, Index key, Index limit) const {
        if (key >= limit) return -SW_INFINITY;
        if constexpr (C::MASKED) {
            const auto entry = mask[query * c.mask(head).row + key * c.mask(head).column];
            if constexpr (sizeof(entry) == 1) return entry ? product * scale : -SW_INFINITY;
            else return product * scale + widen(entry);
        }
        return product * scale;
    }

    SW_INLINE Sum exponential(Sum x) {
        if constexpr (sizeof(T) == 2) return __expf(x);
        else return sw_exp(x);
    }

    // The dropout bits of ROWS queries by COLUMNS keys, made by the whole block.
    template <int ROWS, int COLUMNS> struct Kept {
        static constexpr int WORDS = (COLUMNS + 31) / 32;
        unsigned bits[ROWS][WORDS];

        __device__ __forceinline__ void make(const Attention &a, Index query, Index key) {
            for (int i = threadIdx.x; C::DROPS && i < ROWS * WORDS; i += THREADS) {
                const long long start = a.row_in_whole(query + i / WORDS) * a.all_keys + a.first_key + key + i % WORDS * 32;
                bits[i / WORDS][i % WORDS] = a.dropout.template kept<(COLUMNS < 32 ? COLUMNS : 32)>(start);
            }
        }

        __device__ __forceinline__ Sum factor(int row, int column, Sum boost) const {
            return !C::DROPS ? 1 : bits[row][column / 32] >> column % 32 & 1 ? boost : 0;
        }
    };

    SW_INLINE Sum row_sum(Sum x) { return fold_lanes(4, x, [](Sum a, Sum b) { return a + b; }); }
    SW_INLINE Sum larger(Sum a, Sum b) { return a > b ? a : b; }

    template <class Shared> SW_INLINE Shared &shared() {
        static_assert(sizeof(Shared) <= C::SHARED_BYTES, "the launch reserves too little shared memory");
        return *reinterpret_cast<Shared *>(dynamic_shared());
    }

    struct ForwardTiles {
        Tile<T, OWN, SIZE> q;
        Tile<T, TILE, SIZE> k;
        Tile<T, TILE, VALUE_SIZE> v;
        Kept<OWN, TILE> kept;
    };

    __device__ __forceinline__ void forward(T *out, Sum *log_total) {
        ForwardTiles &tiles = shared<ForwardTiles>();
        locate_queries();
        const int top = threadIdx.x / 32 * 16;
        const Index queries[2] = {first + top + row_in_warp(0), first + top + row_in_warp(2)};
        const Index limits[2] = {seen(queries[0]), seen(queries[1])};
        const auto [start, stop] = shown<false>(seen_by_last(first, OWN));
        Sum sums[VALUE_PARTS][4] = {}, largest[2] = {-SW_INFINITY, -SW_INFINITY}, totals[2] = {};
        tiles.q.template fetch<THREADS>(q, c.q(head), first, c.QUERIES);
        tiles.k.template fetch<THREADS>(k, c.k(head), start, c.KEYS);
        for (Index key = start; key < stop; key += TILE) {
            // The values arrive while the scores are made, and the next keys while the values are added.
            await_tiles();
            tiles.v.template fetch<THREADS>(v, c.v(head), key, c.KEYS);
            tiles.kept.make(*this, first, key);
            Sum weights[TILE / 8][4];
            multiply_rows(weights, tiles.q, tiles.k);
            await_tiles();
            if (key + TILE < stop) tiles.k.template fetch<THREADS>(k, c.k(head), key + TILE, c.KEYS);
#pragma unroll
            for (int r = 0; r < 2; r++) {
                Sum most = largest[r];
#pragma unroll
                for (int i = 0; i < TILE / 4; i++) {
                    Sum &x = weights[i / 2][2 * r + i % 2];
                    x = score(x, queries[r], key + column_of(i / 2, i), limits[r]);
                    most = larger(x, most);
                }
                most = fold_lanes(4, most, [](Sum a, Sum b) { return larger(a, b); });
                const Sum shift = most == -SW_INFINITY ? 0 : most, fade = exponential(largest[r] - shift);
                largest[r] = most, totals[r] *= fade;
#pragma unroll
                for (int j = 0; j < VALUE_PARTS; j++) sums[j][2 * r] *= fade, sums[j][2 * r + 1] *= fade;
#pragma unroll
                for (int i = 0; i < TILE / 4; i++) {
                    Sum &x = weights[i / 2][2 * r + i % 2];
                    x = exponential(x - shift);
                    totals[r] += x;
                    x *= tiles.kept.factor(top + row_in_warp(2 * r), column_of(i / 2, i), 1);
                }
            }
            add_weighted_rows(sums, weights, tiles.v);
        }
        await_tiles();
#pragma unroll
        for (int r = 0; r < 2; r++) {
            totals[r] = row_sum(totals[r]);
            if (totals[r] == 0) totals[r] = 1, largest[r] = LOWEST;  // a row that sees no key gives zeros
            if (queries[r] < c.QUERIES && threadIdx.x % 4 == 0)
                log_total[c.log_total(head).start + queries[r] * c.log_total(head).row] = largest[r] + sw_log(totals[r]);
        }
        store_rows<VALUE_SIZE>(out, c.out(head), first + top, c.QUERIES, sums, boost / totals[0], boost / totals[1]);
    }

    // What the first backward kernel tells the second about a query. `share` is near 1, unless a mask so large was
    // added to the whole row that `log_total` has lost the logarithm of the number of keys.
    struct Summary { Sum log_total, mean, share; };

    struct QueryTiles {
        Tile<T, OWN, SIZE> q;
        Tile<T, OWN, VALUE_SIZE> grad;
        Tile<T, TILE, SIZE> k;
        Tile<T, TILE, VALUE_SIZE> v;
        Kept<OWN, TILE> kept;
    };

    __device__ __forceinline__ void by_queries(const T *out, const Sum *log_total, const T *grad, Sum *summaries, T *by_q) {
        QueryTiles &tiles = shared<QueryTiles>();
        locate_queries();
        out += c.out(head).start;
        const int top = threadIdx.x / 32 * 16;
        const Index queries[2] = {first + top + row_in_warp(0), first + top + row_in_warp(2)};
        const Index limits[2] = {seen(queries[0]), seen(queries[1])};
        const auto [start, stop] = shown<false>(seen_by_last(first, OWN));
        tiles.q.template fetch<THREADS>(q, c.q(head), first, c.QUERIES);
        tiles.grad.template fetch<THREADS>(grad, c.grad(head), first, c.QUERIES);
        tiles.v.template fetch<THREADS>(v, c.v(head), start, c.KEYS);
        await_tiles();
        Summary own[2] = {};
#pragma unroll
        for (int r = 0; r < 2; r++) {
            if (queries[r] < c.QUERIES) {
                own[r].log_total = log_total[c.log_total(head).start + queries[r] * c.log_total(head).row];
                for (int i = threadIdx.x % 4; i < VALUE_SIZE; i += 4) {
                    const Sum result = widen(out[queries[r] * c.out(head).row + i * c.out(head).column]);
                    own[r].mean = sw_fma(widen(tiles.grad.at[top + row_in_warp(2 * r)][i]), result, own[r].mean);
                }
            }
            own[r].mean = row_sum(own[r].mean);
        }
        Sum sums[PARTS][4] = {}, totals[2] = {};
        for (Index key = start; key < stop; key += TILE) {
            await_tiles();
            tiles.k.template fetch<THREADS>(k, c.k(head), key, c.KEYS);
            tiles.kept.make(*this, first, key);
            Sum products[TILE / 8][4], by_scores[TILE / 8][4];
            multiply_rows(by_scores, tiles.grad, tiles.v);
            await_tiles();
            if (key + TILE < stop) tiles.v.template fetch<THREADS>(v, c.v(head), key + TILE, c.KEYS);
            multiply_rows(products, tiles.q, tiles.k);
#pragma unroll
            for (int i = 0; i < TILE / 2; i++) {
                const int j = i / 4, e = i % 4, r = e / 2, column = column_of(j, e);
                const Sum weight = exponential(score(products[j][e], queries[r], key + column, limits[r]) - own[r].log_total);
                totals[r] += weight;
                by_scores[j][e] = weight * (by_scores[j][e] * tiles.kept.factor(top + row_in_warp(e), column, boost) - own[r].mean);
            }
            add_weighted_rows(sums, by_scores, tiles.k);
        }
#pragma unroll
        for (int r = 0; r < 2; r++) {
            totals[r] = row_sum(totals[r]);
            own[r].share = totals[r] == 0 ? 1 : 1 / totals[r];
            if (queries[r] < c.QUERIES && threadIdx.x % 4 == 0) reinterpret_cast<Summary *>(summaries)[head * c.QUERIES + queries[r]] = own[r];
        }
        store_rows<SIZE>(by_q, c.by_q(head), first + top, c.QUERIES, sums, scale * own[0].share, scale * own[1].share);
    }

    struct KeyTiles {
        Tile<T, OWN, SIZE> k;
        Tile<T, OWN, VALUE_SIZE> v;
        Tile<T, TILE, SIZE> q;
        Tile<T, TILE, VALUE_SIZE> grad;
        Summary summaries[TILE];
        Index limits[TILE];
        Kept<TILE, OWN> kept;
    };

    // Here a warp's rows are keys, and its columns queries.
    __device__ __forceinline__ void by_keys(const T *grad, const Sum *summaries, T *by_k, T *by_v) {
        KeyTiles &tiles = shared<KeyTiles>();
        head = blockIdx.x / c.KEY_BLOCKS * c.REPEATS, first = blockIdx.x % c.KEY_BLOCKS * OWN;
        const int top = threadIdx.x / 32 * 16;
        tiles.k.template fetch<THREADS>(k, c.k(head), first, c.KEYS);
        tiles.v.template fetch<THREADS>(v, c.v(head), first, c.KEYS);
        Sum key_sums[PARTS][4] = {}, value_sums[VALUE_PARTS][4] = {};
        do {
            mask += c.mask(head).start;
            add_head(tiles, grad, summaries, key_sums, value_sums);
            mask -= c.mask(head).start;
        } while (++head % c.REPEATS);
        const Index group = head - c.REPEATS;
        await_tiles();
        store_rows<SIZE>(by_k, c.by_k(group), first + top, c.KEYS, key_sums, scale, scale);
        store_rows<VALUE_SIZE>(by_v, c.by_v(group), first + top, c.KEYS, value_sums, (Sum)1, (Sum)1);
    }

    __device__ __forceinline__ void add_head(KeyTiles &tiles, const T *grad, const Sum *summaries, Sum (&key_sums)[PARTS][4],
                                             Sum (&value_sums)[VALUE_PARTS][4]) {
        const int top = threadIdx.x / 32 * 16;
        const auto [start, stop] = shown<true>(c.QUERIES);
        for (Index query = start; query < stop; query += TILE) {
            if (seen_by_last(query, TILE) <= first) continue;
            __syncthreads();
            tiles.q.template fetch<THREADS>(q, c.q(head), query, c.QUERIES);
            tiles.grad.template fetch<THREADS>(grad, c.grad(head), query, c.QUERIES);
            for (int i = threadIdx.x; i < TILE; i += THREADS) {
                const Summary *found = reinterpret_cast<const Summary *>(summaries) + (head * c.QUERIES + query + i);
                tiles.summaries[i] = query + i < c.QUERIES ? *found : Summary{};
                tiles.limits[i] = seen(query + i);
            }
            tiles.kept.make(*this, query, first);
            await_tiles();
            Sum weights[TILE / 8][4], by_scores[TILE / 8][4];
            multiply_rows(weights, tiles.k, tiles.q);
            multiply_rows(by_scores, tiles.v, tiles.grad);
#pragma unroll
            for (int i = 0; i < TILE / 2; i++) {
                const int j = i / 4, e = i % 4, row = top + row_in_warp(e), column = column_of(j, e);
                const Summary summary = tiles.summaries[column];
                const Sum x = score(weights[j][e], query + column, first + row, tiles.limits[column]);
                const Sum weight = exponential(x - summary.log_total) * summary.share;
                const Sum factor = tiles.kept.factor(column, row, boost);
                weights[j][e] = weight * factor;
                by_scores[j][e] = weight * (by_scores[j][e] * factor - summary.mean);
            }
            add_weighted_rows(value_sums, weights, tiles.grad);
            add_weighted_rows(key_sums, by_scores, tiles.q);
        }
    }
};

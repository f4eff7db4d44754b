// Look-ups and scans. In a look-up, this slice has HELD rows from `first` on, and other indices touch nothing.

// embedding: a thread copies one vector of one of the COUNT rows.
template <class C, class T> SW_INLINE void look_up(const C &c, const T *table, const long long *indices, T *rows, long long first) {
    const typename C::Index thread = thread_number<C>(), i = thread / c.PER_ROW, column = thread % c.PER_ROW * C::VECTOR;
    if (i >= c.COUNT) return;
    const long long found = indices[c.index(i)] - first;
    Vector<T, C::VECTOR> vector = {};
    if (0 <= found && found < c.HELD) vector = load<C::VECTOR>(table + found * c.TABLE_ROW + column * c.TABLE_COLUMN);
    store(vector, rows + c.row(i) + column * c.COLUMN);
}

// add_rows. Atomic additions would round differently from rank to rank, and copies of a weight would drift apart.
// So a warp owns some columns of every BUCKETS-th row of the table, and goes through all indices in order.
template <class C, class T, class Combine>
SW_INLINE void combine_rows(const C &c, T *table, const long long *indices, const T *rows, long long first, Combine combine) {
    using Index = typename C::Index;
    const Index warp = thread_number<C>() / 32, lane = threadIdx.x % 32;
    const Index bucket = warp % c.BUCKETS, column = (warp / c.BUCKETS * 32 + lane) * C::VECTOR;
    for (Index start = 0; start < c.COUNT; start += 32) {
        const long long own = start + lane < c.COUNT ? indices[c.index(start + lane)] - first : -1;
        unsigned pending = __ballot_sync(WHOLE_WARP, 0 <= own && own < c.HELD && (Index)own % c.BUCKETS == bucket);
        for (; pending; pending &= pending - 1) {
            const int next = __ffs(pending) - 1;
            const long long found = __shfl_sync(WHOLE_WARP, own, next);
            if (column < c.WIDTH) {
                T *entry = table + found * c.TABLE_ROW + column * c.TABLE_COLUMN;
                const Vector<T, C::VECTOR> row = load<C::VECTOR>(rows + c.row(start + next) + column * c.COLUMN);
                Vector<T, C::VECTOR> total = load<C::VECTOR>(entry);
#pragma unroll
                for (int i = 0; i < C::VECTOR; i++) total.at[i] = narrow<T>(combine(widen(total.at[i]), widen(row.at[i])));
                store(total, entry);
            }
        }
    }
}

// cumsum: each of the LINES is scanned by one thread, or by a warp where neighbours in memory are in one line.
template <class C, class T, class Sum, class Combine> SW_INLINE void scan(const C &c, const T *x, T *out, Sum identity, Combine combine) {
    using Index = typename C::Index;
    const Index line = thread_number<C>() / C::LANES, lane = threadIdx.x % C::LANES;
    if (line >= c.LINES) return;
    x += c.from(line), out += c.to(line);
    Sum carry = identity;
    for (Index start = 0; start < c.LENGTH; start += C::LANES) {
        const bool inside = start + lane < c.LENGTH;
        const Index i = C::REVERSE ? c.LENGTH - 1 - (start + lane) : start + lane;
        Sum sum = inside ? widen(x[i * c.FROM_STRIDE]) : identity;
#pragma unroll
        for (unsigned distance = 1; distance < C::LANES; distance *= 2) {
            const Sum earlier = __shfl_up_sync(WHOLE_WARP, sum, distance);
            if (lane >= distance) sum = combine(sum, earlier);
        }
        carry = combine(carry, sum);
        if (inside) out[i * c.TO_STRIDE] = narrow<T>(carry);
        if constexpr (C::LANES > 1) carry = __shfl_sync(WHOLE_WARP, carry, 31);
    }
}

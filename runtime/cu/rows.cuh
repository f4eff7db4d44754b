// Look-ups and scans. In a look-up, this slice has HELD rows from `first` on, and other indices touch nothing.

// embedding: a thread copies one vector of one of the COUNT rows.
template <class C, class T> SW_INLINE void look_up(const T *table, const long long *indices, T *rows, long long first) {
    using Index = typename C::Index;
    constexpr Index PER_ROW = C::WIDTH / C::VECTOR;
    const Index thread = (Index)blockIdx.x * C::THREADS + threadIdx.x, i = thread / PER_ROW;
    const Index column = thread % PER_ROW * C::VECTOR;
    if (i >= C::COUNT) return;
    const long long found = indices[C::Indices::at(i)] - first;
    Vector<T, C::VECTOR> vector = {};
    if (0 <= found && found < C::HELD) vector = load<C::VECTOR, 1>(table + found * C::TABLE_ROW + column * C::TABLE_COLUMN);
    store<C::VECTOR, 1>(rows + C::Rows::at(i) + column * C::COLUMN, vector);
}

// add_rows. Atomic additions would round differently from rank to rank, and copies of a weight would drift apart.
// So a warp owns some columns of every BUCKETS-th row of the table, and goes through all indices in order.
template <class C, class T> SW_INLINE void add_rows(T *table, const long long *indices, const T *rows, long long first) {
    using Index = typename C::Index;
    const Index warp = ((Index)blockIdx.x * C::THREADS + threadIdx.x) / 32, lane = threadIdx.x % 32;
    const Index bucket = warp % C::BUCKETS, column = (warp / C::BUCKETS * 32 + lane) * C::VECTOR;
    for (Index start = 0; start < C::COUNT; start += 32) {
        const long long own = start + lane < C::COUNT ? indices[C::Indices::at(start + lane)] - first : -1;
        unsigned pending = __ballot_sync(WHOLE_WARP, 0 <= own && own < C::HELD && own % C::BUCKETS == bucket);
        for (; pending; pending &= pending - 1) {
            const int next = __ffs(pending) - 1;
            const long long found = __shfl_sync(WHOLE_WARP, own, next);
            if (column < C::WIDTH) {
                T *entry = table + found * C::TABLE_ROW + column * C::TABLE_COLUMN;
                const Vector<T, C::VECTOR> row = load<C::VECTOR, 1>(rows + C::Rows::at(start + next) + column * C::COLUMN);
                Vector<T, C::VECTOR> sum = load<C::VECTOR, 1>(entry);
#pragma unroll
                for (int i = 0; i < C::VECTOR; i++) sum.at[i] += row.at[i];
                store<C::VECTOR, 1>(entry, sum);
            }
        }
    }
}

// cumsum: each of the LINES is scanned by one thread, or by a warp where neighbours in memory are in one line.
template <class C, class T> SW_INLINE void scan(const T *x, T *out) {
    using Index = typename C::Index;
    const Index line = ((Index)blockIdx.x * C::THREADS + threadIdx.x) / C::LANES, lane = threadIdx.x % C::LANES;
    if (line >= C::LINES) return;
    x += C::From::at(line), out += C::To::at(line);
    T carry = 0;
    for (Index start = 0; start < C::LENGTH; start += C::LANES) {
        const bool inside = start + lane < C::LENGTH;
        const Index i = C::REVERSE ? C::LENGTH - 1 - (start + lane) : start + lane;
        T sum = inside ? x[i * C::FROM_STRIDE] : 0;
#pragma unroll
        for (unsigned distance = 1; distance < C::LANES; distance *= 2) {
            const T earlier = __shfl_up_sync(WHOLE_WARP, sum, distance);
            if (lane >= distance) sum += earlier;
        }
        carry += sum;
        if (inside) out[i * C::TO_STRIDE] = carry;
        if constexpr (C::LANES > 1) carry = __shfl_sync(WHOLE_WARP, carry, 31);
    }
}

// Vectors in memory, and folds across threads. Nothing here is atomic, so a sum's order is fixed by the grid.
constexpr unsigned WHOLE_WARP = 0xFFFFFFFFu;

template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector { T at[N]; };

// STRIDE is 1 only where the address is a Vector's; a dense run at any other address has the stride UNALIGNED.
constexpr long long UNALIGNED = -1;

template <int N, long long STRIDE, class T> SW_INLINE Vector<T, N> load(const T *from) {
    if constexpr (STRIDE == 1) {
        return *reinterpret_cast<const Vector<T, N> *>(from);
    } else {
        Vector<T, N> vector;
#pragma unroll
        for (int i = 0; i < N; i++) vector.at[i] = from[STRIDE == UNALIGNED ? i : i * STRIDE];
        return vector;
    }
}

template <int N, long long STRIDE, class T> SW_INLINE void store(T *to, const Vector<T, N> &vector) {
    if constexpr (STRIDE == 1) {
        *reinterpret_cast<Vector<T, N> *>(to) = vector;
    } else {
#pragma unroll
        for (int i = 0; i < N; i++) to[STRIDE == UNALIGNED ? i : i * STRIDE] = vector.at[i];
    }
}

// Over each LANES neighbouring threads of a block, all of which get the result. LANES divides a warp, or is whole warps.
template <int LANES, class T, class Combine> SW_INLINE T fold_lanes(T value, Combine combine) {
#pragma unroll
    for (int distance = (LANES < 32 ? LANES : 32) / 2; distance; distance /= 2)
        value = combine(value, (T)__shfl_xor_sync(WHOLE_WARP, value, distance));
    if constexpr (LANES > 32) {
        __shared__ T by_warp[32];
        if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = value;
        __syncthreads();
        const T *own = by_warp + threadIdx.x / LANES * (LANES / 32);
        value = own[0];
#pragma unroll
        for (int i = 1; i < LANES / 32; i++) value = combine(value, own[i]);
        __syncthreads();
    }
    return value;
}

// Over the threads with the same lane in a block's GROUPS groups. Those of the first group get the result.
template <int LANES, int GROUPS, class T, int N, class Combine>
SW_INLINE void fold_groups(Vector<T, N> &own, Combine combine) {
    if constexpr (GROUPS > 1) {
        __shared__ Vector<T, N> all[LANES * GROUPS];
        all[threadIdx.x] = own;
        __syncthreads();
        for (int group = 1; group < GROUPS && threadIdx.x < LANES; group++) {
            const Vector<T, N> other = all[group * LANES + threadIdx.x];
#pragma unroll
            for (int i = 0; i < N; i++) own.at[i] = combine(own.at[i], other.at[i]);
        }
        __syncthreads();
    }
}

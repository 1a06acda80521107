// What the threads of a warp or a block work out together.
#pragma once
#include "common.cuh"

constexpr uint32 ALL_LANES = ~0u;

// The pack at an address that is known to be aligned.
template <int N, class T> DEVICE Pack<T, N>& pack_at(const T* p) { return *(Pack<T, N>*)p; }

// The value that the lane `distance` away holds, where the distance is a power of two.
template <class T> DEVICE T from_partner(T x, int distance) {
    Pack<uint32, (sizeof(T) + 3) / 4> words{};
    memcpy(&words, &x, sizeof x);
#pragma unroll
    for (int i = 0; i < sizeof(words) / 4; i++) words[i] = __shfl_xor_sync(ALL_LANES, words[i], distance);
    memcpy(&x, &words, sizeof x);
    return x;
}

// A team is a power of two of neighbouring threads. All the teams of a block must have the same size.
DEVICE void sync_team(int team) {
    if (team <= WARP) __syncwarp();
    else __syncthreads();
}

// The sum of `own` over the earlier threads of the block. A barrier must separate two calls.
template <class Count> DEVICE Count sum_before(Count own) {
    __shared__ Count of_warp[THREADS / WARP];
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    Count sum = own;
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        Count earlier = __shfl_up_sync(ALL_LANES, sum, distance);
        if (lane >= distance) sum += earlier;
    }
    if (lane == WARP - 1) of_warp[warp] = sum;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < THREADS / WARP - 1; i++) sum += i < warp ? of_warp[i] : 0;
    return sum - own;
}

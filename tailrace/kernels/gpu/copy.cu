// A copy whose two sides run along different axes.
#pragma once
#include "fusion/formula.cuh"

// The source is contiguous along `width` and the target along `height`. A tile goes through shared memory,
// so that both the loads and the stores of a warp are neighbours.
template <class T, int TILE, int RANK> DEVICE void transpose(
    const T* source, T* target, const int64* take, const int64* put, int64 height, int64 width,
    int64 source_pitch, int64 target_pitch, Divisor across, Divisor down, Ints<2 * (RANK - 1)> divisors,
    Ints<RANK> source_strides, Ints<RANK> target_strides
) {
    constexpr int PADDING = sizeof(T) < 4 ? 4 / sizeof(T) : 1;  // a column then lies in different banks
    constexpr int ROWS = THREADS / TILE;
    __shared__ T tile[TILE][TILE + PADDING];
    int batch = blockIdx.x, x = threadIdx.x % TILE, y = threadIdx.x / TILE;
    int64 left = int64(across.peel(batch)) * TILE, top = int64(down.peel(batch)) * TILE;
    const formula::Axes<RANK> axes{divisors};
    source += (take ? *take : 0) + axes.offset(int64(batch), source_strides);
    target += (put ? *put : 0) + axes.offset(int64(batch), target_strides);
    source += (top + y) * source_pitch + left + x, target += (left + y) * target_pitch + top + x;
#pragma unroll
    for (int i = 0; i < TILE; i += ROWS)
        if (top + y + i < height && left + x < width) tile[y + i][x] = source[i * source_pitch];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < TILE; i += ROWS)
        if (left + y + i < width && top + x < height) target[i * target_pitch] = tile[x][y + i];
}

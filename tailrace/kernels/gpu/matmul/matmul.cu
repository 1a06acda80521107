// Products with few rows, whose time goes into reading b, and others too small or odd for cuBLAS.
#pragma once
#include "warp.cuh"

// Adds up the sums of 2 * DISTANCE lanes into `totals`. At each step a lane hands half of its sums to its
// partner and goes on with the other half, so N sums take about N shuffles and not 5 N.
template <int DISTANCE, class Sum, int N>
DEVICE void fold_lanes(const Sum (&sums)[N], Sum* totals, bool writes = true) {
    bool upper = threadIdx.x & DISTANCE;
    if constexpr (DISTANCE == 0) {
#pragma unroll
        for (int i = 0; i < N; i++)
            if (writes) totals[i] = sums[i];
    } else if constexpr (N == 1) {
        Sum both[] = {Sum(sums[0] + from_partner(sums[0], DISTANCE))};
        fold_lanes<DISTANCE / 2>(both, totals, writes && !upper);
    } else {
        Sum kept[N / 2];
#pragma unroll
        for (int i = 0; i < N / 2; i++)
            kept[i] = (upper ? sums[i + N / 2] : sums[i]) +
                      from_partner(upper ? sums[i] : sums[i + N / 2], DISTANCE);
        fold_lanes<DISTANCE / 2>(kept, totals + upper * N / 2, writes);
    }
}

// A team of threads splits the k terms of ROWS by COLUMNS results, in packs of V. Operands have two batch
// axes and any strides, but if V is more than 1, each of their packs is contiguous and aligned. They are
// rounded to T, whatever they are stored as.
template <
    class T, int ROWS, int COLUMNS, int V, int TEAM, int BLOCK, class A, class B, class Out, class Finish>
DEVICE void multiply_by_teams(
    const A* a, const B* b, Out* out, Ints<4> a_strides, Ints<4> b_strides, int m, int n, int k, int tiles,
    Divisor row_tiles, Divisor column_tiles, Divisor inner_batch, Finish finish
) {
    constexpr int SUMS = ROWS * COLUMNS, LANES = TEAM < WARP ? TEAM : WARP;
    __shared__ Wide<T> totals[BLOCK / LANES][SUMS];
    int lane = threadIdx.x % TEAM, tile = blockIdx.x * (BLOCK / TEAM) + threadIdx.x / TEAM;
    int batch = min(tile, tiles - 1);
    int column = column_tiles.peel(batch) * COLUMNS, row = row_tiles.peel(batch) * ROWS;
    int outer = batch, inner = inner_batch.peel(outer);

    // Beyond the edges, the last row or column is computed again.
    const A* rows[ROWS];
    const B* columns[COLUMNS];
#pragma unroll
    for (int i = 0; i < ROWS; i++)
        rows[i] = a + outer * a_strides[0] + inner * a_strides[1] + min(row + i, m - 1) * a_strides[2];
#pragma unroll
    for (int j = 0; j < COLUMNS; j++)
        columns[j] = b + outer * b_strides[0] + inner * b_strides[1] + min(column + j, n - 1) * b_strides[3];

    Wide<T> sums[SUMS] = {};
#pragma unroll 2
    for (int at = lane * V; at < k; at += TEAM * V) {
        Pack<B, V> right[COLUMNS];
#pragma unroll
        for (int j = 0; j < COLUMNS; j++)
            right[j] = pack_at<V>(columns[j] + (V > 1 ? at : at * b_strides[2]));
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            Pack<A, V> left = pack_at<V>(rows[i] + (V > 1 ? at : at * a_strides[3]));
#pragma unroll
            for (int j = 0; j < COLUMNS * V; j++)
                sums[i * COLUMNS + j / V] += Wide<T>(T(left[j % V])) * Wide<T>(T(right[j / V][j % V]));
        }
    }

    fold_lanes<LANES / 2>(sums, totals[threadIdx.x / LANES]);
    sync_team(TEAM);
    for (int i = lane; i < SUMS; i += TEAM) {
        Wide<T> total = 0;
#pragma unroll
        for (int warp = 0; warp < TEAM / LANES; warp++)
            total += totals[(threadIdx.x - lane) / LANES + warp][i];
        int64 at = (int64(batch) * m + row + i / COLUMNS) * n + column + i % COLUMNS;
        if (tile < tiles && row + i / COLUMNS < m && column + i % COLUMNS < n)
            out[at] = Out(finish(total, at));
    }
}

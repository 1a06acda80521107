// Products too small for a library's tiles, and small enough to be stitched into a loop's kernel.
#pragma once
#include "fusion/formula.cuh"

// A tile is ROWS by COLUMNS results. Several threads share its terms, LANES at a time, and meet in shared
// memory: SPREAD of them if there are blocks to spare, and PACKED if there is one, in about UNROLLED passes.
// The strides are those of the batch axes, and then the two of a matrix. If LANES is more than 1, it divides
// the depth and a's rows are contiguous, and likewise for COLUMNS, the width and b.
template <
    int RANK, int ROWS, int COLUMNS, int LANES, int SPREAD, int PACKED, int UNROLLED, class T, class B,
    class Out, class Finish>
DEVICE void small_matmul(
    const T* a, const B* b, Out* out, int tiles, int height, Divisor bands, Divisor strips, int depth,
    Ints<2 * (RANK - 1)> divisors, Ints<RANK + 2> a_strides, Ints<RANK + 2> b_strides, Finish finish
) {
    constexpr int SLICES = ONE_BLOCK ? PACKED : SPREAD, TOGETHER = THREADS / SLICES;
    using Sums = Pack<Wide<T>, COLUMNS>;
    static_assert(THREADS * ROWS * sizeof(Sums) <= BLOCK_SCRATCH_BYTES);
    auto parts = (Sums(*)[ROWS][TOGETHER])block_scratch();
    const formula::Axes<RANK> axes{divisors};
    int slice = threadIdx.x / TOGETHER, own = threadIdx.x % TOGETHER;

    // Beyond the edges, the last tile or row is computed again.
#pragma unroll 1
    for (int first = block_index() * TOGETHER; first < tiles; first += block_count() * TOGETHER) {
        int batch = min(first + own, tiles - 1), column = strips.peel(batch) * COLUMNS;
        int top = bands.peel(batch) * ROWS;
        const T* left = a + axes.offset(int64(batch), a_strides);
        const B* right = b + axes.offset(int64(batch), b_strides) + column * b_strides[RANK + 1];
        Sums sums[ROWS] = {};
        auto add_terms = [&](int k, auto aligned) {
            Pack<B, COLUMNS> factors[LANES];
#pragma unroll
            for (int i = 0; i < LANES; i++)
                factors[i] = load<COLUMNS>(right + (k + i) * b_strides[RANK], aligned);
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
                const T* row = left + min(top + r, height - 1) * a_strides[RANK];
                Pack<T, LANES> terms = load<LANES>(row + k * a_strides[RANK + 1], aligned);
#pragma unroll
                for (int i = 0; i < LANES * COLUMNS; i++)
                    sums[r][i % COLUMNS] +=
                        Wide<T>(terms[i / COLUMNS]) * Wide<T>(factors[i / COLUMNS][i % COLUMNS]);
            }
        };
        // Tested once, since a test at each load would keep the loads from being issued together.
        int passes = (depth + SLICES * LANES - 1) / (SLICES * LANES);
        if (depth % (SLICES * LANES) == 0 && is_aligned<LANES>(left) && is_aligned<COLUMNS>(right)) {
#pragma unroll(ONE_BLOCK ? UNROLLED : 2)  // a lone block has only its own loads to hide their latency
            for (int pass = 0; pass < passes; pass++)
                add_terms((pass * SLICES + slice) * LANES, Aligned<true>());
        } else {
#pragma unroll 1
            for (int k = slice * LANES; k < depth; k += SLICES * LANES) add_terms(k, Aligned<false>());
        }
#pragma unroll
        for (int r = 0; r < ROWS; r++) parts[slice][r][own] = sums[r];
        __syncthreads();

        constexpr int RESULTS = ROWS * TOGETHER * COLUMNS, AT_ONCE = RESULTS >= 2 * THREADS ? 2 : 1;
#pragma unroll 1
        for (uint32 done = 0; done < RESULTS && threadIdx.x < RESULTS; done += AT_ONCE * THREADS) {
            Out results[AT_ONCE];
            int places[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                uint32 n = done + threadIdx.x + i * THREADS, c = n % COLUMNS;
                uint32 tile = n / COLUMNS % TOGETHER, r = n / COLUMNS / TOGETHER;
                Wide<T> total = parts[0][r][tile][c];
#pragma unroll
                for (int s = 1; s < SLICES; s++) total += parts[s][r][tile][c];
                int batch = min(first + int(tile), tiles - 1), strip = strips.peel(batch);
                int row = bands.peel(batch) * ROWS + r;
                int place = ((batch * height + min(row, height - 1)) * int(strips.by) + strip) * COLUMNS + c;
                results[i] = Out(finish(total, place));
                places[i] = first + tile < tiles && row < height ? place : -1;
            }
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                if (places[i] >= 0) out[places[i]] = results[i];
        }
        __syncthreads();
    }
}

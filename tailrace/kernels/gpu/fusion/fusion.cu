// The loops around a generated formula.
#pragma once
#include "fusion/formula.cuh"
#include "warp.cuh"

template <class Index, int RANK, int LANES, class Formula>
DEVICE void map_elements(Index size, Ints<2 * (RANK - 1)> divisors, const Formula& compute) {
    for_each((size + LANES - 1) / LANES, [&](Index i) {
        Index first = i * LANES;
        int count = size % LANES == 0 || size - first >= LANES ? LANES : size - first;
        compute(formula::Chunk<Index, RANK, LANES>{{divisors}, first, count});
    });
}

// GROUP threads of a block, STEP apart, share a row. Every one of them gets the total, in a fixed order.
template <formula::Reduction kind, int GROUP, int STEP, class T> DEVICE T group_total(T x) {
    constexpr int SPAN = GROUP * STEP;
#pragma unroll
    for (int distance = STEP; distance < SPAN && distance < WARP; distance *= 2)
        x = formula::merge<kind>(x, T(__shfl_xor_sync(ALL_LANES, +x, distance)));
    if constexpr (GROUP > 1 && SPAN > WARP) {
        constexpr int APART = STEP > WARP ? STEP : WARP;
        __shared__ T totals[THREADS];
        totals[threadIdx.x] = x;
        __syncthreads();
        const T* own = totals + threadIdx.x / SPAN * SPAN + threadIdx.x % APART;
        x = own[0];
#pragma unroll
        for (int i = APART; i < SPAN; i += APART) x = formula::merge<kind>(x, own[i]);
        __syncthreads();
    }
    return x;
}

// A formula goes over its row once for each stage of its reductions, and once more to store.
// If rows are SPLIT among blocks, each such pass is a launch, and leaves its parts' totals to the next.
// If each thread has just HELD chunks of a row, it loads them all first, for every pass to use.
template <class Index, int RANK, int LANES, int GROUP, int STEP, bool SPLIT, int HELD> struct Row {
    formula::Axes<RANK - 1> axes;
    Index row, rows, width;
    int member, part, parts, current_pass;
    uint64* partial_totals;  // [reductions, rows, parts]

    DEVICE auto held_chunk(Index row, int slot) const {
        Index column = (slot * GROUP + member) * LANES;
        return formula::RowChunk<Index, RANK, LANES>{axes, row, column, row * width + column, LANES, slot};
    }

    template <class Read> DEVICE auto hold(Read read) const {
        Pack<decltype(read(held_chunk(0, 0))), HELD> packs;
#pragma unroll
        for (int slot = 0; slot < HELD; slot++) packs[slot] = read(held_chunk(min(row, rows - 1), slot));
        return packs;
    }

    template <class Body> DEVICE void each(int pass, Body body) const {
        if (row >= rows || (SPLIT && pass != current_pass)) return;
        if constexpr (HELD) {
#pragma unroll
            for (int slot = 0; slot < HELD; slot++) body(held_chunk(row, slot));
            return;
        }
        Index step = parts * GROUP * LANES;
#pragma unroll(LANES == 1 ? 4 : 1)
        for (Index column = (part * GROUP + member) * LANES; column < width; column += step)
            body(formula::RowChunk<Index, RANK, LANES>{axes, row, column, row * width + column});
    }

    template <class Body> DEVICE void once(int pass, Body body) const {
        if constexpr (GROUP > 1) __syncthreads();  // the others may still be reading what this overwrites
        if (row < rows && member == 0 && !(SPLIT && pass != current_pass))
            body(formula::RowChunk<Index, RANK, 1>{axes, row, 0, row * width});
    }

    template <formula::Reduction kind, class T> DEVICE T total(int pass, int number, T own) const {
        if constexpr (!SPLIT) return group_total<kind, GROUP, STEP>(own);
        else {
            if (pass > current_pass) return own;
            uint64* cells = partial_totals + (int64(number) * rows + row) * parts;
            if (pass < current_pass && row < rows)
                for (int i = member; i < parts; i += GROUP) own = formula::merge<kind>(own, *(T*)(cells + i));
            own = group_total<kind, GROUP, STEP>(own);
            if (pass == current_pass && row < rows && member == 0) *(T*)(cells + part) = own;
            return own;
        }
    }
};

// `spread` is how many of a row's parts this launch visits: all, or one if it only stores the rows' results.
template <class Index, int RANK, int LANES, int GROUP, int STEP, bool SPLIT, int HELD, class Formula>
DEVICE void map_rows(
    Index rows, Index width, Ints<2 * (RANK - 2)> divisors, int parts, int spread, int pass,
    uint64* partial_totals, const Formula& compute
) {
    constexpr int TOGETHER = THREADS / GROUP;
    if constexpr (!SPLIT) parts = spread = 1;
    int member = threadIdx.x / STEP % GROUP, own_row = STEP == 1 ? threadIdx.x / GROUP : threadIdx.x % STEP;
    int64 tiles = (int64(rows) + TOGETHER - 1) / TOGETHER * spread;
    for (int64 tile = block_index(); tile < tiles; tile += block_count()) {
        Index row = Index(tile) / spread * TOGETHER + own_row;
        int part = Index(tile) % spread;
        compute(Row<Index, RANK, LANES, GROUP, STEP, SPLIT, HELD>{
            {divisors}, row, rows, width, member, part, parts, pass, partial_totals});
    }
}

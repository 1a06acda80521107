// How the formulas of attention read their masks and biases: see functors.py.
#pragma once
#include "fusion/formula.cuh"
#include "mma.cuh"
#include "warp.cuh"

namespace formula {

enum Part { Fetches, Scores, Weights };

// A matrix of the batch. Its number fits in 32 bits, and its offset need not.
template <int RANK> struct Batch {
    Axes<RANK> axes;
    int32 number;

    template <int N> DEVICE int64 offset(const Ints<N>& strides) const {
        int64 sum = 0;
        int32 rest = number;
#pragma unroll
        for (int axis = RANK - 1; axis > 0; axis--) {
            Divisor size(axes.divisors[2 * axis - 2], axes.divisors[2 * axis - 1]);
            sum += size.peel(rest) * strides[axis];
        }
        return sum + rest * strides[0];
    }
};

// The scores of one query for LANES keys, from `key` on in the tile that starts at `first` and lies in
// `stage`. At an EDGE, the `last` key stands in for those beyond it.
template <class Index, int RANK, int KEYS, int STAGES, int LANES, bool EDGE> struct KeyRun {
    static constexpr int lanes = LANES, rank = RANK, keys = KEYS, stages = STAGES;
    static constexpr bool edge = EDGE;
    Batch<RANK> batch;
    Index query, first, last;
    int key, stage;

    DEVICE Index at(int lane) const { return EDGE ? min(first + key + lane, last) : first + key + lane; }
};

// A feed may say true with any byte but zero.
template <class T> using Stored = Either<is_same<T, bool>, uint8, T>;

// An operand that differs only from key to key, as padding does, comes to shared memory with the keys.
template <int NUMBER> struct PerKey {
    template <class T, int STAGES, int KEYS> static DEVICE T* tile(int stage) {
        __shared__ __align__(16) T tiles[STAGES][KEYS];
        return tiles[stage];
    }

    template <class Run, class T, class Strides>
    static DEVICE void fetch(const Run& run, const T* base, const Strides& strides) {
        const T* from = base + (run.batch.offset(strides) + run.at(0) * strides[Run::rank + 1]);
        Stored<T>* to = tile<Stored<T>, Run::stages, Run::keys>(run.stage) + run.key;
        if constexpr (sizeof(T) >= 4) copy_async<sizeof(T)>(shared_address(to), from);
        else *to = *(const Stored<T>*)from;
    }

    template <class Run, class T, class Strides>
    static DEVICE Pack<T, Run::lanes> read(const Run& run, const T*, const Strides&) {
        return pack_at<Run::lanes>(tile<T, Run::stages, Run::keys>(run.stage) + run.key);
    }
};

// Any other is read where it lies. PACK is how many of its keys are aligned, or 0 if they lie apart.
template <bool BY_QUERY, bool BY_KEY, int PACK> struct InPlace {
    template <class Run, class T, class Strides>
    static DEVICE Pack<T, Run::lanes> read(const Run& run, const T* base, const Strides& strides) {
        constexpr int N = Run::edge || PACK == 0 ? 1 : PACK < Run::lanes ? PACK : Run::lanes;
        const T* row = base + (run.batch.offset(strides) + (BY_QUERY ? run.query * strides[Run::rank] : 0));
        int64 step = !BY_KEY ? 0 : PACK ? 1 : strides[Run::rank + 1];
        Pack<T, Run::lanes> pack;
#pragma unroll
        for (int lane = 0; lane < Run::lanes; lane += N) {
            Pack<T, N> some = pack_at<N>(row + run.at(lane) * step);
#pragma unroll
            for (int i = 0; i < N; i++) pack[lane + i] = some[i];
        }
        return pack;
    }
};

template <class Access, class Run, class T, class Strides>
DEVICE Pack<T, Run::lanes> read(const Run& run, const T* base, const Strides& strides) {
    auto stored = Access::read(run, (const Stored<T>*)base, strides);
    Pack<T, Run::lanes> pack;
#pragma unroll
    for (int lane = 0; lane < Run::lanes; lane++) pack[lane] = T(stored[lane]);
    return pack;
}

}  // namespace formula

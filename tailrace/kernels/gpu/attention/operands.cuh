// How the formulas of attention read their masks and biases: see functors.py.
#pragma once
#include "fusion/formula.cuh"
#include "warp.cuh"

namespace formula {

// Where a matrix of a batch starts. Its number fits in 32 bits, and that offset need not.
template <int RANK, int N> DEVICE int64 batch_offset(const Axes<RANK>& axes, int32 batch, const Ints<N>& strides) {
    int64 sum = 0;
#pragma unroll
    for (int axis = RANK - 1; axis > 0; axis--)
        sum += Divisor(axes.divisors[2 * axis - 2], axes.divisors[2 * axis - 1]).peel(batch) * strides[axis];
    return sum + batch * strides[0];
}

// The scores of one query for LANES keys in a row. At an EDGE, the `last` key stands in for those beyond.
template <class Index, int RANK, int LANES, bool EDGE> struct KeyRun {
    static constexpr int lanes = LANES;
    Axes<RANK> axes;
    int32 batch;
    Index query, key, last;
};

// What is known of an operand. PACK is 0 if its keys do not lie side by side, and else how many are aligned.
template <bool BY_QUERY, bool BY_KEY, int PACK> struct Varies {};

template <class Index, int RANK, int LANES, bool EDGE, class T, bool BY_QUERY, bool BY_KEY, int PACK>
DEVICE Pack<T, LANES> read_run(
    const KeyRun<Index, RANK, LANES, EDGE>& run, const T* base, const Ints<RANK + 2>& strides,
    Varies<BY_QUERY, BY_KEY, PACK>
) {
    using Stored = Either<is_same<T, bool>, uint8, T>;  // a feed may say true with any byte but zero
    constexpr int N = EDGE || PACK == 0 ? 1 : PACK < LANES ? PACK : LANES;
    const Stored* row = (const Stored*)base + batch_offset(run.axes, run.batch, strides);
    if (BY_QUERY) row += run.query * strides[RANK];
    int64 step = !BY_KEY ? 0 : PACK ? 1 : strides[RANK + 1];
    Pack<T, LANES> pack;
#pragma unroll
    for (int lane = 0; lane < LANES; lane += N) {
        Pack<Stored, N> some = pack_at<N>(row + (EDGE ? min(run.key + lane, run.last) : run.key + lane) * step);
#pragma unroll
        for (int i = 0; i < N; i++) pack[lane + i] = T(some[i]);
    }
    return pack;
}

template <class Known, class Run, class T, class Strides>
DEVICE auto read(const Run& run, const T* base, const Strides& strides) {
    return read_run(run, base, strides, Known{});
}

}  // namespace formula

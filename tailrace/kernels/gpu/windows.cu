// Windows that slide over [batch, depth, height, width, channels], and the ops that treat each channel alone.
#pragma once
#include "warp.cuh"

// Where an output pixel's window starts. That may be in the padding, outside the input.
template <class Index> struct Corner {
    Index offset, at[3];
};

// As `Windows.sliding` in windows.py lists it.
template <class Index> struct Sliding {
    Ints<16> numbers;
    DEVICE Sliding(Ints<16> numbers) : numbers(numbers) {}
    DEVICE Index channels() const { return numbers[15]; }
    DEVICE Index extent(int axis) const { return numbers[5 * axis]; }
    DEVICE bool holds(int axis, Index at) const {
        return Either<sizeof(Index) == 4, uint32, uint64>(at) < extent(axis);
    }

    DEVICE Corner<Index> corner(Index pixel) const {
        Corner<Index> corner{};
        Index pitch = channels();
#pragma unroll
        for (int axis = 2; axis >= 0; axis--) {
            const int64* of = numbers.at + 5 * axis;
            corner.at[axis] = Divisor(of[3], of[4]).peel(pixel) * Index(of[1]) - Index(of[2]);
            corner.offset += corner.at[axis] * pitch;
            pitch *= extent(axis);
        }
        corner.offset += pixel * pitch;
        return corner;
    }
};

template <class T> struct Weighted {
    static constexpr bool WEIGHTED = true;
    static DEVICE Wide<T> add(Wide<T> sum, Wide<T> x, bool) { return sum + x; }
    static DEVICE Wide<T> result(Wide<T> sum, int64) { return sum; }
};

template <class T> struct Mean : Weighted<T> {
    static constexpr bool WEIGHTED = false;
    static DEVICE Wide<T> result(Wide<T> sum, int64 count) { return sum / Wide<T>(count); }
};

template <class T> struct Max : Weighted<T> {
    static constexpr bool WEIGHTED = false;
    static DEVICE Wide<T> add(Wide<T> most, Wide<T> x, bool first) {
        return first || x > most || x != x ? x : most;
    }
};

// A thread reduces one window of V channels. Small square windows give their SIDE, which unrolls them so
// that all their loads are in flight at once. Others visit only the taps that lie in the input.
template <class T, class Op, class Index, int V, int SIDE, class Filter, class In, class Finish>
DEVICE void reduce_windows(
    const In* x, const Filter* filter, T* out, Sliding<Index> sliding, Ints<3> taps, Ints<3> dilations,
    Index count, Divisor packs, Finish finish
) {
    for_each(count, [&](Index index) {
        Index pixel = index, channel = packs.peel(pixel) * V, channels = sliding.channels(), seen = 0;
        Corner<Index> corner = sliding.corner(pixel);
        Wide<T> totals[V] = {};
        auto visit = [&](Index depth, Index row, Index column) {
            Index shift[] = {
                depth * Index(dilations[0]), row * Index(dilations[1]), column * Index(dilations[2])
            };
            bool inside = true;
#pragma unroll
            for (int axis = 0; axis < 3; axis++) inside &= sliding.holds(axis, corner.at[axis] + shift[axis]);
            Index offset =
                corner.offset +
                ((shift[0] * sliding.extent(1) + shift[1]) * sliding.extent(2) + shift[2]) * channels;
            Pack<In, V> values = pack_at<V>(x + (inside ? offset : 0) + channel);
            Pack<Filter, V> weights;
            if (Op::WEIGHTED)
                weights = pack_at<V>(
                    filter + ((depth * Index(taps[1]) + row) * Index(taps[2]) + column) * channels + channel
                );
#pragma unroll
            for (int i = 0; i < V; i++) {
                Wide<T> term = Op::WEIGHTED ? Wide<T>(values[i]) * Wide<T>(weights[i]) : Wide<T>(values[i]);
                totals[i] = inside ? Op::add(totals[i], term, seen == 0) : totals[i];
            }
            seen += inside;
        };
        if constexpr (SIDE > 0) {
#pragma unroll
            for (int tap = 0; tap < SIDE * SIDE; tap++) visit(0, tap / SIDE, tap % SIDE);
        } else {
            auto reaching = [&](int axis, Index at) {  // the first tap that is not before `at`
                Index gap = max(at - corner.at[axis], Index(0)), apart = dilations[axis];
                return min((gap + apart - 1) / apart, Index(taps[axis]));
            };
            Index low[3], high[3];
#pragma unroll
            for (int axis = 0; axis < 3; axis++)
                low[axis] = reaching(axis, 0), high[axis] = reaching(axis, sliding.extent(axis));
            for (Index depth = low[0]; depth < high[0]; depth++)
                for (Index row = low[1]; row < high[1]; row++)
                    for (Index column = low[2]; column < high[2]; column++) visit(depth, row, column);
        }
        Pack<T, V> results;
#pragma unroll
        for (int i = 0; i < V; i++) results[i] = T(finish(Op::result(totals[i], seen), index * V + i));
        pack_at<V>(out + index * V) = results;
    });
}

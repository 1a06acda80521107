// What generated formulas call: arithmetic with TensorFlow's meaning, and access to views of any strides.
#pragma once
#include "runtime/frame.cuh"

namespace formula {

// Integers wrap, which C++ promises only of the unsigned ones.
template <class T> using Wrapping = Either<sizeof(T) == 8, uint64, uint32>;
template <class T> DEVICE T add(T a, T b) { return T(Wrapping<T>(a) + Wrapping<T>(b)); }
template <class T> DEVICE T subtract(T a, T b) { return T(Wrapping<T>(a) - Wrapping<T>(b)); }
template <class T> DEVICE T multiply(T a, T b) { return T(Wrapping<T>(a) * Wrapping<T>(b)); }
template <class T> DEVICE T negative(T a) {
    if constexpr (is_float<T>) return -a;
    else return subtract(T(0), a);
}
DEVICE float add(float a, float b) { return a + b; }
DEVICE double add(double a, double b) { return a + b; }
DEVICE float subtract(float a, float b) { return a - b; }
DEVICE double subtract(double a, double b) { return a - b; }
// A plain product would be merged with the sum after it, and the two rounded once.
DEVICE float multiply(float a, float b) { return __fmul_rn(a, b); }
DEVICE double multiply(double a, double b) { return __dmul_rn(a, b); }

template <class T> DEVICE T quotient(T a, T b) {
    return b == 0 ? T(0) : is_signed<T> && b == T(-1) ? negative(a) : T(a / b);
}
template <class T> DEVICE T remainder(T a, T b) { return subtract(a, multiply(quotient(a, b), b)); }
template <class T> DEVICE T magnitude(T a) { return a < 0 ? negative(a) : a; }
template <class T> DEVICE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T minimum(T a, T b) { return a < b || a != a ? a : b; }

// Within 1e-5 of the result up to x = 3, and 1e-4 beyond, in a third of the instructions of erfcf.
// The polynomial is a minimax fit to log2(erfc(x)) as far as floats reach, and it keeps falling from there.
DEVICE float rough_erfc(float x) {
    constexpr float FIT[] = {-4.50154766e-8, 2.33701169e-6, -5.30416233e-5, 6.97092715e-4, -5.94892407e-3,
                             3.52841838e-2,  -0.153810161,  -0.916434486,   -1.6281634};
    float sum = FIT[0];
#pragma unroll
    for (int i = 1; i < 9; i++) sum = fmaf(sum, fabsf(x), FIT[i]);
    float tail = quick_exp2(sum * fabsf(x));
    return x < 0 ? 2 - tail : tail;
}

// A float on its way to a narrow or unsigned integer wraps, as on the CPU, where CUDA would clip it.
template <class To, class From> DEVICE To convert(From x) {
    if constexpr (is_half<From> || is_half<To>) return To(float(x));
    else if constexpr (!is_float<From> || is_float<To> || is_same<To, bool>) return To(x);
    else if constexpr (sizeof(To) < 4) return To(int32(x));
    else if constexpr (is_same<To, uint32>) return To(int64(x));
    else return To(x);
}

template <class T> DEVICE T highest() {
    if constexpr (is_float<T>) return T(__uint_as_float(0x7f800000));
    else return T(~0ull >> (64 - 8 * sizeof(T) + is_signed<T>));
}
template <class T> DEVICE T lowest() {
    if constexpr (is_float<T>) return -highest<T>();
    else return T(~highest<T>());
}

enum Reduction { Sum, Prod, Max, Min, All, Any, Update };

template <Reduction kind, class T> DEVICE T neutral() {
    if constexpr (kind == Max) return lowest<T>();
    else if constexpr (kind == Min) return highest<T>();
    else return T(kind == Prod || kind == All);
}

template <Reduction kind, class T> DEVICE T merge(T a, T b) {
    if constexpr (kind == Sum) return add(a, b);
    else if constexpr (kind == Prod) return multiply(a, b);
    else if constexpr (kind == Max) return maximum(a, b);
    else if constexpr (kind == Min) return minimum(a, b);
    else if constexpr (kind == Update) return b;
    else return kind == All ? a && b : a || b;
}

// A shape, as the divisors of all its axes but the first.
template <int RANK> struct Axes {
    Ints<2 * (RANK - 1)> divisors;

    template <class Index, int N> DEVICE Index offset(Index flat, const Ints<N>& strides) const {
        Index sum = 0;
#pragma unroll
        for (int axis = RANK - 1; axis > 0; axis--)
            sum += Divisor(divisors[2 * axis - 2], divisors[2 * axis - 1]).peel(flat) * Index(strides[axis]);
        return sum + flat * Index(strides[0]);
    }
};

// What one thread takes at a time: `count` elements, of at most LANES, that follow each other in C order.
template <class Index, int RANK, int LANES> struct Chunk {
    static constexpr int lanes = LANES;
    Axes<RANK> axes;
    Index first;
    int count;

    DEVICE Index offset(const Ints<RANK>& strides, int lane) const {
        return axes.offset(first + lane, strides);
    }
};

// A chunk within one row. LANES divides the width, so it is full, or else only stands in for one beyond it.
template <class Index, int RANK, int LANES> struct RowChunk {
    static constexpr int lanes = LANES;
    Axes<RANK - 1> rows;
    Index row, column, first;
    int count = LANES, slot = 0;  // which of the chunks that a thread holds

    DEVICE Index offset(const Ints<RANK>& strides, int lane) const {
        return rows.offset(row, strides) + (column + lane) * Index(strides[RANK - 1]);
    }
};

// How a chunk lies in an operand.
enum Access {
    Dense,   // at its own index
    Scalar,  // every chunk is the one same element
    Run,     // side by side
    Same,    // one element
    Ragged,  // side by side, unless a row ends within it
    Apart,
    Packed,  // at its own index, and aligned
    Column,  // at its column whatever its row, and aligned
};

template <class Chunk, class Strides> DEVICE bool is_run(const Chunk& chunk, const Strides& strides) {
    return chunk.offset(strides, Chunk::lanes - 1) - chunk.offset(strides, 0) == Chunk::lanes - 1;
}

template <Access access, class Chunk, class T, class Strides>
DEVICE Pack<T, Chunk::lanes> read(const Chunk& chunk, const T* base, const Strides& strides) {
    if constexpr (is_same<T, bool>) {  // a feed may say true with any byte but zero
        auto bytes = read<access>(chunk, (const uint8*)base, strides);
        Pack<bool, Chunk::lanes> pack;
#pragma unroll
        for (int lane = 0; lane < Chunk::lanes; lane++) pack[lane] = bytes[lane] != 0;
        return pack;
    } else if constexpr (access == Dense) return load<Chunk::lanes>(base + chunk.first, chunk.count);
    else if constexpr (access == Packed) return load<Chunk::lanes>(base + chunk.first, Aligned<true>());
    else if constexpr (access == Column) return load<Chunk::lanes>(base + chunk.column, Aligned<true>());
    else if constexpr (access == Run) return load<Chunk::lanes>(base + chunk.offset(strides, 0), chunk.count);
    else {
        if constexpr (access == Ragged)
            if (chunk.count == Chunk::lanes && is_run(chunk, strides))
                return load<Chunk::lanes>(base + chunk.offset(strides, 0));
        Pack<T, Chunk::lanes> pack;
#pragma unroll
        for (int lane = 0; lane < Chunk::lanes; lane++) {
            if constexpr (access == Scalar) pack[lane] = *base;
            else if constexpr (access == Same) pack[lane] = base[chunk.offset(strides, 0)];
            else if (lane < chunk.count) pack[lane] = base[chunk.offset(strides, lane)];
            else pack[lane] = T();
        }
        return pack;
    }
}

template <Access access, class Chunk, class T, class Strides>
DEVICE void write(const Chunk& chunk, T* base, const Strides& strides, const Pack<T, Chunk::lanes>& pack) {
    if constexpr (access == Dense) store(base + chunk.first, pack, chunk.count);
    else if constexpr (access == Packed) store(base + chunk.first, pack, Aligned<true>());
    else if constexpr (access == Scalar) *base = pack[0];
    else if constexpr (access == Run) store(base + chunk.offset(strides, 0), pack, chunk.count);
    else {
#pragma unroll
        for (int lane = 0; lane < Chunk::lanes; lane++)
            if (lane < chunk.count) base[chunk.offset(strides, lane)] = pack[lane];
    }
}

// The epilogues of a kernel that has none, for single results and for chunks of rows.
struct Unchanged {
    template <class T> DEVICE T operator()(T result, int64) const { return result; }
};
template <class Out> struct Rounded {
    static constexpr bool LONG = false;
    template <class Sum, int N, class Index>
    DEVICE Pack<Out, N> operator()(const Pack<Sum, N>& sums, Index, Index, Index, bool) const {
        Pack<Out, N> results;
#pragma unroll
        for (int lane = 0; lane < N; lane++) results[lane] = Out(sums[lane]);
        return results;
    }
};

}  // namespace formula

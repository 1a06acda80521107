// TopK's order, as unsigned integers. A key has an element's rank in its upper half, and in the lower
// half its distance from the end of the row. So no two are equal, the best is the largest, and zero is free.
#pragma once
#include "common.cuh"

using uint128 = unsigned __int128;

template <class T> using Bits =
    Either<sizeof(T) == 1, uint8, Either<sizeof(T) == 2, uint16, Either<sizeof(T) == 4, uint32, uint64>>>;
template <class T> using Rank = Either<sizeof(T) == 8, uint64, uint32>;

template <class T> constexpr Rank<T> SIGN_BIT = Rank<T>(1) << (8 * sizeof(T) - 1);
template <class T> constexpr Rank<T> NAN_RANK = SIGN_BIT<T> | (SIGN_BIT<T> - 1);
template <class Key> constexpr int HALF_KEY = 4 * sizeof(Key);

template <class To, class From> DEVICE To same_bits(From x) {
    To y;
    memcpy(&y, &x, sizeof y);
    return y;
}

template <class T> DEVICE Rank<T> rank_of(T x) {
    Rank<T> bits = same_bits<Bits<T>>(x);
    if constexpr (is_float<T>) {
        // Negating the magnitude gives the two zeros one rank.
        Rank<T> rank = bits & SIGN_BIT<T> ? NAN_RANK<T> - bits + 1 : bits | SIGN_BIT<T>;
        return Wide<T>(x) != Wide<T>(x) ? NAN_RANK<T> : rank;
    } else {
        return is_signed<T> ? bits ^ SIGN_BIT<T> : bits;
    }
}

// The element of this rank. Only the `original` can tell which zero or which NaN it was.
template <class T> DEVICE T value_of(Rank<T> rank, const T* original) {
    if constexpr (is_float<T>) {
        if (rank == SIGN_BIT<T> || rank == NAN_RANK<T>) return *original;
        return same_bits<T>(Bits<T>(rank & SIGN_BIT<T> ? rank ^ SIGN_BIT<T> : -rank));
    } else {
        return T(is_signed<T> ? rank ^ SIGN_BIT<T> : rank);
    }
}

template <class Key, class R, class Count> DEVICE Key make_key(R rank, Count from_end) {
    return Key(rank) << HALF_KEY<Key> | Either<sizeof(Count) == 4, uint32, uint64>(from_end);
}

template <class Key> DEVICE Key larger(Key a, Key b) { return a > b ? a : b; }

// A team turns sorted keys into values and indices. The keys count back from `end`, in the row of x that
// begins at `start`. If x holds the winners of an earlier round, `origins` has their indices.
template <class T, class Index, class Key> DEVICE void write_winners(
    const Key* keys, int count, int lane, int team, const T* x, const Index* origins, int64 start, int64 end,
    T* values, Index* indices
) {
    for (int j = lane; j < count; j += team) {
        int64 at = end - int64(keys[j] & ((Key(1) << HALF_KEY<Key>)-1));
        values[j] = value_of(Rank<T>(keys[j] >> HALF_KEY<Key>), x + start + at);
        indices[j] = origins ? origins[start + at] : Index(at);
    }
}

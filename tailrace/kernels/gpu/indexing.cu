// Rows picked, or merged in, by index.
#pragma once
#include "fusion/formula.cuh"

// LANES divides `inner`, of which `chunks` is the quotient.
template <class T, class Key, class Index, int LANES> DEVICE void gather(
    const T* x, const Key* indices, T* out, Index count, Divisor chunks, Divisor picks, Divisor outer,
    int64 choices, Fault bad_index
) {
    for_each(count, [&](Index i) {
        Index slab = i, chunk = chunks.peel(slab), pick = picks.peel(slab);
        int64 index = indices[outer.quotient(slab) * Index(picks.by) + pick];
        Pack<T, LANES> pack = {};
        if (uint64(index) < uint64(choices))
            pack = load<LANES>(x + ((slab * choices + index) * chunks.by + chunk) * LANES);
        else bad_index.report(index);
        store(out + int64(i) * LANES, pack);
    });
}

template <class Key, class Index> DEVICE Index end_of_run(const Key* sorted, Index first, Index count) {
    Index last = first, end = first + 1 < count && sorted[first + 1] == sorted[first] ? count : first + 1;
    while (end - last > 1) {
        Index middle = last + (end - last) / 2;
        (sorted[middle] == sorted[first] ? last : end) = middle;
    }
    return end;
}

// Of the updates that have one index, the thread of the first merges them all, so their order is fixed.
// With `order`, the indices have been sorted, stably, and it says where each one was.
template <class T, class Key, class Index, formula::Reduction kind, bool SORTED> DEVICE void scatter(
    T* x, const Key* indices, const int64* order, const T* updates, Index count, Divisor inner, int64 choices,
    Fault bad_index
) {
    for_each(count * Index(inner.by), [&](Index first) {
        Index column = inner.peel(first);
        Key index = indices[first];
        if (uint64(int64(index)) >= uint64(choices)) return bad_index.report(index);
        for (Index j = SORTED && first ? first - 1 : 0; j < first; j++)
            if (indices[j] == index) return;
        T* target = x + int64(index) * inner.by + column;
        using Total = Either<kind == formula::Update, T, Wide<T>>;
        Total total = *target;
        auto add = [&](int64 row) {
            total = formula::merge<kind>(total, Total(updates[row * inner.by + column]));
        };
        if constexpr (SORTED) {
            Index end = end_of_run(indices, first, count);  // known ahead, it lets the loads overlap
#pragma unroll 8
            for (Index j = kind == formula::Update ? end - 1 : first; j < end; j++) add(order[j]);
        } else {
            for (Index j = first; j < count; j++)
                if (indices[j] == index) add(j);
        }
        *target = T(total);
    });
}

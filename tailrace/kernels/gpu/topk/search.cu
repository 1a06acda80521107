// Finds a bound that about k of a row's keys reach, one digit after another from the top.
#pragma once
#include "topk/keys.cuh"
#include "warp.cuh"

constexpr int DIGITS = 1 << DIGIT_BITS;

// A key has a rank of T above PLACE_BITS of position. A search starts as zeros. It is done when at least k
// keys reach the bound and at most `most`, or when the bound is the k-th key itself.
template <class T, class Key, int PLACE_BITS> struct Search {
    Key bound;
    int64 above;  // keys that beat the bound in the digits so far
    int settled;  // bits, from the top of the rank
    bool done;

    DEVICE int top() const { return PLACE_BITS + 8 * sizeof(T) - settled; }
    DEVICE int bottom() const { return max(top() - DIGIT_BITS, top() > PLACE_BITS ? PLACE_BITS : 0); }

    DEVICE void count(Key key, uint32* histogram) const {
        Key digit = (key - bound) >> bottom();
        if (digit < Key(1 << (top() - bottom()))) atomicAdd(histogram + int(digit), 1);
    }

    // The block settles the next digit, and clears the histogram. No position exceeds `width`.
    template <class Count> DEVICE void narrow(Count* histogram, int64 width, int64 k, int64 most) {
        constexpr int EACH = DIGITS / THREADS;
        int lowest = DIGITS - EACH * (threadIdx.x + 1);
        Pack<Count, EACH>& mine = *(Pack<Count, EACH>*)(histogram + lowest);
        Pack<Count, EACH> counts = mine;
        mine = {};
        Count own = 0, missing = k - above, room = most - above;
#pragma unroll
        for (int i = 0; i < EACH; i++) own += counts[i];
        Count higher = sum_before(own);
        if (higher < missing && missing <= higher + own) {
            int digit = lowest;
            Count passed = 0, reached = 0;
#pragma unroll
            for (int i = EACH - 1; i >= 0; higher += counts[i--])
                if (higher < missing) digit = lowest + i, passed = higher, reached = higher + counts[i];
            bound |= Key(digit) << bottom();
            above += passed;
            done = reached <= room || bottom() == 0;
            settled += top() - (bottom() == PLACE_BITS ? 64 - __clzll(width) : bottom());
        }
        __syncthreads();
    }
};

// The whole search within a block. `keys(visit)` shows it this thread's share of at least k keys.
template <class T, class Key, int PLACE_BITS = HALF_KEY<Key>, class Keys>
DEVICE Key find_bound(uint32* histogram, Keys keys, int width, int k, int most) {
    __shared__ Search<T, Key, PLACE_BITS> search;
    if (threadIdx.x == 0) search = {};
    for (int i = threadIdx.x; i < DIGITS; i += THREADS) histogram[i] = 0;
    __syncthreads();
    while (true) {
        auto now = search;
        if (now.done) return now.bound;
        keys([&](Key key) { now.count(key, histogram); });
        __syncthreads();
        search.narrow(histogram, width, k, most);
    }
}

// Elements at any address, as aligned packs and the few loose ones before and after those.
template <class T> struct Packs {
    static constexpr int V = 16 / sizeof(T);
    const Pack<T, V>* at;
    int head, count, loose;

    DEVICE Packs(const T* elements, int length) : head(-uint64(elements) % 16 / sizeof(T)) {
        at = (const Pack<T, V>*)(elements + head), count = (length - head) / V, loose = length - count * V;
    }
    DEVICE int place(int pack) const { return head + pack * V; }
    DEVICE int loose_place(uint32 i) const { return i < head ? i : i + count * V; }
};

// Shows `visit` the ranks of this thread's share of some elements, in no particular order.
template <class T, class Visit> DEVICE void each_rank(const T* elements, int count, Visit visit) {
    constexpr int V = Packs<T>::V, IN_FLIGHT = 4;
    const Packs<T> packs(elements, count);
    for (int first = threadIdx.x; first < packs.count; first += IN_FLIGHT * THREADS) {
        Pack<T, V> loaded[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (first + i * THREADS < packs.count) loaded[i] = packs.at[first + i * THREADS];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (first + i * THREADS < packs.count) {
#pragma unroll
                for (int j = 0; j < V; j++) visit(rank_of(loaded[i][j]));
            }
    }
    if (threadIdx.x < packs.loose) visit(rank_of(elements[packs.loose_place(threadIdx.x)]));
}

// The kernels search by rank alone, and leave a bound for each row: the best k elements are those above
// it, and the first so many that equal it.
template <class T> using RankSearch = Search<T, Rank<T>, 0>;

// A block for each row.
template <class T> DEVICE void search_rows(const T* x, uint64* searches, int width, int k) {
    __shared__ __align__(16) uint32 histogram[DIGITS];
    auto ranks = [&](auto visit) { each_rank(x + int64(blockIdx.x) * width, width, visit); };
    Rank<T> bound = find_bound<T, Rank<T>, 0>(histogram, ranks, 0, k, k);
    if (threadIdx.x == 0) ((RankSearch<T>*)searches)[blockIdx.x].bound = bound;
}

// Where `parts` blocks share a row, each digit takes these two launches.
template <class T>
DEVICE void count_digits(const T* x, const uint64* searches, uint64* histograms, int64 width, uint32 parts) {
    __shared__ uint32 histogram[DIGITS];
    int64 row = blockIdx.x / parts, part = blockIdx.x % parts, first = part * width / parts;
    RankSearch<T> search = ((const RankSearch<T>*)searches)[row];
    if (search.done) return;
    for (int i = threadIdx.x; i < DIGITS; i += THREADS) histogram[i] = 0;
    __syncthreads();
    each_rank(x + row * width + first, (part + 1) * width / parts - first, [&](Rank<T> rank) {
        search.count(rank, histogram);
    });
    __syncthreads();
    for (int i = threadIdx.x; i < DIGITS; i += THREADS)
        if (histogram[i]) atomicAdd(histograms + row * DIGITS + i, uint64(histogram[i]));
}

template <class T> DEVICE void settle_digit(uint64* searches, uint64* histograms, int64 k) {
    RankSearch<T>& search = ((RankSearch<T>*)searches)[blockIdx.x];
    if (!search.done) search.narrow(histograms + int64(blockIdx.x) * DIGITS, 0, k, k);
}

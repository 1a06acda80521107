// Moves a row's elements into bins, within which they keep their order. A pass is two kernels: one counts
// what each tile of the row has for each bin, and the other moves it there.
#pragma once
#include "topk/search.cu"

// The two rules that give a rank its bin. The best comes first.
template <class T> struct ByByte {
    static constexpr int BINS = BYTE_BINS;
    int shift;
    DEVICE ByByte(int byte, int64) : shift(8 * byte) {}
    DEVICE uint32 operator()(Rank<T> rank) const { return ~uint32(rank >> shift) % BINS; }
};

enum Standing { Above, Level, Below };
template <class T> struct ByBound {
    static constexpr int BINS = BOUND_BINS;
    static_assert(BINS == Below + 1 && sizeof(RankSearch<T>) == SEARCH_WORDS * sizeof(uint64));
    Rank<T> bound;
    DEVICE ByBound(const uint64* searches, int64 row) : bound(((const RankSearch<T>*)searches)[row].bound) {}
    DEVICE Standing operator()(Rank<T> rank) const {
        return rank > bound ? Above : rank == bound ? Level : Below;
    }
};

// The part of a row that this block takes.
struct Tile {
    uint32 row, number;
    int64 first;
    int count;
    DEVICE Tile(int64 width, uint32 tiles, int length) : row(blockIdx.x / tiles), number(blockIdx.x % tiles) {
        first = int64(number) * length, count = min(int64(length), width - first);
    }
};

// A thread's elements. They lie a warp apart, and each warp has a stretch of the tile to itself.
template <class T, int ITEMS> struct Hand {
    T at[ITEMS] = {};
    int64 first;  // in the row
    int count;

    DEVICE Hand(const T* x, int64 width, const Tile& tile) {
        int skipped = threadIdx.x / WARP * WARP * ITEMS + threadIdx.x % WARP;
        first = tile.first + skipped, count = (tile.count - skipped + WARP - 1) / WARP;
        read(x + tile.row * width, at);
    }

    template <class U> DEVICE void read(const U* row, U (&items)[ITEMS]) const {
        row = computed_once(row + first);
#pragma unroll
        for (int i = 0; i < ITEMS; i++)
            if (i < count) items[i] = row[i * WARP];
    }
};

// `counts` is [rows, tiles, bins].
template <class T, class Rule, class Count, class Setting>
DEVICE void count_bins(const T* x, Count* counts, int64 width, uint32 tiles, int length, Setting setting) {
    __shared__ uint32 histogram[THREADS];
    const Tile tile(width, tiles, length);
    const Rule bin_of(setting, tile.row);
    histogram[threadIdx.x] = 0;
    __syncthreads();
    each_rank(x + tile.row * width + tile.first, tile.count, [&](Rank<T> rank) {
        atomicAdd(histogram + bin_of(rank), 1);
    });
    __syncthreads();
    if (threadIdx.x < Rule::BINS)
        counts[int64(blockIdx.x) * Rule::BINS + threadIdx.x] = histogram[threadIdx.x];
}

// What the tile has for the bin with this thread's number, and where in the row that goes.
// If the counts are `summed`, each includes those of the row's earlier tiles.
template <int BINS, class Count> struct Portion {
    Count start, count;

    DEVICE Portion(const Count* counts, const Tile& tile, uint32 tiles, bool summed) {
        Count earlier = 0, all = count = 0;
        if (threadIdx.x < BINS) {
            const Count* first = counts + int64(tile.row) * tiles * BINS + threadIdx.x;
            auto of = [&](uint32 number) { return first[int64(number) * BINS]; };
            count = of(tile.number);
            if (summed) {
                earlier = tile.number ? of(tile.number - 1) : 0, count -= earlier, all = of(tiles - 1);
            } else {
#pragma unroll 4
                for (uint32 i = 0; i < tiles; i++) all += of(i), earlier += i < tile.number ? of(i) : 0;
            }
        }
        start = sum_before(all) + earlier;
    }

    // A barrier.
    DEVICE bool any_among_first(int64 k) const { return __syncthreads_or(count && start < k); }
};

DEVICE int count_earlier(uint32 lanes) { return __popc(lanes & ((1u << threadIdx.x % WARP) - 1)); }

// Keeps what is above a row's bound, and then what is level with it, until there are k.
template <class T, class Index, int ITEMS, class Count> DEVICE void keep_tiles(
    const T* x, T* values, Index* indices, const Count* counts, int64 width, int64 k, uint32 tiles,
    bool summed, const uint64* searches
) {
    __shared__ Count starts[Below];
    const Tile tile(width, tiles, THREADS * ITEMS);
    const ByBound<T> standing_of(searches, tile.row);
    const Portion<ByBound<T>::BINS, Count> portion(counts, tile, tiles, summed);
    if (threadIdx.x < Below) starts[threadIdx.x] = portion.start;
    if (!portion.any_among_first(k)) return;

    const Hand<T, ITEMS> hand(x, width, tile);
    Standing standings[ITEMS];
    uint32 own = 0;  // two counts of 16 bits
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        standings[i] = i < hand.count ? standing_of(rank_of(hand.at[i])) : Below;
        own += standings[i] == Above ? 1 : standings[i] == Level ? 1 << 16 : 0;
    }
    uint32 earlier = __shfl_sync(ALL_LANES, sum_before(own), 0);
    Count next_above = starts[Above] + (earlier & 0xffff), next_level = starts[Level] + (earlier >> 16);
    values = computed_once(values + tile.row * k), indices = computed_once(indices + tile.row * k);
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        bool is_above = standings[i] == Above, is_level = standings[i] == Level;
        uint32 above = __ballot_sync(ALL_LANES, is_above), level = __ballot_sync(ALL_LANES, is_level);
        Count to = (is_above ? next_above : next_level) + count_earlier(is_above ? above : level);
        if (is_above || (is_level && to < Count(k)))
            values[to] = hand.at[i], indices[to] = hand.first + i * WARP;
        next_above += __popc(above), next_level += __popc(level);
    }
}

// How many of the warp's elements so far fell in the same bin as this lane's, which joins the `tally`.
template <int BINS> DEVICE uint32 place_in_bin(uint32 bin, uint32* tally) {
    uint32 alike = ALL_LANES;
#pragma unroll
    for (int bit = 1; bit < BINS; bit *= 2) alike &= lanes_agreeing(bin & bit);
    uint32 place = tally[bin] + count_earlier(alike);
    __syncwarp();
    if (alike >> threadIdx.x % WARP == 1) tally[bin] = place + 1;
    __syncwarp();
    return place;
}

// Orders a row by one byte of the ranks, and stores the first k. If x has been moved before, `origins` has
// its indices. A tile is ordered in shared memory first, so that neighbouring threads store neighbours.
template <class T, class Index, int ITEMS, class Count> DEVICE void sort_by_byte(
    const T* x, const Index* origins, T* values, Index* indices, const Count* counts, int64 width, int64 k,
    uint32 tiles, bool summed, int byte
) {
    constexpr int BINS = ByByte<T>::BINS, WARPS = THREADS / WARP;
    static_assert(BINS == THREADS, "a thread looks after each bin");
    __shared__ uint32 tallies[WARPS][BINS];
    __shared__ Count shifts[BINS];  // from a place in the ordered tile to that in the row
    __shared__ T ordered[THREADS * ITEMS];
    __shared__ Index ordered_indices[THREADS * ITEMS];
    const Tile tile(width, tiles, THREADS * ITEMS);
    const ByByte<T> bin_of(byte, tile.row);
    const Hand<T, ITEMS> hand(x, width, tile);
    int thread = threadIdx.x, warp = thread / WARP;
    for (auto& tally : tallies) tally[thread] = 0;
    const Portion<BINS, Count> portion(counts, tile, tiles, summed);
    if (!portion.any_among_first(k)) return;

    // What is beyond the row's end goes to the very end of the ordered tile.
    uint32 places[ITEMS];  // each with its bin
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        uint32 bin = bin_of(i < hand.count ? rank_of(hand.at[i]) : 0);
        places[i] = place_in_bin<BINS>(bin, tallies[warp]) * BINS + bin;
    }
    Index own_indices[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; i++) own_indices[i] = hand.first + i * WARP;
    if (origins) hand.read(origins + tile.row * width, own_indices);

    // The warps' tallies become the places where their elements begin.
    uint32 next = sum_before(uint32(portion.count));
    shifts[thread] = portion.start - next;
    for (auto& tally : tallies) {
        uint32 count = tally[thread];
        tally[thread] = next, next += count;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        uint32 at = tallies[warp][places[i] % BINS] + places[i] / BINS;
        ordered[at] = hand.at[i], ordered_indices[at] = own_indices[i];
    }
    __syncthreads();

    values = computed_once(values + tile.row * k), indices = computed_once(indices + tile.row * k);
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        int at = i * THREADS + thread;
        T value = ordered[at];
        Index index = ordered_indices[at];
        Count to = shifts[bin_of(rank_of(value))] + at;
        if (at < tile.count && to < Count(k)) values[to] = value, indices[to] = index;
    }
}

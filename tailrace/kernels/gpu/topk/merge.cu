// Sorts whole rows of a few tiles: each tile in a block, and then a launch for each round of merges.
#pragma once
#include "topk/sort.cu"

template <class T, class Key, int ITEMS>
DEVICE void sort_tiles(const T* x, uint8* sorted, int width, uint32 tiles) {
    constexpr int TILE = THREADS * ITEMS;
    __shared__ Key keys[TILE];
    x += int64(blockIdx.x / tiles) * width;
    Key own[ITEMS], *tile = (Key*)sorted + int64(blockIdx.x) * TILE;
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        int at = blockIdx.x % tiles * TILE + i * THREADS + threadIdx.x;
        Key key = make_key<Key>(rank_of(x[min(at, width - 1)]), width - at);
        own[i] = at < width ? key : 0;
    }
    sort_team(own, keys, threadIdx.x, THREADS, TILE);
    for (int i = threadIdx.x; i < TILE; i += THREADS) tile[i] = keys[i];
}

// How many of the first `at` keys in the merge of a and b come from a. A warp probes 32 places at a time.
template <class Key> DEVICE int taken_from_a(const Key* a, int a_count, const Key* b, int b_count, int at) {
    int least = max(0, at - b_count), most = min(at, a_count);
    while (least < most) {
        int step = (most - least + WARP - 1) / WARP, probe = least + (threadIdx.x % WARP + 1) * step - 1;
        least += step * __popc(__ballot_sync(ALL_LANES, probe < most && a[probe] > b[at - 1 - probe]));
        most = min(most, least + step - 1);
    }
    return least;
}

// Merges neighbouring runs of `run` tiles. A block makes one tile: of `merged`, or else of the results.
template <class T, class Key, class Index, int ITEMS> DEVICE void merge_tiles(
    const T* x, const uint8* sorted, uint8* merged, T* values, Index* indices, int width, uint32 tiles,
    uint32 run
) {
    constexpr int TILE = THREADS * ITEMS;
    __shared__ Key keys[TILE];
    __shared__ int cuts[2];
    uint32 tile = blockIdx.x % tiles, place = tile % (2 * run);
    int at = place * TILE, left = width - (tile - place) * TILE, length = run * TILE;
    int a_count = min(length, left), b_count = min(length, left - a_count), count = min(TILE, left - at);
    const Key *a = (const Key*)sorted + int64(blockIdx.x - place) * TILE, *b = a + length;
    if (int warp = threadIdx.x / WARP; warp < 2) {
        int cut = taken_from_a(a, a_count, b, b_count, at + warp * count);
        if (threadIdx.x % WARP == 0) cuts[warp] = cut;
    }
    __syncthreads();
    int from_a = cuts[1] - cuts[0];
    a += cuts[0], b += at - cuts[0] - from_a;
    Key own[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        int j = min(i * THREADS + int(threadIdx.x), count - 1);
        own[i] = (j < from_a ? a : b)[j];
    }
#pragma unroll
    for (int i = 0; i < ITEMS; i++) keys[i * THREADS + threadIdx.x] = own[i];
    __syncthreads();
    merge_own(keys, from_a, from_a, count, min(int(threadIdx.x) * ITEMS, count), own);
    __syncthreads();
    share(keys, threadIdx.x, own);
    __syncthreads();
    if (merged) {
        for (int i = threadIdx.x; i < TILE; i += THREADS)
            ((Key*)merged)[int64(blockIdx.x) * TILE + i] = keys[i];
    } else {
        int64 start = int64(blockIdx.x / tiles) * width;
        values += start + at, indices += start + at;
        write_winners<T, Index>(keys, count, threadIdx.x, THREADS, x, nullptr, start, width, values, indices);
    }
}

// Selection within a block: finds the best k keys of a row without sorting the others.
#pragma once
#include "topk/search.cu"
#include "topk/sort.cu"

// Keeps the best K of two sorted lists, sorted. K is a power of two.
template <class Key, int K> DEVICE void merge_best(Key (&best)[K], const Key (&other)[K]) {
#pragma unroll
    for (int i = 0; i < K; i++) best[i] = larger(best[i], other[K - 1 - i]);
    // They now fall and then rise, which takes only the last stage of a bitonic sort.
#pragma unroll
    for (int gap = K / 2; gap; gap /= 2)
#pragma unroll
        for (int i = 0; i < K; i++)
            if (!(i & gap)) order(best[i], best[i + gap]);
}

// A few from each short row. Every lane of a team keeps its own best K, and reads BATCH at a time, in packs
// of V.
template <class T, class Key, class Index, int K, int BATCH, int V> DEVICE void top_few(
    const T* x, const Index* origins, T* values, Index* indices, int64 rows, int width, int k, int team
) {
    int lane = threadIdx.x & (team - 1);
    int64 row = int64(blockIdx.x) * (THREADS / team) + threadIdx.x / team, start = min(row, rows - 1) * width;
    Key best[K] = {}, other[K];
    for (int first = lane * V; first < width; first += team * BATCH) {
        Pack<T, V> packs[BATCH / V];
#pragma unroll
        for (int i = 0; i < BATCH / V; i++)
            packs[i] = load<V>(x + start + min(first + i * team * V, width - V));
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            int at = first + i / V * team * V;
            other[i % K] = at < width ? make_key<Key>(rank_of(packs[i / V][i % V]), width - at - i % V) : 0;
            if (i % K == K - 1) sort_own(other), merge_best(best, other);
        }
    }
    for (int distance = 1; distance < team; distance *= 2) {
#pragma unroll
        for (int i = 0; i < K; i++) other[i] = from_partner(best[i], distance);
        merge_best(best, other);
    }
    Key* keys = dynamic_shared<Key>() + threadIdx.x / team * (K + 1);
    if (lane == 0) share(keys, 0, best);
    __syncwarp();
    if (row < rows)
        write_winners(keys, k, lane, team, x, origins, start, width, values + row * k, indices + row * k);
}

// Appends to a list in shared memory, in any order, and goes on counting when it is full.
template <class Item, int ROOM> DEVICE void append(Item (&list)[ROOM], int& count, Item item) {
    if (int at = atomicAdd(&count, 1); at < ROOM) list[at] = item;
}

// The block sorts the best k of `count` keys to the front. `keys` is shared, with room for ITEMS a thread.
template <int ITEMS, class Key> DEVICE void sort_best(Key* keys, int count, int k) {
    Key own[ITEMS];
    int team = 1;
    while (team * ITEMS < count) team *= 2;
#pragma unroll
    for (int i = 0; i < ITEMS; i++)
        own[i] = threadIdx.x * ITEMS + i < count ? keys[threadIdx.x * ITEMS + i] : 0;
    sort_team(own, keys, threadIdx.x, team, k);
    __syncthreads();
}

// The highest rank in each group of LANES packs. This is the only pass over the whole row.
template <int LANES, class T, int V>
DEVICE void find_maxima(const Pack<T, V>* packs, int count, Rank<T>* maxima) {
    constexpr int IN_FLIGHT = 4;
    for (int first = 0; first < count; first += IN_FLIGHT * THREADS) {
        Pack<T, V> loaded[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            loaded[i] = packs[min(first + i * THREADS + int(threadIdx.x), count - 1)];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            Rank<T> highest = 0;
#pragma unroll
            for (int j = 0; j < V; j++) highest = max(highest, rank_of(loaded[i][j]));
#pragma unroll
            for (int distance = 1; distance < LANES; distance *= 2)
                highest = max(highest, from_partner(highest, distance));
            uint32 at = first + i * THREADS + threadIdx.x;
            if (at < count && at % LANES == 0) maxima[at / LANES] = highest;
        }
    }
}

// A block selects from one of the `parts` of a row. The k-th best of its groups' maxima bounds the answer,
// so only about k groups are read again, whatever the order of the data. For a small k and floats it just
// fits in 32 registers, and is a twentieth slower if it does not.
template <class T, class Key, class Index, int GROUPS, int LANES, int ITEMS> DEVICE void top_by_groups(
    const T* x, const Index* origins, T* values, Index* indices, int64 row_width, int k, uint32 parts
) {
    constexpr int V = Packs<T>::V, ROOM = THREADS * ITEMS;
    struct Searching {
        __align__(16) uint32 histogram[DIGITS];
        Rank<T> maxima[GROUPS];
    };
    __shared__ union {
        Searching early;
        Key keys[ROOM];
    } shared;
    __shared__ uint16 chosen[ROOM];
    __shared__ int chosen_count, key_count;

    int64 start = blockIdx.x / parts * row_width, part = blockIdx.x % parts, first = part * row_width / parts;
    int width = (part + 1) * row_width / parts - first;
    const T* elements = x + start + first;
    const Packs<T> packs(elements, width);  // what is loose belongs to no group, and is always a candidate
    int groups = (packs.count + LANES - 1) / LANES;
    if (threadIdx.x == 0) chosen_count = key_count = 0;
    find_maxima<LANES>(packs.at, packs.count, shared.early.maxima);
    __syncthreads();

    // As if its maximum came last, so that some element of the group is sure to reach this key.
    auto group_key = [&](int group) {
        int after = max(width - packs.head - (group + 1) * LANES * V, 0);
        return make_key<Key>(shared.early.maxima[group], after + 1);
    };
    auto group_keys = [&](auto visit) {
        for (int group = threadIdx.x; group < groups; group += THREADS) visit(group_key(group));
    };
    int most = min(k + k / 4 + 8, ROOM);
    Key bound = groups > most ? find_bound<T, Key>(shared.early.histogram, group_keys, width, k, most) : 0;
    for (int group = threadIdx.x; group < groups; group += THREADS)
        if (group_key(group) >= bound) append(chosen, chosen_count, uint16(group));
    __syncthreads();

    auto candidates = [&](auto visit) {
        auto offer = [&](T element, int at) {
            if (Key key = make_key<Key>(rank_of(element), width - at); key >= bound) visit(key);
        };
        constexpr int RUN = V == 2 && LANES >= 4 ? 4 : 1;  // packs in flight, where each has little to do
        for (uint32 i = threadIdx.x * RUN, count = chosen_count * LANES; i < count; i += THREADS * RUN) {
            int at = chosen[i / LANES] * LANES + i % LANES;
            if (at >= packs.count) continue;
            Pack<T, V> run[RUN];
#pragma unroll
            for (int j = 0; j < RUN; j++) run[j] = packs.at[j ? min(at + j, packs.count - 1) : at];
#pragma unroll
            for (int j = 0; j < RUN * V; j++)
                if (at + j / V < packs.count) offer(run[j / V][j % V], packs.place(at) + j);
        }
        if (int at = packs.loose_place(threadIdx.x); threadIdx.x < packs.loose) offer(elements[at], at);
    };
    auto keep = [&](Key key) { append(shared.keys, key_count, key); };
    candidates(keep);
    __syncthreads();
    if (key_count > ROOM) {  // as in a sorted row, where the best groups hold little else
        bound = larger(bound, find_bound<T, Key>(shared.early.histogram, candidates, width, k, ROOM));
        if (threadIdx.x == 0) key_count = 0;
        __syncthreads();
        candidates(keep);
        __syncthreads();
    }

    sort_best<ITEMS>(shared.keys, key_count, k);
    values += int64(blockIdx.x) * k, indices += int64(blockIdx.x) * k;
    write_winners(shared.keys, k, threadIdx.x, THREADS, x, origins, start, first + width, values, indices);
}

// Merge sort of keys, largest first: in a thread's registers, and then within a block.
// Each merge stops at the k keys that are wanted. ITEMS is odd, which keeps threads on different banks.
#pragma once
#include "topk/keys.cuh"
#include "warp.cuh"

template <class T> DEVICE void trade(bool wanted, T& a, T& b) {
    T was = a;
    a = wanted ? b : a;
    b = wanted ? was : b;
}

template <class Key> DEVICE void order(Key& high, Key& low) { trade(low > high, high, low); }

// Batcher's odd-even network. It recurses at compile time, so that the keys can stay in registers.
template <int RUN = 1, int GAP = 1, class Key, int N> DEVICE void sort_own(Key (&own)[N]) {
    if constexpr (RUN < N) {
#pragma unroll
        for (int i = GAP % RUN; i + GAP < N; i++) {
            bool leads = (i - GAP % RUN) / GAP % 2 == 0;
            if (leads && i / (2 * RUN) == (i + GAP) / (2 * RUN)) order(own[i], own[i + GAP]);
        }
        sort_own<GAP == 1 ? 2 * RUN : RUN, GAP == 1 ? 2 * RUN : GAP / 2>(own);
    }
}

// The keys from place `at` on in the merge of keys[0, a_end) and keys[b, b_end).
template <class Key, int ITEMS>
DEVICE void merge_own(const Key* keys, int a_end, int b, int b_end, int at, Key (&own)[ITEMS]) {
    int a = max(0, at - (b_end - b)), most = min(at, a_end);
    while (a < most) {
        int middle = (a + most) / 2;
        if (keys[middle] > keys[b + at - 1 - middle]) a = middle + 1;
        else most = middle;
    }
    b += at - a;
    // The runs trade names so that the winner is always a's, which leaves one load and no branch.
    Key from_b = b < b_end ? keys[b] : 0;
#pragma unroll
    for (int i = 0; i < ITEMS; i++, a++) {
        own[i] = a < a_end ? keys[a] : 0;
        bool loses = from_b > own[i];
        trade(loses, own[i], from_b), trade(loses, a, b), trade(loses, a_end, b_end);
    }
}

template <class Key, int ITEMS> DEVICE void share(Key* keys, int lane, const Key (&own)[ITEMS]) {
#pragma unroll
    for (int i = 0; i < ITEMS; i++) keys[lane * ITEMS + i] = own[i];
}

// Leaves the best k of a team's keys at the start of `keys`, in shared memory. The whole block must call
// it. Threads that are in no team pass a lane beyond it.
template <class Key, int ITEMS>
DEVICE void sort_team(Key (&own)[ITEMS], Key* keys, int lane, int team, int k) {
    bool wanted = lane < team;
    if (wanted) sort_own(own);
    for (int half = 1; half < team; half *= 2) {
        if (wanted) share(keys, lane, own);
        sync_team(2 * half);
        int place = lane & (2 * half - 1), run = half * ITEMS, kept = min(run, k);
        wanted = lane < team && place * ITEMS < k;
        if (wanted) merge_own(keys + (lane - place) * ITEMS, kept, run, run + kept, place * ITEMS, own);
        sync_team(2 * half);
    }
    if (wanted) share(keys, lane, own);
    sync_team(team);
}

// Rows that fit a team.
template <class T, class Key, class Index, int ITEMS> DEVICE void sort_rows(
    const T* x, const Index* origins, T* values, Index* indices, int64 rows, int width, int k, int team
) {
    __shared__ Key shared[THREADS * ITEMS];
    int lane = threadIdx.x & (team - 1);
    int64 row = int64(blockIdx.x) * (THREADS / team) + threadIdx.x / team, start = min(row, rows - 1) * width;
    Key own[ITEMS], *keys = shared + (threadIdx.x - lane) * ITEMS;
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        int at = i * team + lane;
        Key key = make_key<Key>(rank_of(x[start + min(at, width - 1)]), width - at);
        own[i] = at < width ? key : 0;
    }
    sort_team(own, keys, lane, team, k);
    if (row < rows)
        write_winners(keys, k, lane, team, x, origins, start, width, values + row * k, indices + row * k);
}

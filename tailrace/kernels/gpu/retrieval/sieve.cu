// The sieve: TopK of a product's scores, taken from each tile while it is in registers.
#pragma once
#include "fusion/formula.cuh"
#include "retrieval/scoring.cuh"
#include "topk/topk.cu"

// Each thread's best score in each of its rows, for `count` strips from all over the table. The k-th best
// of a row's maxima is a floor that few of its scores reach. A NaN is passed over, which only lowers that.
template <class Plan, class Queries, class T, class Finish> DEVICE void sample_tiles(
    Queries queries, const T* table, Plan plan, float* maxima, int count, Finish finish
) {
    constexpr int TEAM = Plan::STRIP / Plan::COLUMNS;
    int member = Plan::column(0) / (Plan::SWAPPED ? 1 : Plan::Tile::RUN);
    auto ending = [&](int number, int side, const auto& tile) {
        uint32 inside = plan.inside(side);
#pragma unroll
        for (int i = 0; i < Plan::ROWS; i++) {
            float scores[Plan::COLUMNS], best = formula::lowest<float>();
            plan.score(scores, tile, i, side, finish);
#pragma unroll
            for (int j = 0; j < Plan::COLUMNS; j++)
                if (inside >> j & 1) best = fmaxf(best, scores[j]);
            if (int64 row = plan.top + Plan::row(i); row < plan.rows)
                maxima[(row * count + number) * TEAM + member] = best;
        }
    };
    plan.each_tile(queries, table, count, max(plan.strips() / count, 1), ending);
}

DEVICE uint64 make_entry(float score, int from_end) {
    return make_key<uint64>(rank_of(score), uint32(from_end) << 1 | __float_as_uint(score) >> 31);
}

// Any rank above infinity's gives a NaN.
DEVICE float score_of(uint32 rank) {
    return __uint_as_float(rank & SIGN_BIT<float> ? rank ^ SIGN_BIT<float> : -rank);
}

// An index that is not known ahead would move the array out of its registers.
template <int N> DEVICE float pick(const float* scores, int j) {
    if constexpr (N == 1) return scores[0];
    else {
        constexpr int HALF = 1 << (N > 2) + (N > 4) + (N > 8) + (N > 16);
        float low = pick<HALF>(scores, j), high = pick<N - HALF>(scores + HALF, j);
        return j & HALF ? high : low;
    }
}

// A warp keeps from k to `most` of the best entries of a list. It returns a rank that k of them reach.
DEVICE uint32 thin(uint64* list, int& count, int k, int most) {
    int lane = threadIdx.x % WARP, all = count, reaching = all;
    uint64 bound = ~0ull, open = 0;  // the bits that all entries have, and those that only some have
#pragma unroll 4
    for (int at = lane; at < all; at += WARP) bound &= list[at], open |= list[at];
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2)
        bound &= from_partner(bound, distance), open |= from_partner(open, distance);
#pragma unroll 1
    for (open ^= bound; open && reaching > most;) {
        uint64 bit = 1ull << 63 - __clzll(open);
        open ^= bit;
        int found = 0;
#pragma unroll 4
        for (int at = lane; at < all; at += WARP) found += list[at] >= (bound | bit);
#pragma unroll
        for (int distance = 1; distance < WARP; distance *= 2) found += from_partner(found, distance);
        if (found >= k) bound |= bit, reaching = found;
    }
    int kept = 0;
    uint32 least = NAN_RANK<float>;
#pragma unroll 1
    for (int first = 0; first < all; first += WARP) {
        uint64 entry = first + lane < all ? list[first + lane] : 0;
        bool stays = entry && entry >= bound;
        uint32 staying = __ballot_sync(ALL_LANES, stays);
        if (stays) {
            list[kept + __popc(staying & (1u << lane) - 1)] = entry;
            least = min(least, uint32(entry >> 32));
        }
        kept += __popc(staying);
    }
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) least = min(least, from_partner(least, distance));
    if (lane == 0) count = kept;
    return least;
}

// `lists` is [rows, parts, capacity], and `counts` says how many of each are in use. `sampled` is [rows, k].
template <class Plan, class Queries, class T, class Finish> DEVICE void sieve_tiles(
    Queries queries, const T* table, Plan plan, const float* sampled, uint64* lists, int* counts, int k,
    int capacity, Finish finish
) {
    constexpr int BLOCK = Plan::Tile::BLOCK;
    constexpr uint32 CLOSED = 0;  // as a floor, the rank after NaN's
    __shared__ uint32 floors[Plan::BAND];
    __shared__ int filled[Plan::BAND];
    int band = min(Plan::BAND, plan.rows - plan.top), full = capacity - Plan::STRIP;
    auto list_of = [&](int row) { return int64(plan.top + row) * plan.parts + plan.part; };
    for (int row = threadIdx.x; row < Plan::BAND; row += BLOCK) {
        floors[row] = row < band ? rank_of(sampled[int64(plan.top + row) * k + k - 1]) : CLOSED;
        filled[row] = row < band && plan.start ? counts[list_of(row)] : 0;
    }

    auto ending = [&](int, int side, const auto& tile) {
        uint32 inside = plan.inside(side);
        bool crowded = false;
#pragma unroll
        for (int i = 0; i < Plan::ROWS; i++) {
            int row = Plan::row(i);
            uint32 floor = floors[row], hits = 0;
            float scores[Plan::COLUMNS], least = fminf(score_of(floor), formula::highest<float>());
            plan.score(scores, tile, i, side, finish);
#pragma unroll
            for (int j = 0; j < Plan::COLUMNS; j++)
                if (!(scores[j] < least)) hits |= 1u << j;
            for (hits &= floor == CLOSED ? 0 : inside; hits; hits &= hits - 1) {
                int j = __ffs(hits) - 1, at = atomicAdd(filled + row, 1);
                int from_end = plan.width - (plan.start + side + Plan::column(j));
                lists[list_of(row) * capacity + at] = make_entry(pick<Plan::COLUMNS>(scores, j), from_end);
                crowded |= at >= full;
            }
        }
        if (!__syncthreads_or(crowded)) return;
        for (int row = threadIdx.x / WARP; row < band; row += BLOCK / WARP) {
            if (filled[row] <= full) continue;
            uint32 reached = thin(lists + list_of(row) * capacity, filled[row], k, k + (full - k) / 4);
            if (threadIdx.x % WARP == 0) floors[row] = reached + 1;  // a later column loses a tie
        }
    };
    plan.each_tile(queries, table, plan.strips(), 1, ending);
    __syncthreads();
    for (int row = threadIdx.x; row < band; row += BLOCK) counts[list_of(row)] = filled[row];
}

// A block sorts the best k of a row's lists. A `team` of its threads reads each.
template <int ITEMS, class T, class Index> DEVICE void merge_lists(
    const uint64* lists, const int* counts, T* values, Index* indices, int width, int k, int parts,
    int capacity, uint32 team
) {
    constexpr int ROOM = THREADS * ITEMS;
    __shared__ union {
        __align__(16) uint32 histogram[DIGITS];
        uint64 keys[ROOM];
    } shared;
    __shared__ int count;
    auto entries = [&](auto visit) {
        for (uint32 i = threadIdx.x; i < parts * team; i += THREADS) {
            int64 list = int64(blockIdx.x) * parts + i / team;
#pragma unroll 4
            for (int at = i % team, stop = counts[list]; at < stop; at += team)
                visit(lists[list * capacity + at]);
        }
    };
    if (threadIdx.x == 0) count = 0;
    int most = min(k + k / 4, ROOM);
    uint64 bound = find_bound<float, uint64>(shared.histogram, entries, 2 * width + 1, k, most);
    __syncthreads();
    entries([&](uint64 entry) {
        if (entry >= bound) append(shared.keys, count, entry);
    });
    __syncthreads();
    sort_best<ITEMS>(shared.keys, count, k);
    for (int j = threadIdx.x; j < k; j += THREADS) {
        uint64 entry = shared.keys[j];
        uint32 bits = __float_as_uint(score_of(entry >> 32)) | uint32(entry) << 31;
        values[int64(blockIdx.x) * k + j] = T(__uint_as_float(bits));
        indices[int64(blockIdx.x) * k + j] = Index(width - (uint32(entry) >> 1));
    }
}

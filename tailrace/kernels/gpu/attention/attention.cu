// Attention with an online softmax: a block takes its queries past the keys and values, a tile at a time.
#pragma once
#include "attention/engines.cuh"
#include "attention/operands.cuh"
#include "attention/softmax.cuh"

template <bool VALUE> struct Flag { static constexpr bool value = VALUE; };

// A block takes the `share` of the keys that blockIdx.y picks. If there are several, `out` gets the undivided
// results of each, side by side, and `summaries` what `merge_shares` needs to add them up.
// With two STAGES, the next tile arrives while this one is used. Tiles may be WHOLE, RAGGED or either.
// The rows of `out` are PACKED if they are whole and aligned packs of four.
template <
    class Engine, class Q, class K, class V, class Index, int RANK, int STAGES, bool WHOLE, bool RAGGED,
    bool WEIGHTED, bool PACKED, class Out, class Summaries, class Formulas, class Strides = Ints<RANK + 2>>
DEVICE void attend(
    const typename Q::Element* q_base, Strides q_strides,
    const typename K::Element* k_base, Strides k_strides, decltype(k_base) new_k, Strides new_k_strides,
    const typename V::Element* v_base, Strides v_strides, decltype(v_base) new_v, Strides new_v_strides,
    Out* out, Strides out_strides, Summaries summaries, Ints<2 * RANK - 2> divisors, Divisor blocks,
    Index m, Index n, Index seam, Index share, int d, int e, Formulas formulas
) {
    constexpr int ROWS = Engine::ROWS, KEYS = Engine::KEYS, RUN = Engine::RUN, TEAM = Engine::TEAM;
    constexpr int BLOCK = Engine::WARPS * WARP, HEIGHT = Engine::WARPS * Engine::HEIGHT;
    struct Shared {
        typename Engine::Keys k[STAGES];
        typename Engine::Values v[STAGES];
        typename Engine::Queries q;
        typename Engine::Scratch scratch;
    };
    Shared& shared = *dynamic_shared<Shared>();

    formula::Batch<RANK> batch{{divisors}, int32(blockIdx.x)};
    Index top = Index(blocks.peel(batch.number)) * HEIGHT;
    Index begin = blockIdx.y * share, end = min(begin + share, n);
    auto rows_of = [&](auto* base, const Strides& strides) {
        return Rows{base + batch.offset(strides), strides[RANK], strides[RANK + 1]};
    };
    const Q q{rows_of(q_base, q_strides), rows_of(q_base, q_strides), m, d};
    const K k{rows_of(k_base, k_strides), rows_of(new_k, new_k_strides), seam, d};
    const V v{rows_of(v_base, v_strides), rows_of(new_v, new_v_strides), seam, e};
    auto query = [&](int i) { return top + Engine::top() + Engine::team() + i * Engine::TEAMS; };

    auto fetch = [&](Index first, int stage) {
        if (first >= end) return;
        int rows = RAGGED ? min(end - first, Index(KEYS)) : KEYS;
        shared.k[stage].template fill<BLOCK>(k, first, rows, [](int i) { return Engine::place_key(i); });
        shared.v[stage].template fill<BLOCK>(v, first, rows, [](int i) { return Engine::place_value(i); });
        static_assert(KEYS <= BLOCK);
        if (int key = threadIdx.x; key < KEYS) {
            formula::KeyRun<Index, RANK, KEYS, STAGES, 1, RAGGED> run{batch, 0, first, end - 1, key, stage};
            formulas.template at<formula::Fetches>(run, 0);
        }
        commit_copies();
    };

    Engine engine;
    float peaks[ROWS];
    bool used[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; i++) peaks[i] = LEAST_FLOAT, used[i] = !WEIGHTED && begin < end;

    auto take = [&](Index first, int stage, auto edge) {
        constexpr bool EDGE = decltype(edge)::value;
        typename Engine::Scores s;
        // Passes each run of s through a formula. Keys beyond the edge get `beyond`.
        auto apply = [&](float beyond, auto through) {
#pragma unroll
            for (int j = 0; j < Engine::SCORES; j += RUN)
#pragma unroll
                for (int i = 0; i < ROWS; i++) {
                    int key = Engine::member() * RUN + j * TEAM;
                    formula::KeyRun<Index, RANK, KEYS, STAGES, RUN, EDGE> run{
                        batch, min(query(i), m - 1), first, end - 1, key, stage};
                    Pack<float, RUN> values;
#pragma unroll
                    for (int w = 0; w < RUN; w++) values[w] = s[i][j + w];
                    values = through(i, run, values);
#pragma unroll
                    for (int w = 0; w < RUN; w++)
                        s[i][j + w] = EDGE && key + w >= end - first ? beyond : values[w];
                }
        };
        engine.score(shared.q, shared.k[stage], first == begin, s);
        apply(formula::lowest<float>(), [&](int, auto run, auto x) {
            return formulas.template at<formula::Scores>(run, x);
        });
        exponentiate<WEIGHTED ? 0 : 5>(engine, s, peaks);
        engine.add_up(s);
        if constexpr (WEIGHTED)
            apply(0, [&](int i, auto run, auto x) {
                auto probe = x;
#pragma unroll
                for (int w = 0; w < RUN; w++) probe[w] = __uint_as_float(0x7fc00000);
                probe = formulas.template at<formula::Weights>(run, probe);
#pragma unroll
                for (int w = 0; w < RUN; w++) used[i] |= probe[w] != 0;
                return formulas.template at<formula::Weights>(run, x);
            });
        engine.mix(s, shared.v[stage], shared.scratch);
    };

    if (begin < end)
        shared.q.template fill<BLOCK>(q, top, min(m - top, Index(HEIGHT)), [](int row) { return row; });
    if (STAGES == 2) fetch(begin, 0);
    // An idle warp only copies. The vote tells the compiler that a warp does not diverge here.
    bool idle = __all_sync(ALL_LANES, top + Engine::top() >= m);
    int stage = 0;
#pragma unroll 1
    for (Index first = begin; first < end; first += KEYS, stage ^= STAGES - 1) {
        if (STAGES == 1) {
            if (first > begin) __syncthreads();
            fetch(first, 0);
        }
        await_copies();
        __syncthreads();
        if (STAGES == 2) fetch(first + KEYS, stage ^ 1);
        Engine::prepare(shared, stage, first == begin);
        if (idle) continue;
        if (!RAGGED || (WHOLE && end - first >= KEYS)) take(first, stage, Flag<false>{});
        else take(first, stage, Flag<true>{});
    }
    if (idle) return;

    out += batch.offset(out_strides) + blockIdx.y * e;
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
        Summary summary{peaks[i], engine.total(i), used[i]};
        if constexpr (WEIGHTED)
#pragma unroll
            for (int bit = 1; bit < TEAM; bit *= 2)
                summary.used |= from_partner(summary.used, Engine::partner(bit));
        Out* row = out + query(i) * out_strides[RANK];
        float scale = 1;
        if constexpr (is_same<Summaries, decltype(nullptr)>) scale = summary.scale();
        else if (query(i) < m && Engine::member() == 0)
            ((Summary*)summaries)[(int64(batch.number) * m + query(i)) * gridDim.y + blockIdx.y] = summary;
#pragma unroll
        for (int number = 0; number < Engine::RESULTS / Engine::SPAN; number++) {
            int column;
            auto span = engine.span(i, number, column);
#pragma unroll
            for (int j = 0; j < Engine::SPAN; j++) span[j] *= scale;
            if (query(i) >= m || column >= e) continue;
            if (PACKED) pack_at<Engine::SPAN>(row + column) = rounded<Out>(span);
            else store(row + column, rounded<Out>(span), e - column);
        }
    }
}

// A warp adds up the shares of one query for eight columns, always in the same order.
template <int RANK, class Out> DEVICE void merge_shares(
    const float* parts, const float* summaries, Out* out, Ints<RANK + 1> strides,
    Ints<2 * RANK - 2> divisors, int32 warps, Divisor eights, int shares, int e
) {
    int32 row = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    if (row >= warps) return;
    int column = eights.peel(row) * 8 + lane % 8;
    const Summary* own = (const Summary*)summaries + int64(row) * shares;
    Summary all{LEAST_FLOAT, 0, 0};
    for (int i = lane; i < shares; i += WARP) all.peak = fmaxf(all.peak, own[i].peak);
#pragma unroll
    for (int bit = 1; bit < WARP; bit *= 2) all.peak = fmaxf(all.peak, from_partner(all.peak, bit));
    float result = 0;
#pragma unroll 8
    for (int i = lane / 8; i < shares; i += WARP / 8) {
        Summary one = own[i];
        float factor = rescaling(one.peak, all.peak);
        result += factor * parts[(int64(row) * shares + i) * e + min(column, e - 1)];
        all.sum += factor * one.sum, all.used |= one.used;
    }
#pragma unroll
    for (int bit = 8; bit < WARP; bit *= 2) {
        result += from_partner(result, bit), all.sum += from_partner(all.sum, bit);
        all.used |= from_partner(all.used, bit);
    }
    if (lane < 8 && column < e)
        out[formula::Batch<RANK>{{divisors}, row}.offset(strides) + column] = Out(result * all.scale());
}

// The two products of attention, as one warp does them: on the matrix units, or by plain multiply-adds.
//
// A team of lanes shares ROWS queries. Each member has their scores for runs of RUN keys, which take
// turns with those of the other members, and their results for runs of SPAN columns.
#pragma once
#include "attention/tiles.cuh"

template <class T, int ROWS_, int TEAM_, int KEYS_, int D, int E, int WARPS_> struct Shares {
    static constexpr int ROWS = ROWS_, TEAM = TEAM_, KEYS = KEYS_, WARPS = WARPS_;
    static constexpr int BLOCK = WARPS * WARP;
    static constexpr int TEAMS = WARP / TEAM, HEIGHT = TEAMS * ROWS;  // of a warp
    static constexpr int SCORES = KEYS / TEAM, RUN = SCORES < 4 ? SCORES : 4;
    static constexpr int RESULTS = E / TEAM, SPAN = RESULTS % 4 == 0 ? 4 : RESULTS % 2 == 0 ? 2 : 1;

    using Queries = Tile<T, WARPS * HEIGHT, D>;
    using Keys = Tile<T, KEYS, D>;
    using Values = Tile<T, KEYS, E>;
    using Scores = float[ROWS][SCORES];

    float results[ROWS][RESULTS] = {}, sums[ROWS] = {};

    static DEVICE int lane() { return threadIdx.x % WARP; }
    template <class Shared> static DEVICE void prepare(Shared&, int, bool) {}
    static DEVICE int top() { return threadIdx.x / WARP * HEIGHT; }
};

template <class T, int ROWS, int TEAM, int KEYS, int D, int E, int WARPS>
struct MatrixUnits : Shares<T, ROWS, TEAM, KEYS, D, E, WARPS> {
    using S = typename MatrixUnits::Shares;
    using S::lane, S::top, S::results, S::sums;
    static constexpr bool TF32 = is_same<T, float>;
    static constexpr int STEPS = D / MMA_TERMS<T>, PAIRS = ROWS / 2;
    static constexpr bool HOLDS_QUERIES = 4 * PAIRS * STEPS <= 32;  // in so many registers
    using Queries = Tile<T, WARPS * S::HEIGHT, D, D * sizeof(T) % 64 == 0>;
    using Keys = Tile<T, KEYS, D, D * sizeof(T) % 64 == 0>;
    using Values = Tile<T, KEYS, E, E * sizeof(T) % 64 == 0>;
    struct Scratch {};

    Words<4> held[PAIRS][STEPS];

    static DEVICE int team() { return lane() / 4; }
    static DEVICE int member() { return lane() % 4; }
    static DEVICE int partner(int bit) { return bit; }
    // A lane gets two columns of each eight. With the keys in this order, two such pairs make a run.
    static DEVICE int place_key(int key) { return key & ~14 | (key & 2) << 2 | (key & 12) >> 1; }
    static DEVICE int place_value(int key) { return place_key(key); }

    template <class Shared> static DEVICE void prepare(Shared& shared, int stage, bool first) {
        if constexpr (TF32) {
            if (first) shared.q.template round_to_tf32<S::BLOCK>();
            shared.k[stage].template round_to_tf32<S::BLOCK>();
            shared.v[stage].template round_to_tf32<S::BLOCK>();
            __syncthreads();
        }
    }

    DEVICE void read_queries(const Queries& q, int step) {
        int own = q.offset(top() + lane() % 16, lane() / 16 * q.PER);
#pragma unroll
        for (int i = 0; i < PAIRS; i++)
            held[i][step] = load_matrices(shared_address(q.after(own, 16 * i, step * MMA_TERMS<T>)));
    }

    DEVICE void score(const Queries& q, const Keys& k, bool first, typename S::Scores& s) {
        int own = k.offset(lane() % 8 + lane() / 16 * 8, lane() / 8 % 2 * k.PER);
        if (HOLDS_QUERIES && first)
#pragma unroll
            for (int step = 0; step < STEPS; step++) read_queries(q, step);
#pragma unroll
        for (int i = 0; i < ROWS * S::SCORES; i++) s[i % ROWS][i / ROWS] = 0;
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            if (!HOLDS_QUERIES) read_queries(q, step);
#pragma unroll
            for (int j = 0; j < KEYS / 16; j++) {
                Words<4> b = load_matrices(shared_address(k.after(own, 16 * j, step * MMA_TERMS<T>)));
#pragma unroll
                for (int i = 0; i < PAIRS; i++) {
                    accumulate(s, i, 4 * j, held[i][step], b[0], b[1]);
                    accumulate(s, i, 4 * j + 2, held[i][step], b[2], b[3]);
                }
            }
        }
    }

    // A product by ones costs less than the additions, and sums the very weights that `mix` uses.
    DEVICE void add_up(const typename S::Scores& p) {
        uint32 ones = TF32 ? 0x3f800000 : is_same<T, float16> ? 0x3c003c00 : 0x3f803f80;
#pragma unroll
        for (int i = 0; i < PAIRS; i++) {
            float c[4] = {sums[2 * i], 0, sums[2 * i + 1], 0};
#pragma unroll
            for (int step = 0; step < KEYS / MMA_TERMS<T>; step++)
                mma<T>(c, fragment(p, i, step), ones, ones);
            sums[2 * i] = c[0], sums[2 * i + 1] = c[2];
        }
    }

    DEVICE float total(int row) const { return sums[row]; }

    DEVICE void mix(const typename S::Scores& p, const Values& v, Scratch&) {
        int own = TF32 ? v.offset(2 * member(), team()) : v.offset(lane() % 16, lane() / 16 * 8);
#pragma unroll
        for (int step = 0; step < KEYS / MMA_TERMS<T>; step++)
#pragma unroll
            for (int j = 0; j < E / 16; j++) {
                Words<4> b;
                if constexpr (TF32) {
#pragma unroll
                    for (int w = 0; w < 4; w++)
                        b[w] = __float_as_uint(*v.after(own, 8 * step + w % 2, 16 * j + w / 2 * 8));
                } else b = load_matrices<true>(shared_address(v.after(own, 16 * step, 16 * j)));
#pragma unroll
                for (int i = 0; i < PAIRS; i++) {
                    accumulate(results, i, 4 * j, fragment(p, i, step), b[0], b[1]);
                    accumulate(results, i, 4 * j + 2, fragment(p, i, step), b[2], b[3]);
                }
            }
    }

    // Neighbours swap two columns each, so that a team's stores fill whole sectors.
    DEVICE Pack<float, 4> span(int row, int number, int& column) const {
        const float* own = &results[row][4 * number];
        bool odd = member() % 2;
        float x = from_partner(odd ? own[0] : own[2], 1), y = from_partner(odd ? own[1] : own[3], 1);
        column = 16 * number + 8 * odd + member() / 2 * 4;
        return {{odd ? x : own[0], odd ? y : own[1], odd ? own[2] : x, odd ? own[3] : y}};
    }

private:
    template <int N> static DEVICE void accumulate(
        float (&x)[ROWS][N], int pair, int j, const Words<4>& a, uint32 b0, uint32 b1
    ) {
        float *upper = &x[2 * pair][j], *lower = &x[2 * pair + 1][j];
        float c[4] = {upper[0], upper[1], lower[0], lower[1]};
        mma<T>(c, a, b0, b1);
        upper[0] = c[0], upper[1] = c[1], lower[0] = c[2], lower[1] = c[3];
    }

    static DEVICE Words<4> fragment(const typename S::Scores& p, int pair, int step) {
        Words<4> a;
#pragma unroll
        for (int w = 0; w < 4; w++) {
            const float* row = p[2 * pair + w % 2];
            int j = 2 * step + w / 2;
            if constexpr (TF32) a[w] = __float_as_uint(row[j]);
            else a[w] = to_halves<T>(row[2 * j], row[2 * j + 1]);
        }
        return a;
    }
};

template <class T, int ROWS, int TEAM, int KEYS, int D, int E, int WARPS>
struct MultiplyAdds : Shares<T, ROWS, TEAM, KEYS, D, E, WARPS> {
    using S = typename MultiplyAdds::Shares;
    using S::lane, S::top, S::results, S::sums, S::RUN, S::SPAN, S::TEAMS;
    using Four = Pack<float, 4>;
    using Scratch = Tile<float, WARPS * S::HEIGHT, KEYS>;  // through which a team shares its weights

    // Shared memory is twice as quick where the lanes 1 apart, or those 2 apart, read the same 16 bytes.
    // So the first are of one team, and the second are of two.
    static DEVICE int team() { return TEAMS == 1 ? 0 : lane() / (2 * TEAM) * 2 + lane() / 2 % 2; }
    static DEVICE int member() { return TEAMS == 1 ? lane() : lane() % (2 * TEAM) / 4 * 2 + lane() % 2; }
    static DEVICE int partner(int bit) { return TEAMS == 1 || bit == 1 ? bit : 2 * bit; }
    // A team reads neighbouring rows at a time.
    static DEVICE int place_key(uint32 key) {
        return key / (RUN * TEAM) * (RUN * TEAM) + key % RUN * TEAM + key / RUN % TEAM;
    }
    static DEVICE int place_value(int key) { return key; }

    DEVICE void score(const typename S::Queries& q, const typename S::Keys& k, bool, typename S::Scores& s) {
#pragma unroll
        for (int i = 0; i < ROWS * S::SCORES; i++) s[i % ROWS][i / ROWS] = 0;
#pragma unroll UNROLLED
        for (int term = 0; term < D; term += 4) {
            Four a[ROWS];
#pragma unroll
            for (int i = 0; i < ROWS; i++) a[i] = pack_at<4>(q.at(top() + team() + i * TEAMS, term));
#pragma unroll
            for (int j = 0; j < S::SCORES; j++) {
                Four b = pack_at<4>(k.at(member() + j * TEAM, term));
#pragma unroll
                for (int i = 0; i < 4 * ROWS; i++) s[i % ROWS][j] += a[i % ROWS][i / ROWS] * b[i / ROWS];
            }
        }
    }

    DEVICE void add_up(const typename S::Scores& p) {
#pragma unroll
        for (int i = 0; i < ROWS * S::SCORES; i++) sums[i % ROWS] += p[i % ROWS][i / ROWS];
    }

    DEVICE float total(int row) const {
        float sum = sums[row];
#pragma unroll
        for (int bit = 1; bit < TEAM; bit *= 2) sum += from_partner(sum, partner(bit));
        return sum;
    }

    DEVICE void mix(const typename S::Scores& p, const typename S::Values& v, Scratch& weights) {
#pragma unroll
        for (int i = 0; i < ROWS; i++)
#pragma unroll
            for (int j = 0; j < S::SCORES; j += RUN) {
                auto& run = pack_at<RUN>(weights.at(top() + team() + i * TEAMS, j * TEAM + member() * RUN));
                Pack<float, RUN> own;
#pragma unroll
                for (int w = 0; w < RUN; w++) own[w] = p[i][j + w];
                run = own;
            }
        __syncwarp();
#pragma unroll UNROLLED
        for (int key = 0; key < KEYS; key += 4) {
            Four a[ROWS];
#pragma unroll
            for (int i = 0; i < ROWS; i++) a[i] = pack_at<4>(weights.at(top() + team() + i * TEAMS, key));
#pragma unroll
            for (int w = 0; w < 4; w++)
#pragma unroll
                for (int j = 0; j < S::RESULTS; j += SPAN) {
                    Pack<float, SPAN> b = pack_at<SPAN>(v.at(key + w, j * TEAM + member() * SPAN));
#pragma unroll
                    for (int i = 0; i < ROWS * SPAN; i++)
                        results[i / SPAN][j + i % SPAN] += a[i / SPAN][w] * b[i % SPAN];
                }
        }
    }

    DEVICE Pack<float, SPAN> span(int row, int number, int& column) const {
        Pack<float, SPAN> own;
#pragma unroll
        for (int j = 0; j < SPAN; j++) own[j] = results[row][SPAN * number + j];
        column = (number * TEAM + member()) * SPAN;
        return own;
    }

private:
    static constexpr int UNROLLED = ROWS <= 2 ? 8 : 2;
};

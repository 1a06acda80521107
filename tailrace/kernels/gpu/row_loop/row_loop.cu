// The parts of a recurrent cell's kernel, which writer.py puts together. The weights stay in registers, and
// the row's vectors in shared memory.
#pragma once
#include "cluster.cuh"
#include "fusion/formula.cuh"
#include "warp.cuh"

namespace formula {

using Four = Pack<float, 4>;

// SLICES neighbouring threads, which share the terms of one column of a stage. Each block of a cluster has
// its own columns, and spare teams repeat the last.
template <int WIDTH, int SLICES, int BLOCKS> struct Team {
    static constexpr int slices = SLICES, COLUMNS = (WIDTH + BLOCKS - 1) / BLOCKS;
    const int slice = threadIdx.x % SLICES, wanted = Cluster<BLOCKS>::rank() * COLUMNS + threadIdx.x / SLICES;
    const int column = min(wanted, WIDTH - 1);
    const bool active = threadIdx.x < COLUMNS * SLICES && wanted < WIDTH, leads = active && slice == 0;

    DEVICE void keep(float* vector, float x) const {
        if (leads) vector[column] = x;
    }

    DEVICE void send(const Cluster<BLOCKS>& cluster, float* vector, float x) const {
#pragma unroll
        for (int first = 0; first < BLOCKS; first += SLICES)
            if (active && first + slice < BLOCKS) cluster.send(vector + column, first + slice, x);
    }
};

// A thread's share of GATES matrices: four terms of its column in each round. The first KEPT rounds are in
// registers, and the others in shared memory.
template <class Team, int DEPTH, int GATES, int KEPT, int BLOCK> struct Weights {
    static constexpr int ROUNDS = (DEPTH + 4 * Team::slices - 1) / (4 * Team::slices);
    static constexpr int CHAINS = (4 + GATES - 1) / GATES;  // of sums for each gate, to hide their latency
    const Team team;
    Four* const spilled;
    Four kept[KEPT ? KEPT : 1][GATES];

    DEVICE Weights(Team team, float* shared) : team(team), spilled((Four*)shared + threadIdx.x) {}

    DEVICE Four& spilled_at(int round, int gate) { return spilled[((round - KEPT) * GATES + gate) * BLOCK]; }

    DEVICE void load(int gate, const float* matrix, Ints<2> strides) {
        const float* own = matrix + 4 * team.slice * strides[0] + team.column * strides[1];
        auto load_round = [&](int round, Four& four) {
#pragma unroll
            for (int i = 0, k = round * 4 * Team::slices; i < 4; i++, k++)
                four[i] = k + 4 * team.slice < DEPTH ? own[k * strides[0]] : 0.0f;
        };
#pragma unroll 4
        for (int round = KEPT; round < ROUNDS; round++) load_round(round, spilled_at(round, gate));
#pragma unroll
        for (int round = 0; round < KEPT; round++) load_round(round, kept[round][gate]);
    }

    // The vector is padded with zeros. Each thread of the team gets the same totals.
    DEVICE void multiply(const float* vector, float (&totals)[GATES]) {
        float sums[GATES][CHAINS] = {};
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            const Four terms = ((const Four*)vector)[round * Team::slices + team.slice];
#pragma unroll
            for (int gate = 0; gate < GATES; gate++) {
                Four factors;
                if (round < KEPT) factors = kept[round][gate];
                else factors = spilled_at(round, gate);
#pragma unroll
                for (int i = 0; i < 4; i++) sums[gate][i % CHAINS] += terms[i] * factors[i];
            }
        }
#pragma unroll
        for (int gate = 0; gate < GATES; gate++) {
            const float* own = sums[gate];
            if constexpr (CHAINS == 4) totals[gate] = (own[0] + own[1]) + (own[2] + own[3]);
            else totals[gate] = CHAINS == 2 ? own[0] + own[CHAINS - 1] : own[0];
#pragma unroll
            for (int distance = 1; distance < Team::slices; distance *= 2)
                totals[gate] += from_partner(totals[gate], distance);
        }
    }
};

// A thread's column of a sequence, from step to step.
template <class T> struct Cursor {
    using Stored = Either<is_same<T, bool>, uint8, T>;  // a feed may say true with any byte but zero
    int64 address;  // NVRTC 13.0 may never finish compiling a loop that carries pointers
    const int64 stride;

    DEVICE Cursor(T* base, Ints<3> strides, int64 step, int64 row, int own)
        : address(__cvta_generic_to_global(base + step * strides[0] + row * strides[1] + own * strides[2])),
          stride(strides[0] * sizeof(T)) {}

    DEVICE Stored& here() const { return *global_pointer<Stored>(address); }

    DEVICE void store(bool wanted, T x) {
        if (wanted) here() = x;
        address += stride;
    }
};

// It is loaded AHEAD steps at a time, while those before are computed.
template <class T, int AHEAD> struct Sequence : Cursor<T> {
    using Cursor<T>::Cursor;
    typename Cursor<T>::Stored present[AHEAD], coming[AHEAD];

    DEVICE void advance(int left) {
#pragma unroll
        for (int i = 0; i < AHEAD; i++, this->address += this->stride) {
            present[i] = coming[i];
            if (i < left) coming[i] = this->here();
        }
    }

    DEVICE T operator[](int i) const { return T(present[i]); }
};

// One that is the same in every step, such as a bias.
template <class T> struct Invariant : Cursor<T> {
    using Cursor<T>::Cursor;
    const T value = T(this->here());
    DEVICE void advance(int) {}
    DEVICE T operator[](int) const { return value; }
};

// A row's vectors. Two sets of PITCH floats take turns at being this step's and the previous step's.
template <int PITCH, int BLOCKS, int BLOCK> struct Row {
    int64 start;
    int steps;
    int side;  // 0 or PITCH

    DEVICE float* now() const { return dynamic_shared<float>() + side; }
    DEVICE float* previous() const { return dynamic_shared<float>() + (PITCH - side); }

    DEVICE void open(int place, int width, const float* state, int64 stride) {
        for (int i = threadIdx.x; i < width; i += BLOCK) previous()[place + i] = state[i * stride];
    }

    template <int AHEAD, class Step, class... Sequences> DEVICE void run(Step step, Sequences&... sequences) {
        (sequences.advance(steps), ...);
        Cluster<BLOCKS>::sync();
#pragma unroll 1
        for (int left = steps; left > 0; left -= AHEAD) {
            (sequences.advance(left - AHEAD), ...);
#pragma unroll
            for (int i = 0; i < AHEAD; i++) {
                if (i == left) break;
                step(i);
                side = PITCH - side;
            }
        }
    }
};

}  // namespace formula

// See `Stretch` in kernels/native/cell.py.
template <int PITCH, int BLOCKS, int BLOCK, class Cell>
DEVICE void row_loop(
    int64 steps, int64 most, const int64* start, int64* stop, bool* more, int64 rows, Cell cell
) {
    float* shared = dynamic_shared<float>();
    for (int i = threadIdx.x; i < 2 * PITCH; i += BLOCK) shared[i] = 0;
    const int64 first = start ? *start : 0, count = min(most, steps - first);
    cell(formula::Row<PITCH, BLOCKS, BLOCK>{first, int(count), 0}, shared, rows);
    if (start && blockIdx.x == 0 && threadIdx.x == 0) *stop = first + count, *more = first + count < steps;
}

// Tiles: the main loop of a product, and the two ways in which a block multiplies a slab.
//
// A tile is HEIGHT by WIDTH sums, of which a thread holds ROWS by COLUMNS: `sum(i, j)`, in `row(i)` and
// `column(j)`. Its columns come in runs of RUN neighbours. `Right` is the reader that it needs for b.
// `multiply` adds the product of a slab, and calls `meanwhile` where that costs the least time.
#pragma once
#include "matmul/slabs.cuh"
#include "matmul/wgmma.cuh"

// By the matrix units. A warp has all the columns of 16 rows in each of its BANDS.
template <class T, int HEIGHT_, int WIDTH_, int BLOCK_, int RUN_> struct MatrixTile {
    using Sum = float;
    static constexpr int HEIGHT = HEIGHT_, WIDTH = WIDTH_, BLOCK = BLOCK_, RUN = RUN_;
    static constexpr int BAND = 16 * BLOCK / WARP, BANDS = HEIGHT / BAND, STEPS = LINE_PACKS / 2;
    static constexpr int ROWS = 2 * BANDS, COLUMNS = WIDTH / 4;
    template <class Index, bool ALIGNED> using Right = Lines<T, Index, WIDTH, BLOCK, ALIGNED, RUN>;
    float sums[BANDS][WIDTH / 8][4];

    static DEVICE int row(int i) {
        return i / 2 * BAND + threadIdx.x / WARP * 16 + i % 2 * 8 + threadIdx.x % WARP / 4;
    }
    static DEVICE int column(int j) { return (j / RUN * 4 + threadIdx.x % 4) * RUN + j % RUN; }
    DEVICE float sum(int i, int j) const { return sums[i / 2][j / 2][i % 2 * 2 + j % 2]; }

    template <class Work> DEVICE void multiply(uint32 a, uint32 b, Work meanwhile) {
        uint32 lane = threadIdx.x % WARP, line = threadIdx.x / WARP * 16 + lane % 16;
        Words<4> left[STEPS][BANDS];
#pragma unroll
        for (int i = 0; i < STEPS * BANDS; i++) {
            Words<4>& words = left[i / BANDS][i % BANDS];
            uint32 band = a + i % BANDS * BAND * LINE_BYTES;
            words = load_matrices(band + swizzled(line, i / BANDS * 2 + lane / 16));
            if constexpr (is_same<T, float>)
#pragma unroll
                for (int k = 0; k < 4; k++) words[k] = to_tf32(__uint_as_float(words[k]));
        }
        if constexpr (HAS_WGMMA) by_warpgroups(left, b, meanwhile);
        else meanwhile(), by_warps(left, b);
    }

    template <class Work>
    DEVICE void by_warpgroups(Words<4> (&left)[STEPS][BANDS], uint32 b, Work meanwhile) {
        auto pin_all = [&] {
#pragma unroll
            for (int i = 0; i < STEPS * BANDS; i++) pin(left[i / BANDS][i % BANDS]);
#pragma unroll
            for (int band = 0; band < BANDS; band++) pin(sums[band]);
        };
        uint64 lines = describe_lines(b);
        pin_all();
        begin_wgmmas();
#pragma unroll
        for (int i = 0; i < STEPS * BANDS; i++)
            wgmma<T, WIDTH>(sums[i % BANDS], left[i / BANDS][i % BANDS], lines + i / BANDS * 2);
        commit_wgmmas();
        meanwhile();
        await_wgmmas();
        pin_all();
    }

    DEVICE void by_warps(const Words<4> (&left)[STEPS][BANDS], uint32 b) {
        uint32 lane = threadIdx.x % WARP, line = lane / 16 * 8 + lane % 8;
#pragma unroll
        for (int step = 0; step < STEPS; step++)
#pragma unroll
            for (int j = 0; j < WIDTH / 8; j += 2) {
                uint32 lines = b + j * 8 * LINE_BYTES;
                Words<4> right = load_matrices(lines + swizzled(line, 2 * step + lane / 8 % 2));
#pragma unroll
                for (int band = 0; band < BANDS; band++) {
                    mma<T>(sums[band][j], left[step][band], right[0], right[1]);
                    mma<T>(sums[band][j + 1], left[step][band], right[2], right[3]);
                }
            }
    }
};

// By ordinary arithmetic. Pairs of lanes read the same columns, and every other lane the same rows, which
// halves the time that shared memory takes.
template <class T, int HEIGHT_, int WIDTH_, int BLOCK_, int COLUMNS_> struct PlainTile {
    using Sum = Wide<T>;
    static constexpr int HEIGHT = HEIGHT_, WIDTH = WIDTH_, BLOCK = BLOCK_, COLUMNS = COLUMNS_, RUN = 4;
    static constexpr int ACROSS = WIDTH / COLUMNS, DOWN = BLOCK / ACROSS, ROWS = HEIGHT / DOWN;
    static constexpr int RUNS = COLUMNS / RUN;
    // Packs of terms in a pass of the loop, which is slower if it outgrows the instruction cache.
    static constexpr int UNROLLED = sizeof(T) != 4 || ROWS * COLUMNS > 64 ? 1 : 4;
    static_assert(DOWN % LINE_PACKS == 0);
    template <class Index, bool ALIGNED> using Right = Terms<T, Index, WIDTH, BLOCK, ALIGNED>;
    Sum sums[ROWS][COLUMNS];

    static DEVICE int row(int i) { return i * DOWN + threadIdx.x / (2 * ACROSS) * 2 + threadIdx.x % 2; }
    static DEVICE int column(int j) { return (j / RUN * ACROSS + threadIdx.x / 2 % ACROSS) * RUN + j % RUN; }
    // Adding zero frees the sums from the aligned registers of a store, whose banks clash with those of b.
    DEVICE Sum sum(int i, int j) const { return sums[i][j] + Sum(0); }

    template <class Work> DEVICE void multiply(uint32 a, uint32 b, Work meanwhile) {
        meanwhile();
        b += column(0) * sizeof(T);
#pragma unroll(UNROLLED)
        for (int pack = 0; pack < LINE_PACKS; pack++) {
            Pack<T, RUN> right[PACK<T>][RUNS];
#pragma unroll
            for (int i = 0; i < PACK<T> * RUNS; i++) {
                uint32 at = (pack * PACK<T> + i / RUNS) * WIDTH + i % RUNS * RUN * ACROSS;
                right[i / RUNS][i % RUNS] = shared_pack<RUN, T>(b + at * sizeof(T));
            }
#pragma unroll
            for (int i = 0; i < ROWS; i++) {
                auto left = shared_pack<PACK<T>, T>(a + swizzled(row(0), pack) + i * DOWN * LINE_BYTES);
#pragma unroll
                for (int term = 0; term < PACK<T>; term++)
#pragma unroll
                    for (int j = 0; j < COLUMNS; j++)
                        sums[i][j] += Sum(left[term]) * Sum(right[term][j / RUN][j % RUN]);
            }
        }
    }
};

// Computes tiles `first`, `first + step` and so on below `count`, each from `slabs` slabs, and gives each to
// `ending(number, tile)`. `seek(number)` points the readers at a tile, and returns the first of its slabs.
// The block's SHARED bytes hold a ring of slabs, whose copies run ahead, into the next tile too.
template <class Tile, int SHARED, class Left, class Right, class Seek, class Ending>
DEVICE void for_each_tile(
    Left& a, Right& b, int first, int step, int count, int slabs, Seek seek, Ending ending
) {
    constexpr uint32 LEFT = Tile::HEIGHT * LINE_BYTES, STAGE = LEFT + Tile::WIDTH * LINE_BYTES;
    constexpr uint32 ALIGNMENT = LINE_PACKS * LINE_BYTES, STAGES = (SHARED - ALIGNMENT) / STAGE;
    static_assert(STAGES >= 2);
    uint32 ring = (shared_address(dynamic_shared<uint8>()) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    auto after = [&](uint32 stage) { return stage == ring + (STAGES - 1) * STAGE ? ring : stage + STAGE; };

    int coming = first - step, slab = 0, left = 0;  // the tile that is being fetched, and its slabs
    uint32 filling = ring, using_ = ring;
    auto fetch = [&] {
        if (left == 0 && (coming += step) < count) slab = seek(coming), left = slabs;
        if (left > 0) {
            a.fetch(filling, slab), b.fetch(filling + LEFT, slab);
            slab++, left--, filling = after(filling);
        } else left = -1;
        commit_copies();
    };
#pragma unroll 1
    for (int i = 1; i < STAGES; i++) fetch();
    for (int number = first; number < count; number += step) {
        Tile tile{};
#pragma unroll 1
        for (int i = 0; i < slabs; i++, using_ = after(using_)) {
            await_copies<STAGES - 2>();
            publish_to_wgmma();
            __syncthreads();
            tile.multiply(using_, using_ + LEFT, fetch);
        }
        ending(number, tile);
    }
}

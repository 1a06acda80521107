// Scoring: a block's tiles of scores. It has one band of the queries and one part of the table, which is
// every `parts`-th strip of it, in order.
#pragma once
#include "matmul/tiles.cuh"

// A tile as queries by columns of the table. If it is SWAPPED, the table is the product's left operand.
template <class Tile_, bool SWAPPED_, int SHARED_, class Index_, bool ALIGNED_, int V> struct Scoring {
    using Tile = Tile_;
    using Index = Index_;
    static constexpr bool SWAPPED = SWAPPED_;
    static constexpr int BAND = SWAPPED ? Tile::WIDTH : Tile::HEIGHT;
    static constexpr int STRIP = SWAPPED ? Tile::HEIGHT : Tile::WIDTH;
    static constexpr int ROWS = SWAPPED ? Tile::COLUMNS : Tile::ROWS;
    static constexpr int COLUMNS = SWAPPED ? Tile::ROWS : Tile::COLUMNS;
    static_assert(COLUMNS <= 32);  // a word has a bit for each
    static DEVICE int row(int i) { return SWAPPED ? Tile::column(i) : Tile::row(i); }
    static DEVICE int column(int j) { return SWAPPED ? Tile::row(j) : Tile::column(j); }

    int rows, width;     // of all the scores
    int start, columns;  // of the stretch of the table that this launch has
    int packs, parts, top, part;
    Index query_pitch, table_pitch;

    DEVICE Scoring(Ints<9> n)
        : rows(n[0]), width(n[1]), start(n[2]), columns(n[3]), packs(n[4]), parts(n[5]),
          top(blockIdx.x % int(n[6]) * BAND), part(blockIdx.x / int(n[6])), query_pitch(n[7]),
          table_pitch(n[8]) {}

    DEVICE int strips() const { return (columns + STRIP - 1) / STRIP; }
    DEVICE int side_of(int strip) const { return min(strip, strips()) * STRIP; }

    // Of `count` strips that lie `apart`, gives this block's to `ending(number, its first column, tile)`.
    // A barrier comes before each.
    template <class T, class Ending>
    DEVICE void each_tile(const T* queries, const T* table, int count, int apart, Ending ending) const {
        Lines<T, Index, Tile::HEIGHT, Tile::BLOCK, ALIGNED_> left{
            SWAPPED ? table : queries, SWAPPED ? columns : rows, SWAPPED ? table_pitch : query_pitch, packs
        };
        typename Tile::template Right<Index, ALIGNED_> right{
            SWAPPED ? queries : table, SWAPPED ? rows : columns, SWAPPED ? query_pitch : table_pitch, packs
        };
        auto seek = [&](int number) {
            int side = side_of(number * apart);
            left.seek(SWAPPED ? side : top), right.seek(SWAPPED ? top : side);
            return 0;
        };
        auto end = [&](int number, const Tile& tile) { ending(number, side_of(number * apart), tile); };
        int slabs = (packs + LINE_PACKS - 1) / LINE_PACKS;
        for_each_tile<Tile, SHARED_>(left, right, part, parts, count, slabs, seek, end);
    }

    // Likewise, from sums that cuBLAS has stored.
    template <class Ending>
    DEVICE void each_tile(decltype(nullptr), const float* sums, int count, int apart, Ending ending) const {
        for (int number = part; number < count; number += parts) {
            Tile tile;
            int side = side_of(number * apart);
#pragma unroll
            for (int i = 0; i < ROWS; i++)
#pragma unroll
                for (int j = 0; j < COLUMNS; j += Tile::RUN) {
                    const float* run = sums + (min(top + row(i), rows - 1) * table_pitch + side + column(j));
                    Pack<float, Tile::RUN> pack = load<Tile::RUN>(run, columns - side - column(j));
#pragma unroll
                    for (int n = 0; n < Tile::RUN; n++) tile.sums[i][j + n] = pack[n];
                }
            __syncthreads();
            ending(number, side, tile);
        }
    }

    // The thread's scores in its i-th row. Those beyond an edge are anything.
    template <class Finish> DEVICE void score(
        float (&scores)[COLUMNS], const Tile& tile, int i, int side, const Finish& finish
    ) const {
#pragma unroll
        for (int j = 0; j < COLUMNS; j += V) {
            Pack<float, V> sums;
#pragma unroll
            for (int n = 0; n < V; n++) sums[n] = SWAPPED ? tile.sum(j + n, i) : tile.sum(i, j + n);
            int at = start + min(side + column(j), columns - V);
            auto finished = finish(sums, min(top + row(i), rows - 1), at, width, true);
#pragma unroll
            for (int n = 0; n < V; n++) scores[j + n] = finished[n];
        }
    }

    // A bit for each of the thread's columns that the table has.
    DEVICE uint32 inside(int side) const {
        if (side + STRIP <= columns) return ~0u;
        uint32 bits = 0;
#pragma unroll
        for (int j = 0; j < COLUMNS; j++) bits |= uint32(side + column(j) < columns) << j;
        return bits;
    }
};

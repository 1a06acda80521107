// Products and convolutions by tiles. The results are [rows, groups, columns], and are stored V at a time.
#pragma once
#include "fusion/formula.cuh"
#include "matmul/tiles.cuh"

// How tiles are numbered: by their share of the terms, their group, and then the bands of rows and the strips
// of columns. Whichever has the smaller operand changes fastest, so that the larger is read from memory once.
template <class Index> struct Grid {
    Index rows, columns;
    int tiles, shares;
    bool strips_first;
    Divisor inner, outer, groups;

    DEVICE Grid(Ints<11> n)
        : rows(n[0]), columns(n[1]), tiles(n[2]), shares(n[3]), strips_first(n[4]), inner(n[5], n[6]),
          outer(n[7], n[8]), groups(n[9], n[10]) {}

    struct Place {
        Index top, side;
        int group, share;
    };
    template <class Tile> DEVICE Place place(int number) const {
        Index fast = inner.peel(number), slow = outer.peel(number);
        int group = groups.peel(number);
        Index band = strips_first ? slow : fast, strip = strips_first ? fast : slow;
        return {band * Tile::HEIGHT, strip * Tile::WIDTH, group, number};
    }
};

// Where the terms are shared among tiles, `out` has the sums of one share after another.
template <int V, class Tile, class Place, class Out, class Index, class Finish> DEVICE void store_tile(
    const Tile& tile, const Place& place, Out* out, const Grid<Index>& grid, const Finish& finish
) {
    // Finishing many results before storing any lets the epilogue's loads overlap. A LONG one would then
    // outgrow the instruction cache, so it loops, and the rows that are left move up after each pass.
    constexpr int ROWS = Tile::ROWS, COLUMNS = Tile::COLUMNS, AT_ONCE = Finish::LONG ? 2 : ROWS;
    Pack<typename Tile::Sum, V> sums[ROWS][COLUMNS / V];
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; i++)
        sums[i / COLUMNS][i % COLUMNS / V][i % V] = tile.sum(i / COLUMNS, i % COLUMNS);
    Index pitch = grid.columns * Index(grid.groups.by), first = place.group * grid.columns;
#pragma unroll 1
    for (int done = 0; done < ROWS; done += AT_ONCE) {
        Pack<Out, V> results[AT_ONCE][COLUMNS / V];
#pragma unroll
        for (int j = 0; j < COLUMNS; j += V)
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                Index row = place.top + Tile::row(done + i), column = place.side + Tile::column(j);
                bool inside = row < grid.rows && column < grid.columns;
                row = min(row, grid.rows - 1), column = first + min(column, grid.columns - V);
                results[i][j / V] = finish(sums[i][j / V], row, column, pitch, inside);
            }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            Index row = place.top + Tile::row(done + i), column = place.side + Tile::column(0);
            Out* to = out + ((place.share * grid.rows + min(row, grid.rows - 1)) * pitch + first + column);
            auto store_row = [&](auto aligned) {
#pragma unroll
                for (int j = 0; j < COLUMNS; j += V)
                    if (int ahead = Tile::column(j) - Tile::column(0); column + ahead < grid.columns)
                        store(to + ahead, results[i][j / V], aligned);
            };
            if (row >= grid.rows) continue;
            if (is_aligned<V>(out)) store_row(Aligned<true>());
            else store_row(Aligned<false>());
        }
#pragma unroll
        for (int i = AT_ONCE; i < ROWS; i++)
#pragma unroll
            for (int j = 0; j < COLUMNS / V; j++) sums[i - AT_ONCE][j] = sums[i][j];
    }
}

template <class Tile, int SHARED, int V, class Left, class Right, class Index, class Out, class Finish>
DEVICE void store_tiles(Left& a, Right& b, Out* out, const Grid<Index>& grid, const Finish& finish) {
    int slabs = (a.packs - 1u) / (LINE_PACKS * grid.shares) + 1;
    auto seek = [&](int number) {
        auto [top, side, group, share] = grid.template place<Tile>(number);
        a.seek(top, group), b.seek(side, group);
        return share * slabs;
    };
    auto ending = [&](int number, const Tile& tile) {
        store_tile<V>(tile, grid.template place<Tile>(number), out, grid, finish);
    };
    for_each_tile<Tile, SHARED>(a, b, blockIdx.x, gridDim.x, grid.tiles, slabs, seek, ending);
}

template <class Tile, int SHARED, class Index, int V, bool ALIGNED, class T, class Out, class Finish>
DEVICE void multiply_tiles(
    const T* a, const T* b, Out* out, Grid<Index> grid, int packs, Index b_pitch, Index a_pitch, Finish finish
) {
    Lines<T, Index, Tile::HEIGHT, Tile::BLOCK, ALIGNED> left{a, grid.rows, a_pitch, packs};
    typename Tile::template Right<Index, ALIGNED> right{b, grid.columns, b_pitch, packs};
    store_tiles<Tile, SHARED, V>(left, right, out, grid, finish);
}

template <
    class Tile, int SHARED, class Index, int V, bool ALIGNED, int PADDED, class T, class Out, class Finish>
DEVICE void convolve_tiles(
    const T* x, const T* filter, Out* out, Grid<Index> grid, int packs, Index pitch, Sliding<Index> sliding,
    Divisor tap_packs, Divisor tap_columns, Divisor tap_rows, Ints<3> dilations, Finish finish
) {
    Patches<T, Index, Tile::HEIGHT, Tile::BLOCK, ALIGNED, PADDED> left{
        x, sliding, grid.rows, packs, tap_packs, tap_columns, tap_rows, dilations
    };
    typename Tile::template Right<Index, ALIGNED> right{filter, grid.columns, pitch, packs};
    store_tiles<Tile, SHARED, V>(left, right, out, grid, finish);
}

// Adds up what the tiles that shared the terms have left, always in the same order.
template <int V, class Sum, class Out, class Finish>
DEVICE void add_shares(const Sum* shares, Out* out, int packs, int count, Divisor row_packs, Finish finish) {
    for_each(packs, [&](int index) {
        Pack<Sum, V> sums{};
#pragma unroll 4
        for (int share = 0; share < count; share++) {
            Pack<Sum, V> part = pack_at<V>(shares + (share * packs + index) * V);
#pragma unroll
            for (int i = 0; i < V; i++) sums[i] += part[i];
        }
        int row = index, column = row_packs.peel(row) * V;
        store(out + index * V, finish(sums, row, column, int(row_packs.by) * V, true));
    });
}

// Converts a view into a dense array that may be larger, with zeros beyond its `extents`.
template <class Index, int RANK, class From, class T> DEVICE void pad_packs(
    const From* x, T* out, Index packs, Ints<2 * (RANK - 1)> divisors, Ints<RANK> extents, Ints<RANK> strides
) {
    for_each(packs, [&](Index index) {
        Index rest = index, offset = 0, first = 0;
        bool inside = true;
#pragma unroll
        for (int axis = RANK - 1; axis >= 0; axis--) {
            Index at = axis ? Divisor(divisors[2 * axis - 2], divisors[2 * axis - 1]).peel(rest) : rest;
            if (axis == RANK - 1) first = at *= PACK<T>;
            inside &= at < extents[axis];
            offset += at * Index(strides[axis]);
        }
        Pack<T, PACK<T>> pack{};
#pragma unroll
        for (int i = 0; i < PACK<T>; i++)
            if (inside && first + i < extents[RANK - 1])
                pack[i] = T(Wide<From>(x[offset + i * Index(strides[RANK - 1])]));
        pack_at<PACK<T>>(out + index * PACK<T>) = pack;
    });
}

// Gives each window along a row of `length` elements a pixel of its own, with the `taken` that it covers.
template <class Index, class From, class T> DEVICE void spread_windows(
    const From* x, T* out, Index packs, Divisor window_packs, Divisor windows, Index length, Index taken,
    Index stride, Index before
) {
    for_each(packs, [&](Index index) {
        Index row = index, first = window_packs.peel(row) * PACK<T>;
        Index at = windows.peel(row) * stride - before + first;
        Pack<T, PACK<T>> pack{};
#pragma unroll
        for (int i = 0; i < PACK<T>; i++)
            if (first + i < taken && at + i >= 0 && at + i < length)
                pack[i] = T(Wide<From>(x[row * length + at + i]));
        pack_at<PACK<T>>(out + index * PACK<T>) = pack;
    });
}

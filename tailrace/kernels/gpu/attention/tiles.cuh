// Tiles of queries, keys and values in shared memory, and how they get there.
#pragma once
#include "mma.cuh"
#include "warp.cuh"

template <class T, class From, int N> DEVICE Pack<T, N> rounded(const Pack<From, N>& x) {
    Pack<T, N> pack;
    if constexpr (is_half<T> && N > 1) {
        Words<N / 2> words;
#pragma unroll
        for (int i = 0; i < N / 2; i++) words[i] = to_halves<T>(x[2 * i], x[2 * i + 1]);
        memcpy(&pack, &words, sizeof pack);
    } else {
#pragma unroll
        for (int i = 0; i < N; i++) pack[i] = T(float(x[i]));
    }
    return pack;
}

template <class T> struct Rows {
    const T* base;
    int64 down, across;
    DEVICE Rows(const T* base, int64 down, int64 across) : base(base), down(down), across(across) {}
};

// One matrix of a batch. If it is JOINED, its rows from `seam` on are those of `later`. It is read in
// packs of PACK, which lie side by side if that is above 1. A FEED may turn out not to be aligned for them.
template <class T, int PACK, bool FEED, bool JOINED> struct Matrix {
    using Element = T;
    static constexpr int pack = PACK;
    Rows<T> rows, later;
    int64 seam;
    int width;

    DEVICE bool in_packs() const {
        return PACK > 1 && (!FEED || (is_aligned<PACK>(rows.base) && is_aligned<PACK>(later.base)));
    }

    // In row `row + skip`. Calls that differ only in `skip` share most of their arithmetic.
    DEVICE const T* at(int64 row, int skip, int column) const {
        if (JOINED && row + skip >= seam) return in(later, row - seam, skip, column);
        return in(rows, row, skip, column);
    }

    static DEVICE const T* in(const Rows<T>& x, int64 row, int skip, int column) {
        return x.base + (row * x.down + column * (PACK > 1 ? 1 : x.across)) + skip * x.down;
    }
};

// The same column of eight rows lies in different banks. For that, either each row is followed by 16 bytes,
// or the tile is SWIZZLED, which copies fill sooner: it is in panels of one LINE, whose packs change places.
template <class T, int HEIGHT, int WIDTH, bool SWIZZLED = false> struct alignas(16) Tile {
    static constexpr int PER = 16 / sizeof(T), LINE = WIDTH % (8 * PER) ? 4 * PER : 8 * PER;
    static constexpr int MOVED = SWIZZLED ? LINE - PER : 0;  // bits of an offset
    T elements[HEIGHT * (SWIZZLED ? WIDTH : WIDTH + PER)];

    static DEVICE int offset(uint32 row, uint32 column) {
        if (!SWIZZLED) return row * (WIDTH + PER) + column;
        return (column / LINE * HEIGHT + row) * LINE + (column % LINE ^ (row * LINE / 8 & MOVED));
    }

    // So many rows and columns on from an offset. They are constants, with no bit in common with its own.
    DEVICE T* after(int own, int rows, int columns) const {
        int step = offset(rows, columns);
        return (T*)elements + (own ^ (step & MOVED)) + (step & ~MOVED);
    }
    DEVICE T* at(int row, int column) const { return (T*)elements + offset(row, column); }

    // Starts to copy `rows` rows from `first` on, and zeros around them. Row r goes to `place(r)`,
    // which may only permute the bits of r.
    template <int BLOCK, class X, class Place>
    DEVICE void fill(const X& x, int64 first, int rows, Place place) {
        if (x.in_packs()) fill_in_packs<BLOCK, X::pack>(x, first, rows, place);
        else fill_singly<BLOCK>(x, first, rows, place);
    }

    // For the matrix units, which would cut the last bits off instead.
    template <int BLOCK> DEVICE void round_to_tf32() {
#pragma unroll
        for (uint32 first = 0; first < HEIGHT * WIDTH / 4; first += BLOCK) {
            uint32 i = first + threadIdx.x;
            if (first + BLOCK > HEIGHT * WIDTH / 4 && i >= HEIGHT * WIDTH / 4) break;
            auto& place = pack_at<4>(SWIZZLED ? elements + 4 * i : at(i % HEIGHT, i / HEIGHT * 4));
            Pack<float, 4> four = place;
#pragma unroll
            for (int j = 0; j < 4; j++) four[j] = __uint_as_float(to_tf32(four[j]));
            place = four;
        }
    }

private:
    template <int PACK, class Source> static DEVICE void copy(T* to, const Source* from, bool wanted) {
        if constexpr (is_same<Source, T> && PACK * sizeof(T) >= 4)
            copy_async<PACK * sizeof(T)>(shared_address(to), from, wanted);
        else {
            Pack<Source, PACK> given{};
            if (wanted) given = pack_at<PACK>(from);
            pack_at<PACK>(to) = rounded<T>(given);
        }
    }

    template <int BLOCK, int PACK, class X, class Place>
    DEVICE void fill_in_packs(const X& x, int64 first, int rows, Place place) {
        constexpr int PACKS = WIDTH / PACK;
        constexpr int LANES = PACKS > 16 ? 32 : PACKS > 8 ? 16 : PACKS > 4 ? 8 : PACKS > 2 ? 4 : 2;
        constexpr int DOWN = BLOCK / LANES, ACROSS = LANES * PACK;
        int row = threadIdx.x / LANES, column = threadIdx.x % LANES * PACK;
        int own = offset(place(row), column);
#pragma unroll
        for (int i = 0; i < HEIGHT; i += DOWN)
#pragma unroll
            for (int j = 0; j < WIDTH; j += ACROSS) {
                if (i + DOWN > HEIGHT && row + i >= HEIGHT) continue;
                if (j + ACROSS > WIDTH && column + j >= WIDTH) continue;
                bool wanted = row + i < rows && column + j < x.width;
                copy<PACK>(after(own, place(i), j), x.at(first + row, i, column) + j, wanted);
            }
    }

    // Neighbouring threads take whichever elements are neighbours in x.
    template <int BLOCK, class X, class Place>
    DEVICE void fill_singly(const X& x, int64 first, int rows, Place place) {
#pragma unroll 4
        for (uint32 i = threadIdx.x; i < HEIGHT * WIDTH; i += BLOCK) {
            bool upright = x.rows.down == 1;
            int row = upright ? i % HEIGHT : i / WIDTH, column = upright ? i / HEIGHT : i % WIDTH;
            copy<1>(at(place(row), column), x.at(first + row, 0, column), row < rows && column < x.width);
        }
    }
};

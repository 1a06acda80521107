// Slabs: the terms of a tile's operands that are multiplied between two barriers, on their way to shared
// memory. A reader is told where a tile lies with `seek`, and `fetch` starts to copy one slab of it.
// What lies beyond an edge is zero. Reading the last line again instead would take several times as long.
#pragma once
#include "mma.cuh"
#include "windows.cu"

// A row of a, or a column of b, is a line of eight packs. They are swizzled, so that one pack from each of
// eight lines covers all the banks.
constexpr int PACK_BYTES = VECTOR_BYTES, LINE_PACKS = 8, LINE_BYTES = PACK_BYTES * LINE_PACKS;
template <class T> constexpr int PACK = PACK_BYTES / sizeof(T);
DEVICE uint32 swizzled(uint32 line, uint32 pack) {
    return line * LINE_BYTES + (pack ^ line % LINE_PACKS) * PACK_BYTES;
}

template <int N, class T> DEVICE Pack<T, N>& shared_pack(uint32 address) {
    return pack_at<N>((T*)__cvta_shared_to_generic(address));
}

// Only the address of a feed is not known to be ALIGNED.
template <bool ALIGNED, class T> DEVICE void fetch_pack(uint32 address, const T* from, bool wanted) {
    if (ALIGNED || is_aligned<PACK<T>>(from)) copy_async(address, from, wanted);
    else shared_pack<PACK<T>, T>(address) = load<PACK<T>>(from, wanted ? PACK<T> : 0);
}

// A thread's part of a slab of LINES lines: the same pack of every STEP-th.
template <int LINES, int BLOCK> struct Share {
    static constexpr int STEP = BLOCK / LINE_PACKS, LOADS = LINES / STEP;
    static_assert(LINES % STEP == 0 && STEP % LINE_PACKS == 0);
    static DEVICE int line(int i) { return threadIdx.x / LINE_PACKS + i * STEP; }
    static DEVICE int pack(int slab) { return slab * LINE_PACKS + threadIdx.x % LINE_PACKS; }
    static DEVICE uint32 place(int i) { return swizzled(line(0), pack(0)) + i * STEP * LINE_BYTES; }
};

// Lines whose terms are neighbours.
// The matrix units give a thread pairs of columns that are eight apart. So the lines of b are dealt out in
// such an order that its results come in runs of RUN neighbours. A RUN of 2 leaves them as they are.
template <class T, class Index, int LINES, int BLOCK, bool ALIGNED, int RUN = 2> struct Lines {
    using Own = Share<LINES, BLOCK>;
    const T* x;
    Index count, pitch;  // of the lines in a group
    int packs;           // in each
    Index offset, room;  // of the thread's first line, and the lines from there to the edge

    static DEVICE int dealt(uint32 line) {  // it only moves bits, so it distributes over a thread's lines
        uint32 within = line % (4 * RUN);
        return line - within + within % 8 / 2 * RUN + within / 8 * 2 + within % 2;
    }

    DEVICE void seek(Index first, int group = 0) {
        first += dealt(Own::line(0));
        offset = (group * count + first) * pitch, room = count - first;
    }

    DEVICE void fetch(uint32 address, int slab) const {
        int pack = Own::pack(slab);
        const T* from = x + (offset + Index(pack) * PACK<T>);
        Index lines = pack < packs ? room : 0;
#pragma unroll
        for (int i = 0; i < Own::LOADS; i++) {
            int ahead = dealt(i * Own::STEP);
            fetch_pack<ALIGNED>(address + Own::place(i), from + ahead * pitch, ahead < lines);
        }
    }
};

// The patches of a convolution, as the rows of a matrix that is never written out. A pixel of a group has
// whole packs of channels. Only the axes among the bits of PADDED have windows that may leave the input.
template <class T, class Index, int LINES, int BLOCK, bool ALIGNED, int PADDED> struct Patches {
    using Own = Share<LINES, BLOCK>;
    const T* x;
    Sliding<Index> sliding;
    Index count;
    int packs;
    Divisor tap_packs, tap_columns, tap_rows;
    Ints<3> dilations;
    Corner<Index> corners[Own::LOADS];
    Index room;

    DEVICE void seek(Index first, int group) {
        room = count - first - Own::line(0);
        // The threads that share these lines each work out the corner of one.
        static_assert(Own::LOADS <= LINE_PACKS);
        Corner<Index> own = sliding.corner(min(first + Own::line(Own::pack(0)), count - 1));
        own.offset += group * Index(tap_packs.by) * PACK<T>;
#pragma unroll
        for (int i = 0; i < Own::LOADS; i++) {
            corners[i].offset = __shfl_sync(ALL_LANES, own.offset, i, LINE_PACKS);
#pragma unroll
            for (int axis = 0; axis < 3; axis++)
                if (PADDED >> axis & 1)
                    corners[i].at[axis] = __shfl_sync(ALL_LANES, own.at[axis], i, LINE_PACKS);
        }
    }

    DEVICE void fetch(uint32 address, int slab) const {
        int pack = Own::pack(slab), tap = min(pack, packs - 1), channel = tap_packs.peel(tap) * PACK<T>;
        Index shifts[3];
        shifts[2] = tap_columns.peel(tap) * Index(dilations[2]);
        shifts[1] = tap_rows.peel(tap) * Index(dilations[1]);
        shifts[0] = tap * Index(dilations[0]);
        Index pixel = (shifts[0] * sliding.extent(1) + shifts[1]) * sliding.extent(2) + shifts[2];
        Index offset = pixel * sliding.channels() + channel, lines = pack < packs ? room : 0;
#pragma unroll
        for (int i = 0; i < Own::LOADS; i++) {
            bool wanted = i * Own::STEP < lines;
#pragma unroll
            for (int axis = 0; axis < 3; axis++)
                if (PADDED >> axis & 1) wanted &= sliding.holds(axis, corners[i].at[axis] + shifts[axis]);
            fetch_pack<ALIGNED>(address + Own::place(i), x + (corners[i].offset + offset), wanted);
        }
    }
};

// A b whose columns are neighbours, and stay so in shared memory. A group has whole packs of them.
template <class T, class Index, int WIDTH, int BLOCK, bool ALIGNED> struct Terms {
    static constexpr int ACROSS = WIDTH / PACK<T>, STEP = BLOCK / ACROSS, DEPTH = LINE_PACKS * PACK<T>;
    static_assert(BLOCK % ACROSS == 0 && DEPTH % STEP == 0);
    const T* x;
    Index count, pitch;  // of the columns in a group, and from term to term
    int packs;           // of terms
    Index offset, terms;  // of the thread's pack of columns

    DEVICE void seek(Index first, int group = 0) {
        first += threadIdx.x % ACROSS * PACK<T>;
        offset = group * ((count + PACK<T> - 1) / PACK<T> * PACK<T>) + first;
        terms = first < count ? Index(packs) * PACK<T> : 0;
    }

    DEVICE void fetch(uint32 address, int slab) const {
        Index term = Index(slab) * DEPTH + threadIdx.x / ACROSS;
        const T* from = x + (term * pitch + offset);
#pragma unroll
        for (int i = 0; i < DEPTH; i += STEP)
            fetch_pack<ALIGNED>(
                address + (threadIdx.x + i * ACROSS) * PACK_BYTES, from + i * pitch, i < terms - term
            );
    }
};

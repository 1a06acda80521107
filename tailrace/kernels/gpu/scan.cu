// Scans along the middle of [outer, n, inner] in one pass, combining in an order that timing cannot change.
// A line is one index of [outer, n]. A block takes a tile of neighbouring lines, COLUMNS wide.
// Its threads form slots, with one thread for each column.
#pragma once
#include "common.cuh"

template <class T> constexpr bool is_complex = is_same<T, complex64> || is_same<T, complex128>;

// What a sum or a product is kept in. Unsigned integers wrap round without undefined behaviour.
template <class T> using Exact =
    Either<is_complex<T>, complex128, Either<is_float<T>, double, Either<sizeof(T) == 8, uint64, uint32>>>;

template <class To, class From> DEVICE To converted(From x) {
    if constexpr (is_complex<From>) return {decltype(To::real)(x.real), decltype(To::real)(x.imag)};
    else return To(Wide<To>(Wide<From>(x)));
}

template <class T> struct Sum {
    using Total = Either<is_half<T>, float, Exact<T>>;
    static DEVICE Total start() { return {}; }
    static DEVICE Total combine(Total a, Total b) {
        if constexpr (is_complex<T>) return {a.real + b.real, a.imag + b.imag};
        else return a + b;
    }
};

template <class T> struct Prod {
    using Total = Exact<T>;
    static DEVICE Total start() { return {1}; }
    static DEVICE Total combine(Total a, Total b) {
        if constexpr (is_complex<T>)
            return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
        else return a * b;
    }
};

template <class T> struct LogSumExp {
    using Total = Wide<T>;
    static DEVICE Total start() { return __uint_as_float(0xff800000); }
    static DEVICE Total combine(Total a, Total b) {
        Total gap = a == b ? 0 : a > b ? b - a : a - b;  // two infinities have no difference
        return (a > b ? a : b) + log1p(exp(gap));
    }
};

// A total that one block leaves for others. Each word carries its own mark, so no fence is needed.
template <class Total> struct Posted {
    static constexpr int WORDS = sizeof(Total) / 4;
    volatile uint64 words[WORDS];

    DEVICE void post(Total total) {
        uint32 parts[WORDS];
        memcpy(parts, &total, sizeof total);
#pragma unroll
        for (int i = 0; i < WORDS; i++) words[i] = 1ull << 32 | parts[i];
    }

    // Blocks start in order, so the one that is waited for is already running.
    DEVICE Total await() const {
        uint32 parts[WORDS], marked = 0;
        while (marked < WORDS) {
            marked = 0;
#pragma unroll
            for (int i = 0; i < WORDS; i++) {
                uint64 word = words[i];
                parts[i] = word, marked += word >> 32;
            }
        }
        Total total;
        memcpy(&total, parts, sizeof total);
        return total;
    }
};

// A row's tiles post their totals in a fixed tree, where the last of RADIX siblings posts the total of
// them all a level higher. What precedes a tile is then the earlier siblings on each level of its path.
template <class Op, int COLUMNS, uint32 RADIX> struct Tree {
    using Total = typename Op::Total;
    Posted<Total>* level;
    uint32 node, nodes;

    DEVICE void climb() {
        level += int64(nodes) * COLUMNS, node /= RADIX, nodes = (nodes + RADIX - 1) / RADIX;
    }

    // The total of the earlier siblings on this level, or on all from here up, which are awaited at once.
    DEVICE Total earlier(bool all_levels, Total* shared) const {
        constexpr int SLOTS = THREADS / COLUMNS;
        int slot = threadIdx.x / COLUMNS, column = threadIdx.x % COLUMNS, count = 0;
        for (uint32 path = node; path; path = all_levels ? path / RADIX : 0) count += path % RADIX;
        Total total = Op::start();
        for (int i = slot; i < count; i += SLOTS) {
            Tree tree = *this;
            uint32 back = i;
            for (; back >= tree.node % RADIX; tree.climb()) back -= tree.node % RADIX;
            total = Op::combine(tree.level[int64(tree.node - 1 - back) * COLUMNS + column].await(), total);
        }
        shared[threadIdx.x] = total;
        __syncthreads();
        if (slot == 0) {
            for (int i = 1; i < min(count, SLOTS); i++)
                total = Op::combine(shared[i * COLUMNS + column], total);
            shared[THREADS + column] = total;
        }
        __syncthreads();
        return shared[THREADS + column];
    }

    // A total is posted before any wait on its own level, so no chain of waits outgrows the tree's height.
    DEVICE Total look_back(Total own, Total* shared) {
        Total before = Op::start();
        for (; nodes > 1; climb()) {
            if (threadIdx.x < COLUMNS)
                level[int64(node) * COLUMNS + threadIdx.x].post(Op::combine(before, own));
            if (node % RADIX != RADIX - 1) break;
            before = Op::combine(earlier(false, shared), before);
        }
        return Op::combine(earlier(true, shared), before);
    }
};

// A tile holds whole rows, `span` lines of them, or with CHAINED is one of a row's `tiles`. It passes
// through shared memory, so that a thread can take ITEMS lines in a row while its warp moves neighbouring
// addresses. ITEMS is odd, which keeps threads on different banks. For `doubts`, see `multiply_in_order`.
template <class T, class Op, int COLUMNS, int ITEMS, int RADIX, bool CHAINED, bool EXCLUSIVE>
DEVICE void scan_tiles(
    const T* x, T* out, uint64* trees, uint64* doubts, Ints<3> shape, bool reverse, int64 span, uint32 tiles,
    int64 tree_size
) {
    using Total = typename Op::Total;
    __shared__ T tile[THREADS * ITEMS];
    __shared__ Total totals[2 * THREADS];
    int64 n = shape[1], inner = shape[2], lines = shape[0] * n;
    constexpr int SLOTS = THREADS / COLUMNS, BLOCK = SLOTS * COLUMNS, LINES = SLOTS * ITEMS;
    int thread = threadIdx.x, slot = threadIdx.x / COLUMNS, column = threadIdx.x % COLUMNS;
    uint32 strips = (inner + COLUMNS - 1) / COLUMNS, strip = blockIdx.x % strips;
    uint32 index = blockIdx.x / strips % tiles, chunk = blockIdx.x / strips / tiles;
    int64 skipped = int64(index) * LINES, first = chunk * span + skipped;
    int64 across = int64(strip) * COLUMNS + column;
    int count = across < inner ? min(int64(LINES), min(span - skipped, lines - first)) : 0;
    int64 start = (reverse ? lines - 1 - first - slot : first + slot) * inner + across;
    // In bytes. Counted in elements, the compiler would keep each load's offset for its store, and spill.
    int64 step = (reverse ? -inner : inner) * SLOTS * sizeof(T);
    int moved = (count - slot + SLOTS - 1) / SLOTS;
    x += start, out += start;

    T items[ITEMS] = {};
#pragma unroll
    for (int i = 0; i < ITEMS; i++, x = (const T*)((const uint8*)x + step))
        if (i < moved) items[i] = *x;
#pragma unroll
    for (int i = 0; i < ITEMS; i++) tile[i * BLOCK + thread] = items[i];
    __syncthreads();

    T* own = tile + slot * ITEMS * COLUMNS + column;
    int period = CHAINED ? LINES : n;
    int first_head = CHAINED ? ITEMS : (period - slot * ITEMS % period) % period;
    auto walk = [&](Total total, auto visit) {
        int head = first_head;  // where the next row starts
#pragma unroll
        for (int i = 0; i < ITEMS; i++) items[i] = own[i * COLUMNS];
#pragma unroll
        for (int i = 0; i < ITEMS; i++) {
            if (!CHAINED && i == head) total = Op::start(), head += period;
            Total before = total;
            total = Op::combine(total, converted<Total>(items[i]));
            visit(i, before, total);
        }
        return total;
    };
    Total total = walk(Op::start(), [](int, Total, Total) {});

    // Each slot gathers the totals of the earlier slots that share its last row, in doubling steps.
    int reach = slot - (slot * ITEMS + ITEMS - 1) / period * period / ITEMS;
    Total* gathered = totals;
    for (int distance = 1;; distance *= 2) {
        gathered[thread] = total;
        __syncthreads();
        if (distance >= min(SLOTS, period / ITEMS + 2)) break;
        if (distance <= reach) total = Op::combine(gathered[thread - distance * COLUMNS], total);
        gathered = gathered == totals ? totals + THREADS : totals;
    }
    Total carried = slot ? gathered[thread - COLUMNS] : Op::start();
    if constexpr (CHAINED) {
        total = gathered[BLOCK - COLUMNS + column];
        __syncthreads();
        auto* leaves = (Posted<Total>*)trees + (int64(chunk) * strips + strip) * tree_size;
        Tree<Op, COLUMNS, RADIX> tree{leaves, index, tiles};
        carried = Op::combine(tree.look_back(total, totals), carried);
    }

    walk(carried, [&](int i, Total before, Total after) {
        own[i * COLUMNS] = converted<T>(EXCLUSIVE ? before : after);
        if constexpr (is_float<T> && is_same<Op, Prod<T>>) {
            Wide<T> was = before, is = after;
            bool overflows = !isfinite(is) && (i == 0 || isfinite(was)), recovers = was == 0 && is != 0;
            if (int64 line = first + slot * ITEMS + i; (overflows || recovers) && line < first + count)
                atomicMax(doubts + line / n * inner + across, uint64(overflows ? n : line % n + 1));
        }
    });
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ITEMS; i++, out = (T*)((uint8*)out + step))
        if (i < moved) *out = tile[i * BLOCK + thread];
}

// A product that has overflowed or underflowed stays so in TensorFlow, which no other grouping of the
// factors reproduces. So a thread goes through each row that `scan_tiles` has doubts about: as far as
// they reach, and on until both agree on zero. Without `doubts` it computes every row.
template <class T> DEVICE void multiply_in_order(
    const T* x, T* out, const uint64* doubts, Ints<3> shape, bool reverse, bool exclusive
) {
    int64 n = shape[1], inner = shape[2], lines = shape[0] * n;
    for_each(shape[0] * inner, [&](int64 row) {
        int64 doubted = doubts ? doubts[row] : n, first = row / inner * n;
        Wide<T> product = 1;
        for (int64 i = 0; doubted && i < n; i++) {
            int64 at = (reverse ? lines - 1 - first - i : first + i) * inner + row % inner;
            // A float16 zero may hide a product that is not.
            if (!is_same<T, float16> && i > doubted && product == 0 && Wide<T>(out[at]) == 0) break;
            Wide<T> before = product;
            product *= Wide<T>(x[at]);
            out[at] = T(exclusive ? before : product);
        }
    });
}

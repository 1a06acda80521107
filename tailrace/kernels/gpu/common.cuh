// What every kernel may use. Element types have NumPy's names, and constants.py defines WARP and the like.
#pragma once
#include "ptx.cuh"

#define DEVICE __device__ __forceinline__

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned int;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;

// The halves only store: they convert to float by themselves, and from it on request.
struct float16 {
    uint16 bits;
    float16() = default;
    DEVICE explicit float16(float x) : bits(float_to_half(x)) {}
    DEVICE operator float() const { return half_to_float(bits); }
};

struct bfloat16 {
    uint16 bits;
    bfloat16() = default;
    DEVICE explicit bfloat16(float x) {
        uint32 all = __float_as_uint(x);
        bits = x != x ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16;  // to nearest, ties to even
    }
    DEVICE operator float() const { return __uint_as_float(uint32(bits) << 16); }
};

template <class T> struct alignas(2 * sizeof(T)) Complex { T real, imag; };
using complex64 = Complex<float>;
using complex128 = Complex<double>;

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_half = is_same<T, float16> || is_same<T, bfloat16>;
template <class T> constexpr bool is_float = is_half<T> || is_same<T, float> || is_same<T, double>;
template <class T> constexpr bool is_signed =
    is_same<T, int8> || is_same<T, int16> || is_same<T, int32> || is_same<T, int64>;

template <bool first, class A, class B> struct Choice { using type = A; };
template <class A, class B> struct Choice<false, A, B> { using type = B; };
template <bool first, class A, class B> using Either = typename Choice<first, A, B>::type;

// The type in which arithmetic on T is carried out.
template <class T> using Wide = Either<is_half<T>, float, T>;

// A tuple of integers among a launch's arguments.
template <int N> struct Ints {
    int64 at[N ? N : 1];
    DEVICE int64 operator[](int i) const { return at[i]; }
};

// Divides by multiplying, where the dividend is an int32 that is not negative. See `divisor` in grids.py.
struct Divisor {
    int64 by;
    uint64 inverse;
    DEVICE Divisor(int64 by, int64 below) : by(by), inverse(uint64(below) + 1) {}
    DEVICE Divisor(Ints<2> pair) : Divisor(pair[0], pair[1]) {}
#ifdef FIXED_SIZES
    DEVICE int32 quotient(int32 n) const { return uint32(n) / uint32(by); }  // the compiler knows better ways
#else
    DEVICE int32 quotient(int32 n) const { return __umul64hi(inverse, uint32(n) * 2u); }
#endif
    DEVICE int64 quotient(int64 n) const { return uint64(n) / uint64(by); }

    // Returns the remainder, and leaves the quotient in n.
    template <class Index> DEVICE Index peel(Index& n) const {
        Index whole = n;
        n = quotient(whole);
        return whole - n * Index(by);
    }
};

// N neighbouring elements, which move in one instruction if they are aligned.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T at[N];
    DEVICE T& operator[](int i) { return at[i]; }
    DEVICE const T& operator[](int i) const { return at[i]; }
};

template <int N, class T> DEVICE bool is_aligned(const T* p) {
    return low_bits(p) % alignof(Pack<T, N>) == 0;
}

// The first `count` elements from any address. The others are zero.
// Never choose between structs, such as halves, with ?:. NVRTC 12.8 to 13.0 may then loop for ever.
template <int N, class T> DEVICE Pack<T, N> load(const T* p, int count = N) {
    if (N == 1 || (count >= N && is_aligned<N>(p))) return *(const Pack<T, N>*)p;
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; i++) {
        if (i < count) pack[i] = p[i];
        else pack[i] = T();
    }
    return pack;
}

// A whole pack, for a caller that has tested the address.
template <bool ALIGNED> struct Aligned {};
template <int N, class T, bool ALIGNED> DEVICE Pack<T, N> load(const T* p, Aligned<ALIGNED>) {
    if constexpr (ALIGNED) return *(const Pack<T, N>*)p;
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; i++) pack[i] = p[i];
    return pack;
}

template <int N, class T, bool ALIGNED> DEVICE void store(T* p, const Pack<T, N>& pack, Aligned<ALIGNED>) {
    if constexpr (ALIGNED) *(Pack<T, N>*)p = pack;
    else
#pragma unroll
        for (int i = 0; i < N; i++) p[i] = pack[i];
}

template <int N, class T> DEVICE void store(T* p, const Pack<T, N>& pack, int count = N) {
    if (N == 1 || (count >= N && is_aligned<N>(p))) {
        *(Pack<T, N>*)p = pack;
        return;
    }
#pragma unroll
    for (int i = 0; i < N; i++)
        if (i < count) p[i] = pack[i];
}

// A kernel that takes its place from these, and strides over its work, can be stitched into one block.
#ifdef STITCHED
constexpr bool ONE_BLOCK = true;
DEVICE uint32 block_index() { return 0; }
DEVICE uint32 block_count() { return 1; }
#else
constexpr bool ONE_BLOCK = false;
DEVICE uint32 block_index() { return blockIdx.x; }
DEVICE uint32 block_count() { return gridDim.x; }
#endif

// Shared memory that the stitched parts of a kernel take turns with. Each ends its use with a barrier.
constexpr int BLOCK_SCRATCH_BYTES = 16 << 10;
DEVICE uint8* block_scratch() {
    __shared__ __align__(16) uint8 bytes[BLOCK_SCRATCH_BYTES];
    return bytes;
}

template <class Index, class Body> DEVICE void for_each(Index count, Body body) {
    using Unsigned = Either<sizeof(Index) == 4, uint32, uint64>;  // the last step may pass the largest Index
    Unsigned step = Unsigned(block_count()) * THREADS;
#pragma unroll 1
    for (Unsigned first = Unsigned(block_index()) * THREADS; first < Unsigned(count); first += step)
        if (first + threadIdx.x < Unsigned(count)) body(Index(first + threadIdx.x));
}

// Hopper's matrix instruction, which the four warps of a warpgroup start together and wait for later.
// Each warp's fragments of a and of the sums are those of mma.cuh. b stays in shared memory.
#pragma once
#include "mma.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool HAS_WGMMA = true;
#else
constexpr bool HAS_WGMMA = false;
#endif

// Names a b whose columns are lines of 128 bytes, swizzled, in groups of eight.
DEVICE uint64 describe_lines(uint32 address) {
    constexpr uint64 SWIZZLED = 1ull << 62, NEXT_GROUP = 1024ull / 16 << 32, UNUSED_STRIDE = 1 << 16;
    return SWIZZLED | NEXT_GROUP | UNUSED_STRIDE | address / 16;
}

#define SUMS_4(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 1), SUMS_4(i + 2), SUMS_4(i + 3)
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_48 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_64 NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA_OF(KINDS, FLAGS, N, OPERANDS, ...)                                       \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N KINDS " " OPERANDS FLAGS ";" \
                 : __VA_ARGS__                                                         \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define WGMMA(...)                                                                              \
    if constexpr (is_same<T, float>) WGMMA_OF("k8.f32.tf32.tf32", ", 1, 1, 1", __VA_ARGS__);    \
    else if constexpr (is_same<T, float16>) WGMMA_OF("k16.f32.f16.f16", ", 1, 1, 1, 0", __VA_ARGS__); \
    else WGMMA_OF("k16.f32.bf16.bf16", ", 1, 1, 1, 0", __VA_ARGS__)

// Starts sums += a b, for N columns.
template <class T, int N> DEVICE void wgmma(float (&sums)[N / 8][4], const Words<4>& a, uint64 b) {
    if constexpr (N == 32) {
        WGMMA(32, "{" NAMES_16 "}, {%16, %17, %18, %19}, %20", SUMS_16(0));
    } else if constexpr (N == 64) {
        WGMMA(64, "{" NAMES_32 "}, {%32, %33, %34, %35}, %36", SUMS_16(0), SUMS_16(4));
    } else if constexpr (N == 96) {
        WGMMA(96, "{" NAMES_48 "}, {%48, %49, %50, %51}, %52", SUMS_16(0), SUMS_16(4), SUMS_16(8));
    } else {
        static_assert(N == 128);
        WGMMA(
            128, "{" NAMES_64 "}, {%64, %65, %66, %67}, %68", SUMS_16(0), SUMS_16(4), SUMS_16(8), SUMS_16(12)
        );
    }
}

// After a thread's writes to shared memory, and before the barrier beyond which wgmma reads them.
DEVICE void publish_to_wgmma() {
    if constexpr (HAS_WGMMA) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Keeps the compiler from moving other work on these registers past this point.
template <int N> DEVICE void pin(float (&sums)[N][4]) {
#pragma unroll
    for (int i = 0; i < N; i++) asm volatile("" : SUMS_4(i) :: "memory");
}
DEVICE void pin(Words<4>& a) { asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]) :: "memory"); }

DEVICE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
DEVICE void await_wgmmas() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

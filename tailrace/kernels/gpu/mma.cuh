// The matrix instructions of a warp, and the copies that feed them. The instructions need Ampere.
//
// A fragment is the words that one lane holds of a matrix. A word is two halves, or one float that counts
// as tf32. With `row = lane / 4` and `word = lane % 4`, and each row's terms counted in words:
//
//   a, 16 rows by 8 words       (row, word), (row + 8, word), (row, word + 4), (row + 8, word + 4)
//   b, 8 columns by 8 words     (column `row`, word), (column `row`, word + 4)
//   sums, 16 rows by 8 columns  (row, 2 word), (row, 2 word + 1), (row + 8, 2 word), (row + 8, 2 word + 1)
#pragma once
#include "common.cuh"

constexpr bool HAS_MMA = __CUDA_ARCH__ >= 800;

template <int N> using Words = Pack<uint32, N>;
template <class T> constexpr int MMA_TERMS = 32 / sizeof(T);

#define MMA(KINDS)                                                                                        \
    asm("mma.sync.aligned." KINDS ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                      \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// sums += a b. The last 13 bits of a float are ignored, so round it with `to_tf32` first.
template <class T> DEVICE void mma(float (&sums)[4], const Words<4>& a, uint32 b0, uint32 b1) {
    if constexpr (is_same<T, float16>) MMA("m16n8k16.row.col.f32.f16.f16");
    else if constexpr (is_same<T, bfloat16>) MMA("m16n8k16.row.col.f32.bf16.bf16");
    else MMA("m16n8k8.row.col.f32.tf32.tf32");
    // Without a use right here, the four may leave a loop as one struct, on which NVRTC 13.0 loops for ever.
#pragma unroll
    for (int i = 0; i < 4; i++) asm volatile("" : "+f"(sums[i]));
}
#undef MMA

DEVICE uint32 to_tf32(float x) {
    uint32 word;
    if constexpr (__CUDA_ARCH__ >= 900) asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(word) : "f"(x));  // quicker
    else asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(x));
    return word;
}

// Two floats, rounded to the halves of one word.
template <class T> DEVICE uint32 to_halves(float first, float second) {
    uint32 word;
    if constexpr (!HAS_MMA) word = T(first).bits | uint32(T(second).bits) << 16;
    else if constexpr (is_same<T, float16>)
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
    return word;
}

DEVICE uint32 shared_address(const void* p) { return __cvta_generic_to_shared(p); }

// Four matrices of 8 rows by 16 bytes, from shared memory. Lane 8 i + r says where row r of matrix i lies,
// and each lane gets its (row, word) of each. Only halves can be TRANSPOSED.
template <bool TRANSPOSED = false> DEVICE Words<4> load_matrices(uint32 address) {
    Words<4> w;
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "r"(address) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "r"(address) : "memory");
#pragma unroll
    for (int i = 0; i < 4; i++) asm volatile("" : "+r"(w[i]));  // as in `mma`
    return w;
}

// Starts to copy 4, 8 or 16 aligned bytes from global to shared memory. Unless they are `wanted`, it reads
// nothing and writes zeros. Before Ampere, the copy is done at once.
template <int BYTES = 16> DEVICE void copy_async(uint32 address, const void* from, bool wanted = true) {
    if constexpr (!HAS_MMA) {
        Words<BYTES / 4> words{};
        if (wanted) words = *(const Words<BYTES / 4>*)from;
        *(Words<BYTES / 4>*)__cvta_shared_to_generic(address) = words;
    } else if constexpr (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :: "r"(address), "l"(__cvta_generic_to_global(from)), "r"(wanted ? 16 : 0) : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                     :: "r"(address), "l"(__cvta_generic_to_global(from)), "n"(BYTES), "r"(wanted ? BYTES : 0)
                     : "memory");
}

// Makes a group of the copies that this thread has started since the last one.
DEVICE void commit_copies() {
    if constexpr (HAS_MMA) asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all but the newest PENDING of this thread's groups. Other threads see them after a barrier.
template <int PENDING = 0> DEVICE void await_copies() {
    if constexpr (HAS_MMA) asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}

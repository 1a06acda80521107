// The instructions that C++ has no name for. CUDA's own headers take a second to compile.
#pragma once

__device__ __forceinline__ float half_to_float(unsigned short bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

__device__ __forceinline__ unsigned short float_to_half(float x) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

// To two units in the last place, and zero in place of a subnormal.
__device__ __forceinline__ float quick_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ __forceinline__ long long nanoseconds() {
    long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// From Hopper on, a kernel may be started while the one before still runs, which hides the launch.
// This waits until that one has finished and its writes can be seen, and lets the next be started.
// No kernel may use __ldg or __restrict__: the compiler is free to move such loads above the wait.
__device__ __forceinline__ void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The threads of a grid of one axis share the work of asking for these bytes to be brought into the L2 cache.
__device__ __forceinline__ void prefetch(const unsigned char* bytes, long long count) {
    constexpr int LINE = 128;
    long long step = (long long)gridDim.x * blockDim.x * LINE;
    for (long long at = ((long long)blockIdx.x * blockDim.x + threadIdx.x) * LINE; at < count; at += step)
        asm volatile("prefetch.global.L2 [%0];" :: "l"(__cvta_generic_to_global(bytes + at)));
}

// The lanes of the warp whose x is zero, if this lane's is, and otherwise the rest. In C++ it takes longer.
__device__ __forceinline__ unsigned lanes_agreeing(unsigned x) {
    unsigned lanes;
    asm volatile("{ .reg .pred set; setp.ne.u32 set, %1, 0;"
                 "vote.sync.ballot.b32 %0, set, 0xffffffff; @!set not.b32 %0, %0; }"
                 : "=r"(lanes)
                 : "r"(x));
    return lanes;
}

// Without this, an address that arrives as an integer gets the slower loads that serve any memory.
template <class T> __device__ __forceinline__ T* global_pointer(long long address) {
    return (T*)__cvta_global_to_generic(address);
}

// The same global address, which the compiler must now keep instead of working it out anew at each use.
template <class T> __device__ __forceinline__ T* computed_once(T* p) {
    long long address = __cvta_generic_to_global(p);
    asm("" : "+l"(address));
    return global_pointer<T>(address);
}

// Of an address, in a form whose alignment the compiler can work out in shared memory too.
__device__ __forceinline__ unsigned low_bits(const void* p) {
    return __isShared(p) ? __cvta_generic_to_shared(p) : (unsigned long long)p;
}

template <class T> __device__ __forceinline__ T* dynamic_shared() {
    extern __shared__ __align__(16) unsigned char dynamic_shared_bytes[];
    return (T*)dynamic_shared_bytes;
}

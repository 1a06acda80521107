// Steers loops and branches, and ends loops after a fault or on the host's request.
#pragma once
#include "runtime/frame.cuh"

extern "C" __device__ void cudaGraphSetConditional(uint64 handle, uint32 value);

constexpr int64 POLL_NANOSECONDS = 2000000;  // asking the host takes microseconds
constexpr uint32 POLL_ITERATIONS = 256;      // of a loop within a kernel, where even the frame is far away

DEVICE bool is_set(const bool* flag) { return *(const uint8*)flag != 0; }

DEVICE bool halted(Frame* frame) {
    volatile Frame* shared = frame;
    int64 now = nanoseconds();
    if (uint64(now - shared->polled) > POLL_NANOSECONDS) {
        shared->polled = now;
        if (frame->status->stop) shared->halted = 1;
    }
    return shared->halted;
}

template <bool IN_GRAPH> DEVICE void choose(Frame* frame, uint64 handle, uint32 choice) {
    if constexpr (IN_GRAPH) cudaGraphSetConditional(handle, choice);
    else frame->status->choice = choice;
}

template <bool IN_GRAPH> DEVICE void steer_loop(Frame* frame, uint64 handle, const bool* flag) {
    if (threadIdx.x == 0) choose<IN_GRAPH>(frame, handle, is_set(flag) & !halted(frame));
}

template <bool IN_GRAPH> DEVICE void steer_branch(Frame* frame, uint64 handle, const int32* index) {
    if (threadIdx.x == 0) choose<IN_GRAPH>(frame, handle, *index);
}

// Within one kernel. These are barriers, and only the first thread reads, so that what it alone has
// just written needs no barrier before.
struct Steering {
    Frame* frame;
    uint32 iterations;
    bool stopped;

    DEVICE bool goes_on(const bool* flag) {
        if (threadIdx.x == 0 && ++iterations % POLL_ITERATIONS == 0) stopped = halted(frame);
        return __syncthreads_or(threadIdx.x == 0 && is_set(flag) && !stopped);
    }

    DEVICE bool takes(const int32* index, int32 arm) {
        return __syncthreads_or(threadIdx.x == 0 && *index == arm);
    }
};

// A size of so many STEPs. Clipping it changes nothing, but tells the compiler its range.
template <int LEAST, int MOST, int STEP> DEVICE int64 within(int64 steps) {
    return min(max(int(steps), LEAST), MOST) * STEP;
}

DEVICE uint8* aligned(uint8* storage) { return (uint8*)__builtin_assume_aligned(storage, 16); }
DEVICE uint8* mirrors() { return aligned(dynamic_shared<uint8>()); }

DEVICE void move_bytes(uint8* target, const uint8* source, int bytes) {
    for_each(bytes / 16, [&](int i) { ((Pack<uint32, 4>*)target)[i] = ((const Pack<uint32, 4>*)source)[i]; });
    for_each(bytes % 16, [&](int i) { target[bytes / 16 * 16 + i] = source[bytes / 16 * 16 + i]; });
}

// Launches may see the same bytes as different types, which the compiler would feel free to reorder.
DEVICE void keep_order() { asm volatile("" ::: "memory"); }

template <int N> DEVICE void place_slots(Frame* frame, int first, Ints<N> addresses) {
    int64* slots = frame->slots + first;
#pragma unroll
    for (int i = 0; i < N; i++) slots[i] = addresses[i];
}

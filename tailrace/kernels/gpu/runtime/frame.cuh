// What the kernels of a run share with the host: faults, requests to stop, and the addresses of slots.
#pragma once
#include "common.cuh"

// In the host's memory, where both sides can read it during a run. workspace.py has the same order.
struct Status {
    int64 fault, value, stop, choice;
};

// In the device's memory, one for each workspace.
struct Frame {
    volatile Status* status;
    uint64 halted;  // by a fault or by the host: every loop ends
    int64 polled;   // when a loop last asked the host
    int64 slots[1];  // and as many more as the program has: the addresses of this call's feeds and results
};

// The kernel goes on after a report, so it must skip or clip the access.
struct Fault {
    Frame* frame;
    int64 code;
    DEVICE void report(int64 value = 0) const {
        if (atomicCAS(&frame->halted, 0ull, 1ull) == 0) {
            frame->status->value = value;
            frame->status->fault = code;
        }
    }
};

template <class T> DEVICE T* slot_pointer(const Frame* frame, int64 word) {
    return global_pointer<T>(frame->slots[word >> SLOT_SHIFT] + (word & ((1ll << SLOT_SHIFT) - 1)));
}

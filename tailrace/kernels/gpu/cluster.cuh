// Blocks that run together and write into each other's shared memory. Before Hopper, BLOCKS must be 1.
#pragma once
#include "common.cuh"

// An exchange is a `send` by every block to every block, and a `receive`. A barrier of the block must come
// before it. A block can then be only one exchange ahead of another, so two counters of bytes take turns.
template <int BLOCKS> struct Cluster {
    uint32 exchanges = 0;

    static DEVICE int rank() { return blockIdx.x % BLOCKS; }

    static DEVICE void sync() {
        if constexpr (BLOCKS == 1) __syncthreads();
        else asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    }

    // A `sync` must follow.
    DEVICE Cluster() {
        if constexpr (BLOCKS > 1)
            if (threadIdx.x < 2)
                asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
                             :
                             : "r"(counter(threadIdx.x))
                             : "memory");
    }

    // To the same place in that block's shared memory.
    DEVICE void send(float* place, int block, float x) const {
        asm volatile("{ .reg .u32 place, counter;"
                     "mapa.shared::cluster.u32 place, %0, %2; mapa.shared::cluster.u32 counter, %1, %2;"
                     "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [place], %3, [counter]; }"
                     :
                     : "r"(uint32(__cvta_generic_to_shared(place))), "r"(counter(exchanges)), "r"(block),
                       "f"(x)
                     : "memory");
    }

    DEVICE void receive(int floats) {
        if (threadIdx.x == 0)
            asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                         :
                         : "r"(counter(exchanges)), "r"(4 * floats)
                         : "memory");
        for (uint32 done = 0; !done;)
            asm volatile("{ .reg .pred done; mbarrier.try_wait.parity.shared.b64 done, [%1], %2;"
                         "selp.u32 %0, 1, 0, done; }"
                         : "=r"(done)
                         : "r"(counter(exchanges)), "r"(exchanges / 2 % 2)
                         : "memory");
        exchanges++;
    }

    static DEVICE uint32 counter(uint32 exchange) {
        __shared__ uint64 counters[2];
        return uint32(__cvta_generic_to_shared(counters)) + exchange % 2 * sizeof(uint64);
    }
};

// Greedy non-max suppression. A block takes one class of one image, whose candidates are sorted best first.
#pragma once
#include "warp.cuh"

struct Box {
    float top, left, bottom, right, area;

    // Corners come in either order. A NaN among them makes the area NaN, and so no overlap too large.
    static DEVICE Box between(Pack<float, 4> corners) {
        auto [y0, x0, y1, x1] = corners.at;
        return {
            min(y0, y1), min(x0, x1), max(y0, y1), max(x0, x1), __fmul_rn(fabsf(y1 - y0), fabsf(x1 - x0))
        };
    }

    // The products are rounded as on a CPU, so that a box at the threshold has the same fate.
    DEVICE bool overlaps(const Box& other, float threshold) const {
        float height = min(bottom, other.bottom) - max(top, other.top);
        float width = min(right, other.right) - max(left, other.left);
        float common = __fmul_rn(max(height, 0.0f), max(width, 0.0f));
        return common > 0 && common / (area + other.area - common) > threshold;
    }
};


// Candidates are judged a warp's width at a time. One warp compares each with the chosen boxes and with its
// rivals in the round, and the first warp then settles the round from those comparisons.
DEVICE void suppress(
    const float* boxes, const float* scores, const int32* order, float* scratch, int32* indices,
    int32* counts, int n, int classes, int columns, int limit, float iou_threshold, float score_threshold
) {
    __shared__ Box staged[SUPPRESSING_THREADS];
    __shared__ int32 staged_index[SUPPRESSING_THREADS];  // negative if it scores too low
    __shared__ uint32 beaten_by[WARP];                   // a candidate's own bit means that it is out
    __shared__ int chosen_count;
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, found = 0;
    int64 row = blockIdx.x;
    boxes += (row / classes * n * columns + row % classes % columns) * 4;
    scores += row * n, order += row * n, indices += row * limit;
    Box* chosen = (Box*)scratch + row * limit;

    // NaN sorts first and is never chosen, so it does not end the search as a low score does.
    for (int64 first = 0; first < n && found < limit && !(scores[first] <= score_threshold); first += WARP) {
        int round = first % SUPPRESSING_THREADS;
        if (round == 0) {
            int64 at = min(first + threadIdx.x, n - 1ll);
            staged[threadIdx.x] = Box::between(load<4>(boxes + int64(order[at]) * columns * 4));
            staged_index[threadIdx.x] =
                first + threadIdx.x < n && scores[at] > score_threshold ? order[at] : -1;
            __syncthreads();
        }
        Box box = staged[round + warp];
        bool out = staged_index[round + warp] < 0;
        for (int i = lane; i < found && !out; i += WARP) out = box.overlaps(chosen[i], iou_threshold);
        uint32 rivals =
            __ballot_sync(ALL_LANES, lane < warp && box.overlaps(staged[round + lane], iou_threshold));
        out = __any_sync(ALL_LANES, out);
        if (lane == 0) beaten_by[warp] = out ? 1u << warp : rivals;
        __syncthreads();

        if (warp == 0) {
            // Each pass makes at least one more candidate's fate final, and usually all.
            uint32 mine = beaten_by[lane], kept = 0, before;
            do {
                before = kept;
                kept = __ballot_sync(ALL_LANES, !(mine & (kept | 1u << lane)));
            } while (kept != before);
            if (int at = found + __popc(kept & ((1u << lane) - 1)); kept >> lane & 1 && at < limit)
                chosen[at] = staged[round + lane], indices[at] = staged_index[round + lane];
            if (lane == 0) chosen_count = min(found + __popc(kept), limit);
        }
        __syncthreads();
        found = chosen_count;
    }
    for (int64 i = found + threadIdx.x; i < limit; i += SUPPRESSING_THREADS) indices[i] = 0;
    if (threadIdx.x == 0) counts[row] = found;
}

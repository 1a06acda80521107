// The online softmax, whose weights are relative to a running peak and are divided only at the end.
#pragma once
#include "warp.cuh"

constexpr float LOG2_E = 1.4426950408889634f, LEAST_FLOAT = -3.4028234663852886e38f;

// What turns weights that are relative to one peak into those of a higher one. Both may be infinite.
DEVICE float rescaling(float peak, float higher) { return quick_exp2(fminf((peak - higher) * LOG2_E, 0)); }

// Of a query over some keys. Its weights are exp(score - peak), and add up to `sum`. They are `used` unless
// the formula of the weights has selected none, in which case a softmax of NaN does not reach the result.
struct alignas(16) Summary {
    float peak, sum;
    int32 used;
    DEVICE float scale() const { return used ? __fdividef(1, sum) : 1; }
};

// Turns scores into weights. A peak may lag behind the highest score by SLACK, so that it seldom has to move.
template <int SLACK, class Engine>
DEVICE void exponentiate(Engine& engine, typename Engine::Scores& s, float (&peaks)[Engine::ROWS]) {
    // Up to here, one multiply-add can both subtract the peak and change the base.
    constexpr float MODERATE = 64;
    float highest[Engine::ROWS], shifts[Engine::ROWS];
    bool unusual = false;
#pragma unroll
    for (int i = 0; i < Engine::ROWS; i++) {
        highest[i] = s[i][0];
#pragma unroll
        for (int j = 1; j < Engine::SCORES; j++) highest[i] = fmaxf(highest[i], s[i][j]);
        unusual |= highest[i] > peaks[i] + SLACK || fabsf(peaks[i]) > MODERATE;
        shifts[i] = peaks[i] * -LOG2_E;
    }
    if (__any_sync(ALL_LANES, unusual)) {
        bool extreme = false;
#pragma unroll
        for (int i = 0; i < Engine::ROWS; i++) {
#pragma unroll
            for (int bit = 1; bit < Engine::TEAM; bit *= 2)
                highest[i] = fmaxf(highest[i], from_partner(highest[i], Engine::partner(bit)));
            float peak = highest[i] > peaks[i] + SLACK ? highest[i] : peaks[i];
            float factor = rescaling(peaks[i], peak);
            engine.sums[i] *= factor;
#pragma unroll
            for (int j = 0; j < Engine::RESULTS; j++) engine.results[i][j] *= factor;
            peaks[i] = peak;
            extreme |= fabsf(peak) > MODERATE;
            shifts[i] = fabsf(peak) > MODERATE ? 0 : peak * -LOG2_E;
        }
        if (__any_sync(ALL_LANES, extreme))
#pragma unroll
            for (int i = 0; i < Engine::ROWS; i++)
#pragma unroll
                for (int j = 0; j < Engine::SCORES; j++)
                    s[i][j] -= fabsf(peaks[i]) > MODERATE ? peaks[i] : 0;
    }
#pragma unroll
    for (int i = 0; i < Engine::ROWS; i++)
#pragma unroll
        for (int j = 0; j < Engine::SCORES; j++) s[i][j] = quick_exp2(fmaf(s[i][j], LOG2_E, shifts[i]));
}

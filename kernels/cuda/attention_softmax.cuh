#pragma once

// The forward sweep's softmax, a tile at a time.

#include "kernels/cuda/attention_scores.cuh"

namespace floe::cuda {

// Turns a lane's scores into weights, 2 ^ (score - level), and sums them. Any level near a row's highest score will do.
// So where the type has the range, a row can stay at its first tile's until a weight grows too large, which spares
// most tiles the maximum and the rescaling.
struct RunningSoftmax {
  static constexpr float kMostWeight = 0x1p60F;

  // Lifts the level of each row that is `rising` to its highest score.
  template <int kCount>
  __device__ __forceinline__ void lift(const float (&scores)[kCount], float to_log2, const bool (&rising)[2]) {
    float highest[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < kCount; ++i) highest[lower_of(i)] = fmaxf(highest[lower_of(i)], scores[i]);
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const float lifted = fmaxf(level[lower], reduce<4>(highest[lower], Max{}) * to_log2);
      shrink[lower] = rising[lower] ? fast_exp2(level[lower] - lifted) : 1;
      level[lower] = rising[lower] ? lifted : level[lower];
      sum[lower] *= shrink[lower];
    }
  }

  // Calls make_scores(again) until the weights are in range, which is twice at most. Returns whether the levels rose.
  // A row's level never depends on the other rows.
  template <class T, int kCount, class MakeScores>
  __device__ __forceinline__ bool weigh(float (&scores)[kCount], float to_log2, const MakeScores& make_scores) {
    bool rising[2] = {true, true};
#pragma unroll 1
    for (bool again = false, lifts = unsettled;; lifts = again = true) {
      make_scores(again);
      if (lifts) {
        lift(scores, to_log2, rising);
        unsettled = std::is_same_v<T, half> || __any_sync(kWholeWarp, fminf(level[0], level[1]) == kNoScore);
      }
      float added[2] = {};
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] = fast_exp2(scores[i] * to_log2 - level[lower_of(i)]);
#pragma unroll
      for (int i = 0; i < kCount; i += 2) added[lower_of(i)] += scores[i] + scores[i + 1];
      if (lifts || __all_sync(kWholeWarp, fmaxf(added[0], added[1]) <= kMostWeight)) {
        for (int lower = 0; lower < 2; ++lower) sum[lower] += added[lower];
        return lifts;
      }
      for (int lower = 0; lower < 2; ++lower) rising[lower] = reduce<4>(added[lower], Max{}) > kMostWeight;
    }
  }

  float level[2] = {kNoScore, kNoScore}, sum[2] = {};
  float shrink[2] = {};   // of the earlier tiles' weights, if the levels rose
  bool unsettled = true;  // whether the next tile lifts the levels in any case
};

}  // namespace floe::cuda

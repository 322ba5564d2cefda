#pragma once

// What turns a tile of products into scores: masks, a cap or a bias.

#include "kernels/cuda/attention_jobs.cuh"
#include "kernels/position_rules.h"

namespace floe::cuda {

enum class Scores { Scaled, Capped, Biased };

// For accumulator entry i: which of this lane's two rows it is in, and its column.
__device__ __forceinline__ int lower_of(int i) { return i / 2 % 2; }
__device__ __forceinline__ int column_of(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }
__device__ __forceinline__ int own_row(int lower) { return 16 * warp() + lane() / 4 + 8 * lower; }

// Hides the scores of keys that a query does not see. The rows are keys if kOwnsKeys, and else queries.
template <bool kOwnsKeys, int kStep>
class ScoreMask {
 public:
  __device__ __forceinline__ ScoreMask(const Job& job, int window)
      : job_(job),
        window_(window),
        first_clear_(uniform(first_visible(16 * warp() + 15))),
        last_clear_(uniform(min(end_visible(16 * warp()), end_visible(16 * warp() + 15)) - kStep)) {}

  __device__ __forceinline__ void apply(float (&scores)[kStep / 2], int first_streamed) const {
    if (first_streamed >= first_clear_ && first_streamed <= last_clear_) return;
    const int origin = first_streamed + column_of(0), first = first_visible(own_row(0)) - origin;
    const int end[2] = {end_visible(own_row(0)) - origin, end_visible(own_row(1)) - origin};
#pragma unroll
    for (int i = 0; i < kStep / 2; ++i) {
      const int column = i / 4 * 8 + i % 2;
      scores[i] = column - 8 * lower_of(i) >= first && column < end[lower_of(i)] ? scores[i] : -INFINITY;
    }
  }

 private:
  // The streamed rows that go with one of the job's own.
  __device__ __forceinline__ int first_visible(int row) const {
    return kOwnsKeys ? job_.first + row - job_.lead : job_.first + row + job_.lead + 1 - window_;
  }
  __device__ __forceinline__ int end_visible(int row) const {
    if (!kOwnsKeys) return job_.visible_keys(job_.first + row);
    return job_.first + row < job_.keys.y ? min(job_.queries.y, first_visible(row) + window_) : 0;
  }

  const Job& job_;
  int window_;
  int first_clear_, last_clear_;  // where a tile may start, with nothing hidden from this warp
};

// Applies a cap or a bias to a tile's products, and with it the scale. A cap calls sloped(entry, its slope).
template <Scores kScores, bool kOwnsKeys, int kCount, class Sloped>
__device__ __forceinline__ void adjust(float (&scores)[kCount], const ScoreRule& rule, const Job& job,
                                       int first_streamed, const Sloped& sloped) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (kScores == Scores::Capped) {
      const Activated capped = soft_capped(scores[i] * rule.scale, rule.soft_cap);
      scores[i] = capped.value;
      sloped(i, capped.slope);
    } else if constexpr (kScores == Scores::Biased) {
      const int ahead = first_streamed + column_of(i) - job.first - own_row(lower_of(i));
      scores[i] =
          scores[i] * rule.scale + rule.bias(job.head, (kOwnsKeys ? -ahead : ahead) + job.queries.y - job.keys.y);
    }
  }
}

template <Scores kScores>
__device__ __forceinline__ float factor_to_log2(const ScoreRule& rule) {
  return kScores == Scores::Scaled ? rule.scale * kLog2E : kLog2E;
}

}  // namespace floe::cuda

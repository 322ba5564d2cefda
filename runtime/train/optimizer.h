#pragma once

#include "runtime/train/rank_allocator.h"

namespace floe {

// The rate of `step`, from 0, in a run of `total_steps`.
double learning_rate_at(const TrainingOptions& options, int64_t step, int64_t total_steps);

// What an optimiser holds on the host; the same on every rank.
struct OptimizerState {
  int64_t updates = 0;    // steps that were not skipped
  double loss_scale = 1;  // above 1 only in fp16
  int64_t updates_at_scale = 0, skipped_in_a_row = 0;
};

// AdamW with clipping, dynamic loss scaling, and AdaLoRA's penalty and pruning.
class Optimizer {
 public:
  Optimizer(const Engine& engine, const AdapterSetup& setup, const TrainingOptions& options);

  // Sums the gradients over replicas and completes them. Returns this rank's share of their squared norm.
  double finish_gradients();
  // Given the whole squared norm, updates the adapters, or skips the step if the norm is not finite. Returns the norm.
  // Too many skipped steps in a row are an error. Collective.
  double update(double squared_norm, int64_t step, double learning_rate);

  // Takes over a checkpoint's state, but not a loss scale that other arithmetic chose.
  void resume(const OptimizerState& saved);

  OptimizerState state;
  std::optional<RankAllocator> ranks;

 private:
  const Engine& engine_;
  const AdapterSetup& setup_;
  const TrainingOptions& options_;
  bool scales_loss_;
};

}  // namespace floe

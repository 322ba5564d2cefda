#pragma once

#include "model/batch.h"
#include "model/frozen_weights.h"
#include "model/parameters.h"

namespace floe {

// One micro-batch's way through a layer. It brings all that the layer reads, so one model serves any number of stages.
struct Pass {
  Backend& backend;
  Arena& scratch;  // cleared after each layer
  const Batch& batch;
  const FrozenWeights& weights;
  const Parameters& parameters;
  Tensor working;              // the parameters' working copy, or their reference
  Tensor gradients;            // absent if no backward follows
  Tensor cache;                // this layer's keys and values, or its states, when generating
  Tensor expert_loads;         // F32 [layers with experts, experts]: backward counts each one's rows there
  bool holds_weights = false;  // whether what a layer keeps includes its expanded weights
  bool keeps_scores = false;   // whether the scratch was sized for ops::AttentionBackward::kept_scores

  void run(const ops::Op& op) const { backend.run(op); }
  ops::Project with_workspace(ops::Project op) const {
    if (!op.adapters.empty()) op.workspace = scratch.take(DType::F32, 1, op.tiling().workspace);
    return op;
  }
  // With a workspace from the scratch. One without adapters does nothing.
  void project(const ops::Project& op) const {
    const Arena::Scope scope(scratch);
    if (!op.adapters.empty()) run(with_workspace(op));
  }
  // The same, and as its parts if it does not fuse.
  template <ops::Fused Op>
  void run_fused(Op op) const {
    const Arena::Scope scope(scratch);
    const int64_t floats = op.project.adapters.empty() ? 0 : op.project.tiling().workspace;
    op.project.workspace = scratch.take(DType::F32, 1, op.fuses() ? std::max(floats, op.tiling().workspace) : floats);
    op.fuses() ? run(op) : op.for_each_part([this](const auto& part) { run(part); });
  }
  Tensor take(Arena& arena, int64_t rows, int64_t cols, int64_t spare = 0) const {
    return arena.take(backend.dtype(), rows, cols, spare);
  }
  Tensor value(ParameterId id, int64_t rows, int64_t cols) const { return parameters.view(working, id, rows, cols); }
  Tensor gradient(ParameterId id, int64_t rows, int64_t cols) const {
    return parameters.view(gradients, id, rows, cols);
  }
};

}  // namespace floe

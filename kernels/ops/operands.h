#pragma once

// A linear layer's work on either side of its frozen product, in one pass over memory. Each op is the same as its parts
// in order, but that what only a later part reads need not be stored. Where fuses() is false, run the parts instead.

#include "kernels/ops/eight_bit.h"

namespace floe::ops {

template <class Op>
concept Fused = requires(const Op& op) {
  op.fuses();
};

// A cluster of GPU blocks shares each row, a strip of columns to a block, and takes many rows in steps.
struct ClusterTiling : Project::Tiling {
  static constexpr int kStepRows = 16, kPanelColumns = 64, kMostStrips = 8;
  static constexpr int kUnitRanks = 16, kMostUnits = 4;  // of all adapters, whose low-rank values fit a panel
  int64_t strips, strip_columns;
  int64_t units;  // of one adapter's ranks
};

// Makes x, or dy, ready for the product. A GPU reads the norm's weights while earlier ops still run.
struct ReadyOperand {
  Norm norm;        // optional, with no codes of its own: makes project.x, which is not stored if there are codes
  Project project;  // of x; or with coefficients, of dy, which has no norm or mask
  AlsoCoded coded;  // optional: of project.x

  template <class Run>
  void for_each_part(const Run& run) const {
    if (norm.x) run(Norm{norm.weights, norm.x, norm.out, coded});
    if (!project.adapters.empty()) run(project);
    if (coded && !norm.x) run(CodeRows{project.x, coded});
  }
  bool fuses() const;
  ClusterTiling tiling() const;

  // For dy. A warp's registers hold two panels' units of the basis and its gradient.
  static constexpr int kMostWarps = 12;
  static constexpr int warp_columns(int units) { return 2 * ClusterTiling::kPanelColumns / units; }
};

// Finishes the input's gradient d_x, and takes A's. It has one or both of these:
//   update  masked and in place: of norm.d_out, or with no norm, of d_x and with a frozen product
//   norm    adds to d_x, and rebuilds project.x
struct InputGradient {
  Expand update;
  NormBackward norm;
  Project project;  // of the update's adapters, coefficients and mask

  template <class Run>
  void for_each_part(const Run& run) const {
    if (update.out) run(update);
    if (norm.x) run(norm);
    if (!project.adapters.empty()) run(project);
  }
  bool fuses() const;
  ClusterTiling tiling() const;

  static constexpr int kWarpColumns = 32;
  static constexpr int most_warps(bool masked) { return masked ? 12 : 16; }  // bounded by registers
};

}  // namespace floe::ops

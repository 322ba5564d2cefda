#pragma once

#include <string_view>
#include <variant>

#include "kernels/ops/attention.h"
#include "kernels/ops/linear.h"
#include "kernels/ops/optimizer.h"
#include "kernels/ops/rows.h"

namespace floe::ops {

using Op = std::variant<Zero, Copy, RandomNormal, GatherRows, ScatterRows, Norm, NormBackward, Rope, Activate,
                        ActivateBackward, Unfold, CrossEntropy, Quantize, PackScales, Dequantize, DequantizeFp8,
                        Largest, CastFp8, Matmul, QuantMatmul, Project, AdaptedSwiGlu, AdaptedSwiGluBackward, Expand,
                        Attention, AttentionBackward, Sum, AdamW, GateAdaLora, AdaLoraGradient, AdaLoraScores>;

// The least that an op must do. No bytes means an empty op.
struct Work {
  std::string_view kind;
  double bytes = 0, flops = 0;
  double flops_per_second = 700e12;  // what vendor libraries sustain on an H100 for this kind of op

  // The floor on an H100.
  double seconds() const;
  // Roughly, on one core. Products weigh far more there, which moves a pipeline's best cuts.
  double cpu_seconds() const;
};

// Checks an op's shapes, once for every back end.
Work checked_work(const Op& op);

}  // namespace floe::ops

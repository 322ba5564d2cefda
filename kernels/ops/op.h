#pragma once

#include <variant>

#include "kernels/ops/attention.h"
#include "kernels/ops/delta_net.h"
#include "kernels/ops/eight_bit.h"
#include "kernels/ops/experts.h"
#include "kernels/ops/linear.h"
#include "kernels/ops/magnitude.h"
#include "kernels/ops/operands.h"
#include "kernels/ops/optimizer.h"
#include "kernels/ops/rows.h"
#include "kernels/ops/work.h"

namespace floe::ops {

using Op = std::variant<Zero, Copy, Scale, RandomNormal, GatherRows, ScatterRows, MatchTokens, PickColumns, AddColumns,
                        Norm, NormBackward, Rope, Activate, ActivateBackward, Unfold, FindLargest, CrossEntropy,
                        Quantize, PackScales, Dequantize, CodeRows, CodeWeights, CodedMatmul, Matmul, QuantMatmul,
                        Project, ReadyOperand, InputGradient, AdaptedSwiGlu, AdaptedSwiGluBackward, Expand,
                        MagnitudeGain, MagnitudeGradient, ScaleColumns, ScaleColumnsBackward, Attention,
                        AttentionBackward, SplitHeads, GateHeads, Route, RouteBackward, Combine, CombineBackward,
                        ExpandExperts, GroupedMatmul, GroupedGradient, ClampedGlu, Convolve, ConvolveBackward,
                        DeltaRule, DeltaRuleBackward, Sum, AdamW, GateAdaLora, AdaLoraGradient, AdaLoraScores>;

// Checks an op's shapes, once for every back end.
Work checked_work(const Op& op);

}  // namespace floe::ops

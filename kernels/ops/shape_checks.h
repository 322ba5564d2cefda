#pragma once

// What checked_work() is made of.

#include "kernels/ops/op.h"

namespace floe::ops {

template <class... Tensors>
double bytes_of(const Tensors&... tensors) {
  return static_cast<double>((tensors.bytes() + ...));
}

inline bool is_list(const Tensor& list, DType dtype, int64_t count) {
  return list.dtype == dtype && list.shaped(1, count);
}
inline bool absent_or_like(const Tensor& tensor, const Tensor& model) { return !tensor || tensor.shaped_like(model); }

Work work_of(const ReadyOperand& op);
Work work_of(const InputGradient& op);
Work work_of(const Route& op);
Work work_of(const RouteBackward& op);
Work work_of(const Combine& op);
Work work_of(const CombineBackward& op);
Work work_of(const ExpandExperts& op);
Work work_of(const GroupedMatmul& op);
Work work_of(const GroupedGradient& op);
Work work_of(const ClampedGlu& op);
Work work_of(const Convolve& op);
Work work_of(const ConvolveBackward& op);
Work work_of(const DeltaRule& op);
Work work_of(const DeltaRuleBackward& op);

}  // namespace floe::ops

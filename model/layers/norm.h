#pragma once

#include "model/linear.h"

namespace floe {

// A frozen LayerNorm, or RMSNorm if not `centred`.
struct Norm {
  std::string module;
  int64_t width = 0;
  bool centred = false;
  float epsilon = 1e-5F;
  ops::NormWeights weights;

  void load(WeightLoader& loader);
};

// How every residual layer starts: y = linear(norm(x)). The norm's output is rebuilt rather than kept.
struct NormedLinear {
  Norm norm;
  Linear linear;

  void load(WeightLoader& loader);
  // Returns the adapters' low-rank values, in `keep`.
  Tensor forward(const Pass& pass, const Rows& rows, const Tensor& x, const Tensor& y, Arena& keep) const;
  // dx += the input's gradient, unless dx is absent.
  void backward(const Pass& pass, const Rows& rows, const Tensor& x, const Tensor& low_rank, const Tensor& dy,
                const Tensor& dx) const;
  // The same, after the linear layer's b_projection.
  void backward_projected(const Pass& pass, const Rows& rows, const Tensor& x, const Linear::Operand& dy,
                          const Tensor& dx) const;
};

}  // namespace floe

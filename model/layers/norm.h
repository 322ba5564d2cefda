#pragma once

#include "model/layers/linear.h"

namespace floe {

// A frozen LayerNorm, or RMSNorm if not `centred`.
class Norm {
 public:
  struct Description {
    std::string module;  // empty for no norm
    int64_t width = 0;
    bool centred = false;
    float epsilon = 1e-5F;
    float offset = 0;               // added to the weight
    bool weightless = false;        // it has no module then, and the offset alone is its weight
    std::string weight = "weight";  // its name in the module
  };
  Norm(ModelBuilder& builder, const Description& description);

  explicit operator bool() const { return static_cast<bool>(weight_); }
  ops::NormWeights weights(const Pass& pass) const {
    return {pass.weights[weight_], pass.weights[bias_], epsilon_, offset_};
  }

 private:
  TensorId weight_, bias_;
  float epsilon_, offset_;
};

// How every residual layer starts: y = linear(norm(x)). The norm is optional, and its output is rebuilt rather than
// kept.
struct NormedLinear {
  NormedLinear(ModelBuilder& builder, const Norm::Description& first, const ProjectionStack& then)
      : norm(builder, first), linear(builder, then) {}

  Linear::Kept forward(const Pass& pass, const Rows& rows, const Tensor& x, const Tensor& y, Arena& keep,
                       const Tensor& y_largest = {}) const;
  // After the linear layer's b_projection: dx += the input's gradient, unless dx is absent.
  void backward(const Pass& pass, const Rows& rows, const Tensor& x, const Linear::Operand& dy,
                const Tensor& dx) const {
    linear.finish_backward(pass, rows, norm.weights(pass), x, dy, dx);
  }

  Norm norm;
  Linear linear;
};

// How it ends: out = x + linear(y), where a norm or a multiplier may come before the sum.
struct ResidualLinear {
  struct Ending {
    Norm::Description norm;
    float multiplier = 1;
  };
  ResidualLinear(ModelBuilder& builder, const Projection& first, const Ending& then)
      : linear(builder, {first}), norm(builder, then.norm), multiplier(then.multiplier) {}

  // The norm's input, which backward reads; absent with no norm.
  Tensor keep_product(const Pass& pass, const Linear::Operand& y, Arena& keep) const;
  void add(const Pass& pass, const Linear::Operand& y, const Tensor& product, const Tensor& x, const Tensor& out) const;
  // The gradient of the linear layer's output. It may use up `product`, or be in the scratch.
  Tensor product_gradient(const Pass& pass, const Tensor& product, const Tensor& d_out) const;

  Linear linear;
  Norm norm;
  float multiplier;
};

}  // namespace floe

#pragma once

#include "model/layers/norm.h"

namespace floe {

// out = x + down(activation(up(norm(x)))). For SwiGLU, `up` stacks the gate and up projections.
class Mlp final : public Layer {
 public:
  Mlp(NormedLinear up, ops::Activation activation, Linear down)
      : up_(std::move(up)), activation_(activation), down_(std::move(down)) {}

  void load(WeightLoader& loader) override;
  std::vector<Linear*> linears() override { return {&up_.linear, &down_}; }
  std::any prepare(const Pass& pass, const Flow& in, Arena& keep) const override;
  void output(const Pass& pass, const Flow& in, const std::any& saved, const Flow& out) const override;
  void backward(const Pass& pass, const Flow& in, const std::any& saved, Flow& gradient, bool propagate) const override;

 private:
  struct Saved {
    Tensor raised, up_low_rank;
    Linear::Operand down;  // its wide part is scratch
  };

  NormedLinear up_;
  ops::Activation activation_;
  Linear down_;
};

}  // namespace floe

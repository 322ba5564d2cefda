#pragma once

#include <memory>

#include "kernels/ops/eight_bit.h"

namespace floe::cuda {

// Matrix products, through cuBLASLt where Floe has no faster kernel. With `tune`, once a shape has come often, the
// calls that follow try its candidate algorithms in turn and the fastest is kept. No product is computed only to be
// timed.
class Multiplier {
 public:
  Multiplier(DType dtype, Tensor workspace, bool tune);
  ~Multiplier();
  void run(const ops::Matmul& op);
  void run(const ops::CodedMatmul& op, DType dtype);

  bool tune;  // may be turned off for a while

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace floe::cuda

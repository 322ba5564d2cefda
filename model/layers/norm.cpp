#include "model/layers/norm.h"

namespace floe {

void Norm::load(WeightLoader& loader) {
  weights = {loader.dense(module + ".weight", {width}), centred ? loader.dense(module + ".bias", {width}) : Tensor{},
             epsilon};
}

void NormedLinear::load(WeightLoader& loader) {
  norm.load(loader);
  linear.load(loader);
}

Tensor NormedLinear::forward(const Pass& pass, const Rows& rows, const Tensor& x, const Tensor& y, Arena& keep) const {
  const Arena::Scope scope(pass.scratch);
  const Tensor normed = pass.take(pass.scratch, x.rows, x.cols, linear.slots());
  pass.run(ops::Norm{norm.weights, x, normed});
  const Linear::Input input = linear.prepare(pass, rows, normed, keep);
  linear.multiply(pass, input, y);
  return input.low_rank;
}

void NormedLinear::backward(const Pass& pass, const Rows& rows, const Tensor& x, const Tensor& low_rank,
                            const Tensor& dy, const Tensor& dx) const {
  const Arena::Scope scope(pass.scratch);
  const Tensor normed = pass.take(pass.scratch, x.rows, x.cols);  // holds its own gradient first
  linear.backward(pass, rows, low_rank, dy, dx ? normed : Tensor{});
  if (dx) {
    pass.run(ops::NormBackward{norm.weights, x, normed, dx, true, linear.slots() > 0 ? normed : Tensor{}});
  } else {
    pass.run(ops::Norm{norm.weights, x, normed});
  }
  linear.backward_from_input(pass, rows, normed, dy);
}

}  // namespace floe

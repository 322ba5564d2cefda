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
  const Linear::Operand input = linear.prepare(pass, rows, normed, keep);
  linear.multiply(pass, input, y);
  return input.low_rank;
}

void NormedLinear::backward(const Pass& pass, const Rows& rows, const Tensor& x, const Tensor& low_rank,
                            const Tensor& dy, const Tensor& dx) const {
  const Linear::Operand operand = linear.output_gradient(pass, dy, low_rank);
  project(pass, linear.b_projection(pass, rows, operand));
  backward_projected(pass, rows, x, operand, dx);
}

void NormedLinear::backward_projected(const Pass& pass, const Rows& rows, const Tensor& x, const Linear::Operand& dy,
                                      const Tensor& dx) const {
  const Arena::Scope scope(pass.scratch);
  const Tensor normed = pass.take(pass.scratch, x.rows, x.cols);  // holds its own gradient first
  if (dx) {
    linear.propagate(pass, rows, dy, normed);
    pass.run(ops::NormBackward{norm.weights, x, normed, dx, true, linear.slots() > 0 ? normed : Tensor{}});
  } else {
    pass.run(ops::Norm{norm.weights, x, normed});
  }
  project(pass, linear.a_projection(pass, rows, normed, dy.wide));
}

}  // namespace floe

#include "model/layers/norm.h"

namespace floe {

Norm::Norm(ModelBuilder& builder, const Description& description)
    : epsilon_(description.epsilon), offset_(description.offset) {
  if (description.weightless) weight_ = builder.tensor("", {description.width});
  if (description.module.empty()) return;
  weight_ = builder.tensor(description.module + "." + description.weight, {description.width});
  if (description.centred) bias_ = builder.tensor(description.module + ".bias", {description.width});
}

Linear::Kept NormedLinear::forward(const Pass& pass, const Rows& rows, const Tensor& x, const Tensor& y, Arena& keep,
                                   const Tensor& y_largest) const {
  const Arena::Scope scope(pass.scratch);
  const Tensor normed = pass.take(pass.scratch, x.rows, x.cols, linear.spare());
  if (!norm) pass.run(ops::Copy{x, normed});
  Linear::Operand input =
      linear.prepare(pass, rows, normed, keep, norm ? ops::Norm{norm.weights(pass), x, normed} : ops::Norm{});
  input.product_largest = y_largest;
  linear.multiply(pass, input, y);
  return input.kept;
}

Tensor ResidualLinear::keep_product(const Pass& pass, const Linear::Operand& y, Arena& keep) const {
  if (!norm) return {};
  const Tensor product = pass.take(keep, y.wide.rows, linear.out(), linear.spare());
  linear.multiply(pass, y, product);
  return product;
}

void ResidualLinear::add(const Pass& pass, const Linear::Operand& y, const Tensor& product, const Tensor& x,
                         const Tensor& out) const {
  if (norm) return pass.run(ops::Norm{.weights = norm.weights(pass), .x = product, .out = out, .addend = x});
  if (multiplier == 1) return linear.multiply(pass, y, out, x);
  const Tensor branch = pass.take(pass.scratch, x.rows, x.cols);
  linear.multiply(pass, y, branch);
  pass.run(ops::Scale{branch, out, multiplier, x});
}

Tensor ResidualLinear::product_gradient(const Pass& pass, const Tensor& product, const Tensor& d_out) const {
  if (!norm && multiplier == 1) return d_out;
  const Tensor d_product = norm ? product : pass.take(pass.scratch, d_out.rows, d_out.cols, linear.spare());
  norm ? pass.run(ops::NormBackward{norm.weights(pass), product, d_out, d_product})
       : pass.run(ops::Scale{d_out, d_product, multiplier});
  return d_product;
}

}  // namespace floe

#pragma once

#include "model/layers/builder.h"

namespace floe {

// Frozen projections of one input, stacked, with their adapters: y = x W' + (scale * dropout(x) A') B' + bias.
//
// In 16 bits and more the adapters ride in the frozen product. Their low-rank values go into the spare columns of x,
// and B beside the dequantised W; backward does the same with the spare columns of dy, and A below W.
// In 8 bits they stay apart, at 16, and the product adds their update as it finishes.
//
// With gains, the product is kept as it is, and scaled on its way to y. Backward turns it into its own gradient.
class Linear {
 public:
  Linear(ModelBuilder& builder, const ProjectionStack& projections);

  int64_t in() const { return in_; }
  int64_t out() const { return out_; }
  // The columns that x and dy need beside their own.
  int64_t spare() const { return terms_.low_rank.columns(); }

  bool has_gains() const { return !terms_.gains.empty(); }

  // All that backward needs beside x and dy.
  struct Kept {
    Tensor low_rank;  // [rows, spare]: scale * dropout(x) A'
    Tensor unscaled;  // [rows, out], with gains
    Tensor weights;   // expanded, if the pass holds them
  };
  // x, or dy.
  struct Operand {
    Tensor wide;
    Kept kept;
    ops::AlsoCoded coded;    // where the op that makes `wide` has coded it too
    Tensor product_largest;  // optional, in 8 bits: F32 [1, rows], for the largest magnitude in each row of the product
  };
  // Room in the scratch for an operand's codes, if the product takes codes.
  ops::AlsoCoded take_codes(const Pass& pass, const Tensor& wide) const;
  // How many adapters there are, if a fused SwiGLU can make their products and its codes; else 0.
  int64_t adapters_in_coded_strips(const Pass& pass, const Rows& rows) const;
  Operand input(const Pass& pass, const Tensor& x, Arena& keep) const;
  Operand output_gradient(const Tensor& dy, const Kept& kept) const { return {has_gains() ? kept.unscaled : dy, kept}; }

  // Forward is forward_projection, keep_unscaled, then multiply. Backward is unscale, b_projection, then propagate and
  // a_projection in either order, so x can be rebuilt in between rather than kept. The projections are ops, so that a
  // layer can fuse them.
  ops::Project forward_projection(const Pass& pass, const Rows& rows, const Operand& x) const;
  void keep_unscaled(const Pass& pass, const Operand& x) const;
  void multiply(const Pass& pass, const Operand& x, const Tensor& y, const Tensor& addend = {}) const;
  void unscale(const Pass& pass, const Tensor& dy, const Kept& kept) const;
  ops::Project b_projection(const Pass& pass, const Rows& rows, const Operand& dy) const;
  void propagate(const Pass& pass, const Rows& rows, const Operand& dy, const Tensor& dx, bool add = false) const;
  ops::Project a_projection(const Pass& pass, const Rows& rows, const Tensor& x, const Operand& dy) const;

  // input, forward_projection and keep_unscaled. The norm is optional, and makes x. Codes may be left in the scratch,
  // here and by backward().
  Operand prepare(const Pass& pass, const Rows& rows, const Tensor& x, Arena& keep, const ops::Norm& norm = {}) const;
  // output_gradient, unscale, b_projection, and unless dx is absent, propagate.
  Operand backward(const Pass& pass, const Rows& rows, const Kept& kept, const Tensor& dy, const Tensor& dx = {}) const;
  // The rest of backward, where the layer read x through an optional norm: a_projection, and dx += x's gradient.
  void finish_backward(const Pass& pass, const Rows& rows, const ops::NormWeights& norm, const Tensor& x,
                       const Operand& dy, const Tensor& dx) const;

 private:
  void make_ready(const Pass& pass, ops::ReadyOperand op, Operand& operand) const;
  ops::LowRanks folded_backward(const Pass& pass, const Rows& rows) const;
  void multiply_back(const Pass& pass, const Rows& rows, const Operand& dy, const Tensor& dx,
                     const Tensor& addend) const;
  bool decodes(const Pass& pass, int64_t rows) const;
  void product(const Pass& pass, const Operand& x, const Tensor& y, const Tensor& bias, const Tensor& addend) const;
  void multiply_coded(const Pass& pass, const Operand& x, bool backward, const Tensor& bias,
                      const ops::Expand& update) const;

  StackId frozen_;
  LinearTerms terms_;
  int64_t in_, out_ = 0;
};

}  // namespace floe

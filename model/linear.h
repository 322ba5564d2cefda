#pragma once

#include "model/layer.h"

namespace floe {

// A Hugging Face nn.Linear.
struct Projection {
  std::string module;
  int64_t in = 0, out = 0;
  bool has_bias = false;
  bool adapted = false;
  int64_t a = 0, b = 0;  // where A [rank, in] and B transposed [rank, out] start in the flat adapter buffers
};

// What all adapters of a run share.
struct AdapterShape {
  int64_t rank = 0;  // padded to a multiple of 8 with ranks that stay zero
  float scale = 1, dropout = 0;
};

// Frozen projections of one input, stacked, with their adapters: y = x W' + (scale * dropout(x) A') B' + bias.
//
// In 16 bits and more the adapters ride in the frozen product. Their low-rank values go into the spare columns of x,
// and B beside the dequantised W; backward does the same with the spare columns of dy, and A below W.
class Linear {
 public:
  explicit Linear(std::vector<Projection> stacked) : projections(std::move(stacked)) {}

  void load(WeightLoader& loader);

  int64_t in() const { return projections[0].in; }
  int64_t out() const;
  // The spare columns that x and dy need.
  int64_t slots() const;

  // x, or dy.
  struct Operand {
    Tensor wide;
    Tensor low_rank;  // [rows, slots]: scale * dropout(x) A', which is all that backward needs beside x and dy
    Tensor largest;   // of `wide`, where a projection finds it for FP8
  };
  Operand input(const Pass& pass, const Tensor& x, Arena& keep) const;
  Operand output_gradient(const Pass& pass, const Tensor& dy, const Tensor& low_rank) const;

  // Forward is forward_projection, then multiply. Backward is b_projection, then propagate and a_projection in either
  // order, so x can be rebuilt in between rather than kept. The projections are ops, so that a layer can fuse them.
  ops::Project forward_projection(const Pass& pass, const Rows& rows, const Operand& x) const;
  void multiply(const Pass& pass, const Operand& x, const Tensor& y, const Tensor& addend = {}) const;
  ops::Project b_projection(const Pass& pass, const Rows& rows, const Operand& dy) const;
  void propagate(const Pass& pass, const Rows& rows, const Operand& dy, const Tensor& dx, bool add = false) const;
  ops::Project a_projection(const Pass& pass, const Rows& rows, const Tensor& x, const Tensor& dy) const;

  // input and forward_projection.
  Operand prepare(const Pass& pass, const Rows& rows, const Tensor& x, Arena& keep) const;
  // output_gradient, b_projection, and unless dx is absent, propagate.
  void backward(const Pass& pass, const Rows& rows, const Tensor& low_rank, const Tensor& dy, const Tensor& dx,
                bool add = false) const;

  std::vector<Projection> projections;
  AdapterShape adapter;
  bool fp8 = false;

 private:
  ops::LowRanks a_parts(const Pass& pass, bool separate) const;
  ops::LowRanks b_parts(const Pass& pass) const;
  ops::Dropout dropout(const Rows& rows) const;
  float scale(const Rows& rows) const;
  void multiply_fp8(const Pass& pass, const Tensor& x, Tensor largest, ops::Matmul product) const;

  std::vector<QuantMatrix> weights_;
  Tensor bias_, largest_weight_;
};

// Runs a projection with a workspace from the scratch. One without adapters does nothing.
void project(const Pass& pass, ops::Project op);

}  // namespace floe

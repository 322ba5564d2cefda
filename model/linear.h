#pragma once

#include <array>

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

  struct Input {
    Tensor x;
    Tensor low_rank;  // [rows, slots]: what backward reads
    Tensor largest;   // FP8 only
  };
  Input prepare(const Pass& pass, const Rows& rows, const Tensor& x, Arena& keep) const;
  void multiply(const Pass& pass, const Input& input, const Tensor& y, const Tensor& addend = {}) const;

  // Adds to B's gradient, and gives dx (+)= the input's gradient unless dx is absent.
  void backward(const Pass& pass, const Rows& rows, const Tensor& low_rank, const Tensor& dy, const Tensor& dx,
                bool add = false) const;
  // Adds to A's gradient. It follows backward(), so that x can be rebuilt in between rather than kept.
  void backward_from_input(const Pass& pass, const Rows& rows, const Tensor& x, const Tensor& dy) const;

  std::vector<Projection> projections;
  AdapterShape adapter;
  bool fp8 = false;

 private:
  struct Parts {
    std::array<ops::LowRank, ops::kMaxStacked> items;
    size_t count = 0;
    std::span<const ops::LowRank> all() const { return {items.data(), count}; }
  };
  Parts a_parts(const Pass& pass, bool separate) const;
  Parts b_parts(const Pass& pass) const;
  ops::Dropout dropout(const Rows& rows) const;
  float scale(const Rows& rows) const;
  void multiply_fp8(const Pass& pass, const Tensor& x, Tensor largest, ops::Matmul product) const;

  std::vector<QuantMatrix> weights_;
  Tensor bias_, largest_weight_;
};

}  // namespace floe

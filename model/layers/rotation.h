#pragma once

#include "model/layers/builder.h"

namespace floe {

// RoPE, as ops::Rope has it.
class Rotation {
 public:
  struct Description {
    std::vector<float> frequencies;       // empty for none
    std::vector<float> long_frequencies;  // optional
    int64_t original_length = 1;
    float amplitude = 1, query_growth = 0;
  };
  Rotation(ModelBuilder& builder, const Description& rope, int64_t head_size);

  // In place. The first `query_width` columns are queries, and the rest keys.
  void turn(const Pass& pass, const Tensor& qk, int64_t query_width, bool backward = false) const;
  // Runs the norm, and turns its result.
  void turn_queries(const Pass& pass, const ops::Norm& norm) const { turn_normed(pass, norm, query_growth_); }
  void turn_keys(const Pass& pass, const ops::Norm& norm) const { turn_normed(pass, norm, 0); }
  // The frequencies, if attention's backward pass can undo the rotation with them alone.
  Tensor plain_frequencies(const Pass& pass) const { return plain_ ? pass.weights[frequencies_] : Tensor{}; }

 private:
  ops::Rope rope(const Pass& pass, const Tensor& x, float growth, bool backward, const ops::Norm& norm = {}) const;
  void turn_normed(const Pass& pass, const ops::Norm& norm, float growth) const;

  TensorId frequencies_, long_frequencies_;
  int64_t head_size_, original_length_;
  float amplitude_, query_growth_;
  bool plain_;
};

}  // namespace floe

#pragma once

#include "model/layers/norm.h"
#include "model/layers/rotation.h"

namespace floe {

struct AttentionDescription {
  Norm::Description norm;
  ProjectionStack qkv;  // apart, or as one
  Projection output;
  int64_t head_size = 0;
  bool causal = true;
  Rotation::Description rope;
  Norm::Description q_norm, k_norm;  // before RoPE
  ResidualLinear::Ending ending;

  // As in ops::Scoring.
  float scale = 0, soft_cap = 0;
  int64_t window = 0;
  FrozenTensor bias;
  std::vector<int32_t> buckets;
  std::string sinks;
};

// What every attention layer does once it has q, k and v: out = x + output(attention(q, k, v)).
class AttentionCore {
 public:
  AttentionCore(ModelBuilder& builder, const AttentionDescription& attention);

  struct Saved {
    ops::Attention attention;
    Linear::Operand result;
    Tensor product, gates;
  };
  int64_t query_width() const { return output_.linear.in(); }
  // `attention` has q, k, v and their spans. `gates` is optional: pairs for ops::GateHeads, on the attention's result.
  Saved attend(const Pass& pass, const Rows& rows, ops::Attention attention, Arena& keep,
               const Tensor& gates = {}) const;
  // To the rows' own keys. When generating, those join the cache's first.
  Saved attend_to_self(const Pass& pass, const Rows& rows, const Tensor& q, const Tensor& k, const Tensor& v,
                       Arena& keep, const Tensor& gates = {}) const;
  void output(const Pass& pass, const Saved& saved, const Flow& in, const Flow& out) const {
    output_.add(pass, saved.result, saved.product, in.hidden, out.hidden);
  }
  // `wanted` has d_q, d_k and d_v, and any RoPE to undo.
  void backward(const Pass& pass, const Rows& rows, const Saved& saved, const Tensor& d_out,
                ops::AttentionBackward wanted, const Tensor& d_gates = {}) const;

 private:
  ResidualLinear output_;
  int64_t head_size_;
  bool causal_;
  ops::Scoring scoring_;
  TensorId sinks_, bias_, buckets_;
};

}  // namespace floe

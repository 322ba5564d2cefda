#pragma once

#include <optional>

#include "model/layers/norm.h"

namespace floe {

// out = x + output(attention(q, k, v)), with q, k and v stacked projections of norm(x).
class SelfAttention final : public Layer {
 public:
  struct Options {
    int64_t head_size = 0;
    bool causal = true;
    std::vector<float> rope_frequencies;  // empty for none
    std::optional<Norm> q_norm, k_norm;   // over each head, before RoPE
  };
  SelfAttention(NormedLinear qkv, Linear output, Options options)
      : qkv_(std::move(qkv)), output_(std::move(output)), options_(std::move(options)) {}

  void load(WeightLoader& loader) override;
  std::vector<Linear*> linears() override { return {&qkv_.linear, &output_}; }
  std::any prepare(const Pass& pass, const Flow& in, Arena& keep) const override;
  void output(const Pass& pass, const Flow& in, const std::any& saved, const Flow& out) const override;
  void backward(const Pass& pass, const Flow& in, const std::any& saved, Flow& gradient, bool propagate) const override;
  int64_t cache_width() const override { return options_.causal ? 2 * key_width() : 0; }

 private:
  struct Saved {
    Tensor qkv, qkv_low_rank;
    ops::Attention attention;
    Linear::Operand output;
  };
  int64_t key_width() const { return qkv_.linear.projections[1].out; }
  Tensor q_of(const Tensor& qkv) const { return qkv.columns(0, output_.in()); }
  Tensor k_of(const Tensor& qkv) const { return qkv.columns(output_.in(), key_width()); }
  Tensor v_of(const Tensor& qkv) const { return qkv.columns(output_.in() + key_width(), key_width()); }

  NormedLinear qkv_;
  Linear output_;
  Options options_;
  Tensor rope_frequencies_;
};

// out = x + output(attention(q(norm(x)), k(memory), v(memory)))
class CrossAttention final : public Layer {
 public:
  CrossAttention(NormedLinear q, Linear kv, Linear output, int64_t head_size)
      : q_(std::move(q)), kv_(std::move(kv)), output_(std::move(output)), head_size_(head_size) {
    cached_stream = Stream::Audio;
  }

  void load(WeightLoader& loader) override;
  std::vector<Linear*> linears() override { return {&q_.linear, &kv_, &output_}; }
  std::any prepare(const Pass& pass, const Flow& in, Arena& keep) const override;
  void output(const Pass& pass, const Flow& in, const std::any& saved, const Flow& out) const override;
  void backward(const Pass& pass, const Flow& in, const std::any& saved, Flow& gradient, bool propagate) const override;
  int64_t cache_width() const override { return kv_.out(); }

 private:
  struct Saved {
    Tensor q_low_rank, kv_low_rank;
    ops::Attention attention;
    Linear::Operand output;
  };

  NormedLinear q_;
  Linear kv_, output_;
  int64_t head_size_;
};

}  // namespace floe

#include "model/layers/gated_attention.h"

namespace floe {

GatedAttention::GatedAttention(ModelBuilder& builder, const AttentionDescription& attention)
    : qkv_(builder, attention.norm, attention.qkv),
      core_(builder, attention),
      q_norm_(builder, attention.q_norm),
      k_norm_(builder, attention.k_norm),
      rotation_(builder, attention.rope, attention.head_size),
      head_size_(attention.head_size),
      key_width_(attention.qkv[1].out) {}

std::any GatedAttention::prepare(const Pass& pass, const Flow& in, Arena& keep) const {
  const Rows& rows = pass.batch.text;
  const int64_t width = core_.query_width();
  Saved saved{pass.take(keep, rows.count, qkv_.linear.out()), pass.take(keep, rows.count, width)};
  saved.kept = qkv_.forward(pass, rows, in.hidden, saved.raw, keep);
  const Tensor qk = pass.take(keep, rows.count, width + key_width_), q = qk.columns(0, width),
               k = qk.columns(width, key_width_);
  pass.run(ops::SplitHeads{pairs_of(saved.raw), saved.raw_q, head_size_});
  rotation_.turn_queries(pass, {q_norm_.weights(pass), saved.raw_q, q});
  rotation_.turn_keys(pass, {k_norm_.weights(pass), k_of(saved.raw), k});
  saved.core = core_.attend_to_self(pass, rows, q, k, v_of(saved.raw), keep, pairs_of(saved.raw));
  return saved;
}

void GatedAttention::output(const Pass& pass, const Flow& in, const std::any& saved, const Flow& out) const {
  core_.output(pass, std::any_cast<const Saved&>(saved).core, in, out);
}

void GatedAttention::backward(const Pass& pass, const Flow& in, const std::any& saved, Flow& gradient,
                              bool propagate) const {
  const auto& [raw, raw_q, kept, core] = std::any_cast<const Saved&>(saved);
  const Rows& rows = pass.batch.text;
  const int64_t width = core_.query_width();
  const Tensor d_raw = pass.take(pass.scratch, rows.count, raw.cols, qkv_.linear.spare()),
               d_qk = pass.take(pass.scratch, rows.count, width + key_width_);
  const Tensor d_q = d_qk.columns(0, width), d_k = d_qk.columns(width, key_width_);
  core_.backward(pass, rows, core, gradient.hidden, {.d_q = d_q, .d_k = d_k, .d_v = v_of(d_raw)}, pairs_of(d_raw));
  rotation_.turn(pass, d_qk, width, true);
  pass.run(ops::NormBackward{q_norm_.weights(pass), raw_q, d_q, d_q});
  pass.run(ops::NormBackward{k_norm_.weights(pass), k_of(raw), d_k, k_of(d_raw)});
  pass.run(ops::SplitHeads{pairs_of(d_raw), d_q, head_size_, true});
  qkv_.backward(pass, rows, in.hidden, qkv_.linear.backward(pass, rows, kept, d_raw),
                propagate ? gradient.hidden : Tensor{});
}

}  // namespace floe

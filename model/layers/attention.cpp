#include "model/layers/attention.h"

namespace floe {

SelfAttention::SelfAttention(ModelBuilder& builder, const AttentionDescription& attention)
    : qkv_(builder, attention.norm, attention.qkv),
      core_(builder, attention),
      q_norm_(builder, attention.q_norm),
      k_norm_(builder, attention.k_norm),
      rotation_(builder, attention.rope, attention.head_size),
      key_width_((qkv_.linear.out() - core_.query_width()) / 2),
      causal_(attention.causal) {}

std::any SelfAttention::prepare(const Pass& pass, const Flow& in, Arena& keep) const {
  const Rows& rows = pass.batch.rows(stream);
  Saved saved{pass.take(keep, rows.count, qkv_.linear.out())};
  saved.qkv_kept = qkv_.forward(pass, rows, in.hidden, saved.qkv, keep);
  Tensor qk = qk_of(saved.qkv);
  if (q_norm_) {
    qk = pass.take(keep, qk.rows, qk.cols);
    rotation_.turn_queries(pass, {q_norm_.weights(pass), q_of(saved.qkv), q_of(qk)});
    rotation_.turn_keys(pass, {k_norm_.weights(pass), k_of(saved.qkv), k_of(qk)});
  } else {
    rotation_.turn(pass, qk, core_.query_width());
  }
  saved.core = core_.attend_to_self(pass, rows, q_of(qk), k_of(qk), v_of(saved.qkv), keep);
  return saved;
}

void SelfAttention::output(const Pass& pass, const Flow& in, const std::any& saved, const Flow& out) const {
  core_.output(pass, std::any_cast<const Saved&>(saved).core, in, out);
}

void SelfAttention::backward(const Pass& pass, const Flow& in, const std::any& saved, Flow& gradient,
                             bool propagate) const {
  const auto& [qkv, qkv_kept, core] = std::any_cast<const Saved&>(saved);
  const Rows& rows = pass.batch.rows(stream);
  const Tensor d_qkv = pass.take(pass.scratch, rows.count, qkv.cols, qkv_.linear.spare());
  const Tensor rope = rotation_.plain_frequencies(pass);
  core_.backward(pass, rows, core, gradient.hidden,
                 {.d_q = q_of(d_qkv), .d_k = k_of(d_qkv), .d_v = v_of(d_qkv), .rope_frequencies = rope});
  if (!rope) rotation_.turn(pass, qk_of(d_qkv), core_.query_width(), true);
  if (q_norm_) {
    pass.run(ops::NormBackward{q_norm_.weights(pass), q_of(qkv), q_of(d_qkv), q_of(d_qkv)});
    pass.run(ops::NormBackward{k_norm_.weights(pass), k_of(qkv), k_of(d_qkv), k_of(d_qkv)});
  }
  qkv_.backward(pass, rows, in.hidden, qkv_.linear.backward(pass, rows, qkv_kept, d_qkv),
                propagate ? gradient.hidden : Tensor{});
}

CrossAttention::CrossAttention(ModelBuilder& builder, const AttentionDescription& attention)
    : q_(builder, attention.norm, {attention.qkv[0]}),
      kv_(builder, {attention.qkv[1], attention.qkv[2]}),
      core_(builder, attention) {}

std::any CrossAttention::prepare(const Pass& pass, const Flow& in, Arena& keep) const {
  const Rows &text = pass.batch.text, &encoder = pass.batch.encoder;
  const int64_t width = core_.query_width();
  const Tensor q = pass.take(keep, text.count, width);
  const Tensor kv = pass.cache ? pass.cache : pass.take(keep, encoder.count, 2 * width);
  const Linear::Operand memory = kv_.prepare(pass, encoder, in.memory, keep);
  if (pass.cache) {
    const Arena::Scope scope(pass.scratch);
    const Tensor fresh = pass.take(pass.scratch, encoder.count, 2 * width);  // of the rows that are new
    kv_.multiply(pass, memory, fresh);
    pass.run(ops::ScatterRows{fresh, pass.batch.encoder_cache_rows, kv});
  } else {
    kv_.multiply(pass, memory, kv);
  }
  Saved saved{q_.forward(pass, text, in.hidden, q, keep), memory.kept};
  saved.core =
      core_.attend(pass, text, {q, kv.columns(0, width), kv.columns(width, width), text.spans, pass.batch.heard}, keep);
  return saved;
}

void CrossAttention::output(const Pass& pass, const Flow& in, const std::any& saved, const Flow& out) const {
  core_.output(pass, std::any_cast<const Saved&>(saved).core, in, out);
}

void CrossAttention::backward(const Pass& pass, const Flow& in, const std::any& saved, Flow& gradient,
                              bool propagate) const {
  const auto& [q, kv, core] = std::any_cast<const Saved&>(saved);
  const Rows &text = pass.batch.text, &encoder = pass.batch.encoder;
  const int64_t width = core_.query_width();
  const Tensor d_q = pass.take(pass.scratch, text.count, width, q_.linear.spare());
  const Tensor d_kv = pass.take(pass.scratch, encoder.count, 2 * width, kv_.spare());
  core_.backward(pass, text, core, gradient.hidden,
                 {.d_q = d_q, .d_k = d_kv.columns(0, width), .d_v = d_kv.columns(width, width)});
  kv_.finish_backward(pass, encoder, {}, in.memory, kv_.backward(pass, encoder, kv, d_kv), gradient.memory);
  q_.backward(pass, text, in.hidden, q_.linear.backward(pass, text, q, d_q), propagate ? gradient.hidden : Tensor{});
}

}  // namespace floe

#include "model/layers/sharing_attention.h"

namespace floe {

SharingAttention::SharingAttention(ModelBuilder& builder, const AttentionDescription& attention, const Sharing& sharing)
    : qkv_(builder, attention.norm, attention.qkv),
      core_(builder, attention),
      q_norm_(builder, attention.q_norm),
      k_norm_(builder, attention.qkv.size() > 1 ? attention.k_norm : Norm::Description{}),
      v_norm_(builder, sharing.v_norm),
      rotation_(builder, attention.rope, attention.head_size),
      key_width_(sharing.key_width),
      column_(sharing.column) {}

std::any SharingAttention::prepare(const Pass& pass, const Flow& in, Arena& keep) const {
  const Rows& rows = pass.batch.text;
  Saved saved{pass.take(keep, rows.count, qkv_.linear.out())};
  saved.kept = qkv_.forward(pass, rows, in.hidden, saved.raw, keep);
  const Tensor q = pass.take(keep, rows.count, core_.query_width());
  const Tensor kv = column_ ? in.memory.columns(*column_, 2 * key_width_) : pass.take(keep, rows.count, 2 * key_width_);
  const Tensor k = kv.columns(0, key_width_), v = kv.columns(key_width_, key_width_);
  rotation_.turn_queries(pass, {q_norm_.weights(pass), q_of(saved.raw), q});
  if (makes_keys()) {
    rotation_.turn_keys(pass, {k_norm_.weights(pass), k_of(saved.raw), k});
    pass.run(ops::Norm{v_norm_.weights(pass), v_of(saved.raw), v});
  }
  saved.core = core_.attend_to_self(pass, rows, q, k, v, keep);
  return saved;
}

void SharingAttention::output(const Pass& pass, const Flow& in, const std::any& saved, const Flow& out) const {
  core_.output(pass, std::any_cast<const Saved&>(saved).core, in, out);
}

// The memory holds the gradient of k and v from before their rotation, which is the same in every layer that has them.
void SharingAttention::backward(const Pass& pass, const Flow& in, const std::any& saved, Flow& gradient,
                                bool propagate) const {
  const auto& [raw, kept, core] = std::any_cast<const Saved&>(saved);
  const Rows& rows = pass.batch.text;
  const Tensor d_raw = pass.take(pass.scratch, rows.count, raw.cols, qkv_.linear.spare()), d_q = q_of(d_raw);
  const Tensor d_kv = pass.take(pass.scratch, rows.count, 2 * key_width_);
  const Tensor d_k = d_kv.columns(0, key_width_), d_v = d_kv.columns(key_width_, key_width_);
  const Tensor rope = rotation_.plain_frequencies(pass);
  core_.backward(pass, rows, core, gradient.hidden, {.d_q = d_q, .d_k = d_k, .d_v = d_v, .rope_frequencies = rope});
  if (!rope) {
    rotation_.turn(pass, d_q, d_q.cols, true);
    rotation_.turn(pass, d_k, 0, true);
  }
  pass.run(ops::NormBackward{q_norm_.weights(pass), q_of(raw), d_q, d_q});
  if (column_) {
    const Tensor from_later = gradient.memory.columns(*column_, d_kv.cols);
    pass.run(ops::Scale{.x = d_kv, .out = makes_keys() ? d_kv : from_later, .addend = from_later});
  }
  if (makes_keys()) {
    pass.run(ops::NormBackward{k_norm_.weights(pass), k_of(raw), d_k, k_of(d_raw)});
    pass.run(ops::NormBackward{v_norm_.weights(pass), v_of(raw), d_v, v_of(d_raw), raw.cols == d_q.cols + key_width_});
  }
  qkv_.backward(pass, rows, in.hidden, qkv_.linear.backward(pass, rows, kept, d_raw),
                propagate ? gradient.hidden : Tensor{});
}

}  // namespace floe

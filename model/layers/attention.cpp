#include "model/layers/attention.h"

#include <utility>

namespace floe {
namespace {

// Runs `attention` into new tensors in `keep`, and readies its result for the output projection.
Linear::Operand attend(const Pass& pass, const Rows& rows, ops::Attention& attention, const Linear& output,
                       Arena& keep) {
  attention.out = pass.take(keep, rows.count, output.in(), output.slots());
  attention.statistics = keep.take(DType::F32, attention.heads(), 2 * rows.count);
  pass.run(attention);
  return output.prepare(pass, rows, attention.out, keep);
}

// Takes dy back through the output projection, then through the attention.
void attend_backward(const Pass& pass, const Rows& rows, ops::AttentionBackward attention, const Linear& output,
                     const Linear::Operand& input, const Tensor& dy) {
  const Arena::Scope scope(pass.scratch);
  attention.d_out = pass.take(pass.scratch, rows.count, output.in());
  output.backward(pass, rows, input.low_rank, dy, attention.d_out);
  project(pass, output.a_projection(pass, rows, input.wide, dy));
  pass.run(attention);
}

}  // namespace

void SelfAttention::load(WeightLoader& loader) {
  qkv_.load(loader);
  output_.load(loader);
  if (options_.q_norm) options_.q_norm->load(loader);
  if (options_.k_norm) options_.k_norm->load(loader);
  if (!options_.rope_frequencies.empty()) rope_frequencies_ = loader.floats(options_.rope_frequencies);
}

std::any SelfAttention::prepare(const Pass& pass, const Flow& in, Arena& keep) const {
  const Rows& rows = pass.batch.rows(stream);
  Saved saved{pass.take(keep, rows.count, qkv_.linear.out())};
  saved.qkv_low_rank = qkv_.forward(pass, rows, in.hidden, saved.qkv, keep);
  Tensor qk = saved.qkv.columns(0, output_.in() + key_width());
  if (options_.q_norm && options_.k_norm) {
    qk = pass.take(keep, qk.rows, qk.cols);
    pass.run(ops::Norm{options_.q_norm->weights, q_of(saved.qkv), q_of(qk)});
    pass.run(ops::Norm{options_.k_norm->weights, k_of(saved.qkv), k_of(qk)});
  }
  if (rope_frequencies_) pass.run(ops::Rope{qk, rows.positions, rope_frequencies_});
  ops::Attention& attention = saved.attention;
  attention = {q_of(qk), k_of(qk), v_of(saved.qkv), rows.spans, rows.spans, options_.head_size, options_.causal};
  if (pass.cache) {
    const Tensor keys = pass.cache.columns(0, key_width()), values = pass.cache.columns(key_width(), key_width());
    pass.run(ops::ScatterRows{std::exchange(attention.k, keys), pass.batch.cache_rows, keys});
    pass.run(ops::ScatterRows{std::exchange(attention.v, values), pass.batch.cache_rows, values});
    attention.keys = pass.batch.cached;
  }
  saved.output = attend(pass, rows, attention, output_, keep);
  return saved;
}

void SelfAttention::output(const Pass& pass, const Flow& in, const std::any& saved, const Flow& out) const {
  output_.multiply(pass, std::any_cast<const Saved&>(saved).output, out.hidden, in.hidden);
}

void SelfAttention::backward(const Pass& pass, const Flow& in, const std::any& saved, Flow& gradient,
                             bool propagate) const {
  const auto& [qkv, qkv_low_rank, attention, output] = std::any_cast<const Saved&>(saved);
  const Rows& rows = pass.batch.rows(stream);
  const Tensor d_qkv = pass.take(pass.scratch, rows.count, qkv.cols, qkv_.linear.slots());
  attend_backward(pass, rows, {attention, {}, q_of(d_qkv), k_of(d_qkv), v_of(d_qkv), rope_frequencies_}, output_,
                  output, gradient.hidden);
  if (options_.q_norm && options_.k_norm) {
    pass.run(ops::NormBackward{options_.q_norm->weights, q_of(qkv), q_of(d_qkv), q_of(d_qkv)});
    pass.run(ops::NormBackward{options_.k_norm->weights, k_of(qkv), k_of(d_qkv), k_of(d_qkv)});
  }
  qkv_.backward(pass, rows, in.hidden, qkv_low_rank, d_qkv, propagate ? gradient.hidden : Tensor{});
}

void CrossAttention::load(WeightLoader& loader) {
  q_.load(loader);
  kv_.load(loader);
  output_.load(loader);
}

std::any CrossAttention::prepare(const Pass& pass, const Flow& in, Arena& keep) const {
  const Rows &text = pass.batch.text, &audio = pass.batch.audio;
  const int64_t width = output_.in();
  const Tensor q = pass.take(keep, text.count, width);
  const Tensor kv = pass.cache ? pass.cache : pass.take(keep, audio.count, 2 * width);
  const Linear::Operand memory = kv_.prepare(pass, audio, in.memory, keep);
  kv_.multiply(pass, memory, kv.row_range(0, audio.count));  // no rows once the cache is filled
  Saved saved{q_.forward(pass, text, in.hidden, q, keep),
              memory.low_rank,
              {q, kv.columns(0, width), kv.columns(width, width), text.spans, audio.spans, head_size_}};
  saved.output = attend(pass, text, saved.attention, output_, keep);
  return saved;
}

void CrossAttention::output(const Pass& pass, const Flow& in, const std::any& saved, const Flow& out) const {
  output_.multiply(pass, std::any_cast<const Saved&>(saved).output, out.hidden, in.hidden);
}

void CrossAttention::backward(const Pass& pass, const Flow& in, const std::any& saved, Flow& gradient,
                              bool propagate) const {
  const auto& [q_low_rank, kv_low_rank, attention, output] = std::any_cast<const Saved&>(saved);
  const Rows &text = pass.batch.text, &audio = pass.batch.audio;
  const int64_t width = output_.in();
  const Tensor d_q = pass.take(pass.scratch, text.count, width, q_.linear.slots());
  const Tensor d_kv = pass.take(pass.scratch, audio.count, 2 * width, kv_.slots());
  attend_backward(pass, text, {attention, {}, d_q, d_kv.columns(0, width), d_kv.columns(width, width)}, output_, output,
                  gradient.hidden);
  kv_.backward(pass, audio, kv_low_rank, d_kv, gradient.memory, true);
  project(pass, kv_.a_projection(pass, audio, in.memory, d_kv));
  q_.backward(pass, text, in.hidden, q_low_rank, d_q, propagate ? gradient.hidden : Tensor{});
}

}  // namespace floe

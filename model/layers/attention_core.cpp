#include "model/layers/attention_core.h"

namespace floe {

AttentionCore::AttentionCore(ModelBuilder& builder, const AttentionDescription& attention)
    : output_(builder, attention.output, attention.ending),
      head_size_(attention.head_size),
      causal_(attention.causal),
      scoring_{attention.scale, attention.window, attention.soft_cap},
      sinks_(builder.exact(attention.sinks, {attention.output.in / head_size_})) {
  builder.model.head_size = std::max(builder.model.head_size, head_size_);
  if (attention.buckets.empty()) return;
  bias_ = builder.model.declared.declare(attention.bias);
  buckets_ = builder.model.declared.declare(FrozenTensor{.indices = attention.buckets});
}

AttentionCore::Saved AttentionCore::attend(const Pass& pass, const Rows& rows, ops::Attention attention, Arena& keep,
                                           const Tensor& gates) const {
  attention.head_size = head_size_;
  attention.causal = causal_;
  attention.out = pass.take(keep, rows.count, query_width(), output_.linear.spare());
  attention.statistics = keep.take(DType::F32, attention.heads(), 2 * rows.count);
  attention.decoding = pass.cache && rows.spans.longest == 1;
  attention.scoring = scoring_;
  attention.scoring.bias = pass.weights[bias_];
  attention.scoring.buckets = pass.weights[buckets_];
  attention.scoring.sinks = pass.weights[sinks_];
  pass.run(attention);
  const Tensor gated = gates ? pass.take(keep, rows.count, query_width(), output_.linear.spare()) : attention.out;
  if (gates) pass.run(ops::GateHeads{gates, attention.out, gated, head_size_});
  const Linear::Operand result = output_.linear.prepare(pass, rows, gated, keep);
  return {attention, result, output_.keep_product(pass, result, keep), gates};
}

AttentionCore::Saved AttentionCore::attend_to_self(const Pass& pass, const Rows& rows, const Tensor& q, const Tensor& k,
                                                   const Tensor& v, Arena& keep, const Tensor& gates) const {
  if (!pass.cache) return attend(pass, rows, {q, k, v, rows.spans, rows.spans}, keep, gates);
  const Tensor keys = pass.cache.columns(0, k.cols), values = pass.cache.columns(k.cols, k.cols);
  ops::Attention attention{q, keys, values, rows.spans, pass.batch.cached};
  attention.joining = {k, v, pass.batch.cache_rows};
  return attend(pass, rows, attention, keep, gates);
}

void AttentionCore::backward(const Pass& pass, const Rows& rows, const Saved& saved, const Tensor& d_out,
                             ops::AttentionBackward wanted, const Tensor& d_gates) const {
  const Arena::Scope scope(pass.scratch);
  wanted.forward = saved.attention;
  wanted.d_out = pass.take(pass.scratch, rows.count, query_width());
  const Tensor d_product = output_.product_gradient(pass, saved.product, d_out);
  const Linear::Operand dy = output_.linear.backward(pass, rows, saved.result.kept, d_product, wanted.d_out);
  const ops::Project a_projection = output_.linear.a_projection(pass, rows, saved.result.wide, dy);
  if (saved.gates) {
    pass.project(a_projection);
    pass.run(ops::GateHeads{saved.gates, saved.attention.out, wanted.d_out, head_size_, d_gates});
  } else {
    wanted.project = pass.with_workspace(a_projection);
  }
  // A micro-batch with more sequences than the planner's may not have the room.
  const int64_t kept_rows = wanted.kept_rows(), kept_columns = ops::AttentionBackward::KeptTile::kQueries;
  if (pass.keeps_scores && kept_rows > 0 && kept_rows * kept_columns * size_of(d_out.dtype) <= pass.scratch.room())
    wanted.kept_scores = pass.take(pass.scratch, kept_rows, kept_columns);
  pass.run(wanted);
}

}  // namespace floe

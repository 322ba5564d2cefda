#include <algorithm>
#include <cmath>
#include <numbers>

#include "kernels/cpu/cpu.h"

namespace floe::cpu {
namespace {

// Queries handled at once, so that memory is linear in a sequence's length.
constexpr int64_t kQueryBlock = 128;

// One head of one sequence.
struct HeadView {
  HeadView(const ops::Attention& attention, int64_t sequence, int64_t query_head)
      : op(attention),
        head(query_head),
        first_query(op.queries.ranges.row<int32_t>(sequence)[0]),
        queries(op.queries.ranges.row<int32_t>(sequence)[1]),
        first_key(op.keys.ranges.row<int32_t>(sequence)[0]),
        keys(op.keys.ranges.row<int32_t>(sequence)[1]),
        scale(1 / std::sqrt(static_cast<float>(op.head_size))) {}

  int64_t visible_keys(int64_t query) const { return op.causal ? query + 1 + keys - queries : keys; }
  Tensor query_rows(const Tensor& all, int64_t first, int64_t count) const {
    return all.row_range(first_query + first, count).columns(head * op.head_size, op.head_size);
  }
  Tensor key_rows(const Tensor& all, int64_t count) const {
    return all.row_range(first_key, count).columns(head / (op.heads() / op.key_heads()) * op.head_size, op.head_size);
  }
  float& log2_sum(int64_t query) const { return op.statistics.row<float>(head)[2 * (first_query + query)]; }

  // Scaled scores [count, keys visible to the last query], in `space`.
  Tensor scores(int64_t first, int64_t count, const Temporary& space) const {
    const Tensor out = space.view.block(0, count, visible_keys(first + count - 1));
    gemm(query_rows(op.q, first, count), false, key_rows(op.k, out.cols), true, out, scale);
    return out;
  }

  const ops::Attention& op;
  int64_t head, first_query, queries, first_key, keys;
  float scale;
};

void attend(const HeadView& view, const Temporary& space) {
  for (int64_t first = 0; first < view.queries; first += kQueryBlock) {
    const int64_t count = std::min(kQueryBlock, view.queries - first);
    const Tensor weights = view.scores(first, count, space), out = view.query_rows(view.op.out, first, count);
    float sums[kQueryBlock];
    for (int64_t i = 0; i < count; ++i) {
      auto* row = weights.row<float>(i);
      const int64_t visible = view.visible_keys(first + i);
      const float most = maximum(row, visible);
      sums[i] = exponentiate(row, visible, most);
      std::fill(row + visible, row + weights.cols, 0.F);
      view.log2_sum(first + i) = most * std::numbers::log2e_v<float> + std::log2(sums[i]);
    }
    gemm(weights, false, view.key_rows(view.op.v, weights.cols), false, out);
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t c = 0; c < out.cols; ++c) out.row<float>(i)[c] /= sums[i];
    }
  }
}

// d_scores = weights * (d_out v' - dot(out, d_out)). Adds to d_k and d_v.
void attend_backward(const ops::AttentionBackward& op, const HeadView& view, const Temporary& space,
                     const Temporary& gradient_space) {
  for (int64_t first = 0; first < view.queries; first += kQueryBlock) {
    const int64_t count = std::min(kQueryBlock, view.queries - first);
    const Tensor weights = view.scores(first, count, space);
    const Tensor d_scores = gradient_space.view.block(0, count, weights.cols);
    const Tensor out = view.query_rows(view.op.out, first, count), d_out = view.query_rows(op.d_out, first, count);
    gemm(d_out, false, view.key_rows(view.op.v, weights.cols), true, d_scores);
    for (int64_t i = 0; i < count; ++i) {
      auto *row = weights.row<float>(i), *d_row = d_scores.row<float>(i);
      const int64_t visible = view.visible_keys(first + i);
      exponentiate(row, visible, view.log2_sum(first + i) * std::numbers::ln2_v<float>);
      std::fill(row + visible, row + weights.cols, 0.F);
      float along = 0;
      for (int64_t c = 0; c < out.cols; ++c) along += out.row<float>(i)[c] * d_out.row<float>(i)[c];
#pragma omp simd
      for (int64_t j = 0; j < weights.cols; ++j) d_row[j] = row[j] * (d_row[j] - along);
    }
    gemm(weights, true, d_out, false, view.key_rows(op.d_v, weights.cols), 1, 1);
    gemm(d_scores, true, view.query_rows(view.op.q, first, count), false, view.key_rows(op.d_k, weights.cols),
         view.scale, 1);
    gemm(d_scores, false, view.key_rows(view.op.k, weights.cols), false, view.query_rows(op.d_q, first, count),
         view.scale);
  }
}

void unrotate(const Tensor& gradient, const ops::Spans& spans, const Tensor& frequencies) {
  for (int64_t sequence = 0; sequence < spans.ranges.rows; ++sequence) {
    const auto* range = spans.ranges.row<int32_t>(sequence);
#pragma omp parallel for
    for (int32_t position = 0; position < range[1]; ++position) {
      rotate(gradient.row<float>(range[0] + position), gradient.cols, static_cast<float>(-position), frequencies);
    }
  }
}

}  // namespace

void run(const ops::Attention& op) {
#pragma omp parallel
  {
    const Temporary space(kQueryBlock, op.keys.longest);
#pragma omp for collapse(2) schedule(dynamic)
    for (int64_t sequence = 0; sequence < op.queries.ranges.rows; ++sequence) {
      for (int64_t head = 0; head < op.heads(); ++head) attend(HeadView(op, sequence, head), space);
    }
  }
}

void run(const ops::AttentionBackward& op) {
  const ops::Attention& forward = op.forward;
  const int64_t group = forward.heads() / forward.key_heads();
  run(ops::Zero{op.d_k});
  run(ops::Zero{op.d_v});
#pragma omp parallel
  {
    const Temporary space(kQueryBlock, forward.keys.longest), gradient_space(kQueryBlock, forward.keys.longest);
#pragma omp for collapse(2) schedule(dynamic)
    for (int64_t sequence = 0; sequence < forward.queries.ranges.rows; ++sequence) {
      for (int64_t key_head = 0; key_head < forward.key_heads(); ++key_head) {
        for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
          attend_backward(op, HeadView(forward, sequence, head), space, gradient_space);
        }
      }
    }
  }
  if (op.rope_frequencies) {
    unrotate(op.d_q, forward.queries, op.rope_frequencies);
    unrotate(op.d_k, forward.keys, op.rope_frequencies);
  }
}

}  // namespace floe::cpu

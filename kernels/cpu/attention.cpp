#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <span>

#include "kernels/cpu/cpu.h"
#include "kernels/position_rules.h"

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
        rule(op) {}

  // A query sees keys first_visible(query)...end_visible(query) - 1.
  int64_t end_visible(int64_t query) const { return op.causal ? query + 1 + keys - queries : keys; }
  int64_t first_visible(int64_t query) const { return std::max<int64_t>(0, end_visible(query) - rule.window); }
  Tensor query_rows(const Tensor& all, int64_t first, int64_t count) const {
    return all.row_range(first_query + first, count).columns(head * op.head_size, op.head_size);
  }
  // Those that any of these queries sees.
  Tensor key_rows(const Tensor& all, int64_t first, int64_t count) const {
    return all.row_range(first_key + first_visible(first), end_visible(first + count - 1) - first_visible(first))
        .columns(head / (op.heads() / op.key_heads()) * op.head_size, op.head_size);
  }
  float& log2_sum(int64_t query) const { return op.statistics.row<float>(head)[2 * (first_query + query)]; }

  // Of these queries with their key_rows(), in `space`.
  Tensor scores(int64_t first, int64_t count, const Temporary& space) const {
    const Tensor k = key_rows(op.k, first, count), out = space.view.block(0, count, k.rows);
    const bool only_scaled = rule.soft_cap == 0 && rule.biases == nullptr;
    gemm(query_rows(op.q, first, count), false, k, true, out, only_scaled ? rule.scale : 1);
    for (int64_t i = 0; i < count && !only_scaled; ++i) {
      auto* row = out.row<float>(i);
      const int64_t distance = first_visible(first) - (first + i + keys - queries);
      for (int64_t j = 0; j < out.cols; ++j)
        row[j] = rule.score(row[j], static_cast<int>(head), static_cast<int>(distance + j)).value;
    }
    return out;
  }

  // What row i of those scores sees. The rest of the row is set to zero.
  std::span<float> visible_part(const Tensor& scores, int64_t first, int64_t i) const {
    auto* row = scores.row<float>(i);
    float *begin = row + first_visible(first + i) - first_visible(first),
          *end = row + end_visible(first + i) - first_visible(first);
    std::fill(row, begin, 0.F);
    std::fill(end, row + scores.cols, 0.F);
    return {begin, end};
  }

  const ops::Attention& op;
  int64_t head, first_query, queries, first_key, keys;
  ScoreRule rule;
};

void attend(const HeadView& view, const Temporary& space) {
  for (int64_t first = 0; first < view.queries; first += kQueryBlock) {
    const int64_t count = std::min(kQueryBlock, view.queries - first);
    const Tensor weights = view.scores(first, count, space), out = view.query_rows(view.op.out, first, count);
    float sums[kQueryBlock];
    for (int64_t i = 0; i < count; ++i) {
      const std::span<float> seen = view.visible_part(weights, first, i);
      const float highest = maximum(seen.data(), std::ssize(seen));
      sums[i] = exponentiate(seen.data(), std::ssize(seen), highest) +
                view.rule.sink_weight(static_cast<int>(view.head), highest * std::numbers::log2e_v<float>);
      view.log2_sum(first + i) = highest * std::numbers::log2e_v<float> + std::log2(sums[i]);
    }
    gemm(weights, false, view.key_rows(view.op.v, first, count), false, out);
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t c = 0; c < out.cols; ++c) out.row<float>(i)[c] /= sums[i];
    }
  }
}

// d_scores = weights * (d_out v' - dot(out, d_out)). Adds to d_k and d_v.
void attend_backward(const ops::AttentionBackward& op, const HeadView& view, const Temporary& space,
                     const Temporary& gradient_space) {
  const float cap = view.rule.soft_cap;
  for (int64_t first = 0; first < view.queries; first += kQueryBlock) {
    const int64_t count = std::min(kQueryBlock, view.queries - first);
    const auto keys_of = [&](const Tensor& all) { return view.key_rows(all, first, count); };
    const Tensor weights = view.scores(first, count, space);
    const Tensor d_scores = gradient_space.view.block(0, count, weights.cols);
    const Tensor out = view.query_rows(view.op.out, first, count), d_out = view.query_rows(op.d_out, first, count);
    gemm(d_out, false, keys_of(view.op.v), true, d_scores);
    for (int64_t i = 0; i < count; ++i) {
      auto *row = weights.row<float>(i), *d_row = d_scores.row<float>(i);
      float along = 0;
      for (int64_t c = 0; c < out.cols; ++c) along += out.row<float>(i)[c] * d_out.row<float>(i)[c];
#pragma omp simd
      for (int64_t j = 0; j < weights.cols; ++j) d_row[j] -= along;
      for (int64_t j = 0; j < weights.cols && cap > 0; ++j) d_row[j] *= 1 - row[j] * row[j] / (cap * cap);
      const std::span<float> seen = view.visible_part(weights, first, i);
      exponentiate(seen.data(), std::ssize(seen), view.log2_sum(first + i) * std::numbers::ln2_v<float>);
#pragma omp simd
      for (int64_t j = 0; j < weights.cols; ++j) d_row[j] *= row[j];
    }
    gemm(weights, true, d_out, false, keys_of(op.d_v), 1, 1);
    gemm(d_scores, true, view.query_rows(view.op.q, first, count), false, keys_of(op.d_k), view.rule.scale, 1);
    gemm(d_scores, false, keys_of(view.op.k), false, view.query_rows(op.d_q, first, count), view.rule.scale);
  }
}

void unrotate(const Tensor& gradient, const ops::Spans& spans, const Tensor& frequencies) {
  std::vector<int32_t> positions(spans.longest);
  std::iota(positions.begin(), positions.end(), 0);
  const Tensor from_zero{reinterpret_cast<std::byte*>(positions.data()), DType::I32, 1, spans.longest, spans.longest};
  for (int64_t sequence = 0; sequence < spans.ranges.rows; ++sequence) {
    const auto* range = spans.ranges.row<int32_t>(sequence);
    run(ops::Rope{gradient.row_range(range[0], range[1]), from_zero, frequencies, 0, true});
  }
}

}  // namespace

void run(const ops::Attention& op) {
  op.for_each_join([](const ops::ScatterRows& join) { run(join); });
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
  if (!op.project.adapters.empty()) run(op.project);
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

void run(const ops::SplitHeads& op) {
  for (int64_t first = 0; first < op.heads.cols; first += op.head_size) {
    const Tensor paired = op.pairs.columns(2 * first, op.head_size), alone = op.heads.columns(first, op.head_size);
    run(op.backward ? ops::Copy{alone, paired} : ops::Copy{paired, alone});
  }
}

void run(const ops::GateHeads& op) {
#pragma omp parallel for
  for (int64_t r = 0; r < op.x.rows; ++r) {
    auto *x = op.x.row<float>(r), *out = op.out.row<float>(r);
    for (int64_t c = 0; c < op.x.cols; ++c) {
      const int64_t gate = c + (c / op.head_size + 1) * op.head_size;
      const float open = logistic(op.pairs.row<float>(r)[gate]);
      if (op.d_pairs) op.d_pairs.row<float>(r)[gate] = out[c] * x[c] * open * (1 - open);
      out[c] = (op.d_pairs ? out[c] : x[c]) * open;
    }
  }
}

}  // namespace floe::cpu

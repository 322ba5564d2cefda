#include "kernels/trials/op_trials.h"

namespace floe {
namespace {

constexpr int32_t kCacheGap = 9;  // rows between sequences

struct AttentionShape {
  std::vector<int32_t> queries, keys;
  int64_t heads, key_heads;
  bool causal, backward;
  bool joins = false;  // the queries bring their own keys to a cache
  int64_t rank = 0;    // of an adapter that reads the output
  bool masked = false;
};

struct ScoringTrial {
  const char* name;
  std::vector<int64_t> head_sizes;
  ops::Scoring scoring;
  bool biased = false, with_sinks = false;
};

// Those of each sequence's last keys, one for each query.
std::vector<int32_t> own_key_rows(const AttentionShape& shape) {
  std::vector<int32_t> rows;
  for (int32_t sequence = 0, end = -kCacheGap; sequence < std::ssize(shape.keys); ++sequence) {
    end += kCacheGap + shape.keys[sequence];
    for (int32_t row = end - shape.queries[sequence]; row < end; ++row) rows.push_back(row);
  }
  return rows;
}

ops::Project a_gradient(OpRig& rig, const Tensor& x, int64_t rank, bool masked) {
  ops::Project op{x, rig.adapters(rank, {{0, x.cols}}), rig.dropout(masked, x.rows)};
  op.coefficients = rig.random(x.rows, rank);
  op.workspace = rig.arena.take(DType::F32, 1, op.tiling().workspace);
  return op;
}

void run_backward(OpRig& rig, const ops::AttentionBackward& op) {
  rig.backend.run(op);
  for (const Tensor& output : {op.d_q, op.d_k, op.d_v}) rig.keep(output);
  for (const ops::LowRank& adapter : op.project.adapters) rig.keep(adapter.gradient);
}

void try_attention(OpRig& rig, const AttentionShape& shape, int64_t head_size, const ScoringTrial& kind) {
  const ops::Spans queries = rig.spans(shape.queries), keys = rig.spans(shape.keys, shape.backward ? 0 : kCacheGap);
  const int64_t key_heads = kind.biased ? shape.heads : shape.key_heads;
  const int64_t width = shape.heads * head_size, key_width = key_heads * head_size;
  const Tensor kv = rig.random(keys.total + (shape.backward ? 0 : 3 * kCacheGap), 2 * key_width, 1, 8);
  ops::Attention op{rig.random(queries.total, width, 1.5F),
                    kv.columns(0, key_width),
                    kv.columns(key_width, key_width),
                    queries,
                    keys,
                    head_size,
                    shape.causal,
                    rig.blank(queries.total, width, 16),
                    rig.floats(shape.heads, 2 * queries.total),
                    queries.longest == 1,
                    kind.scoring};
  if (kind.biased) {
    op.scoring.bias = rig.floats(32, shape.heads);
    op.scoring.buckets = rig.integers_below(2 * 40 + 1, 32);
  }
  if (kind.with_sinks) op.scoring.sinks = rig.floats(1, shape.heads, 2);
  if (shape.joins) {
    op.joining = {rig.random(queries.total, key_width), rig.random(queries.total, key_width, 1, 8),
                  rig.integers(own_key_rows(shape))};
  }
  rig.backend.run(op);
  rig.keep(op.out);
  if (shape.joins) rig.keep(kv);
  if (!shape.backward || kind.scoring.scale > 1) return;  // a sharp softmax's gradient is all rounding
  ops::AttentionBackward backward{op,
                                  rig.random(queries.total, width),
                                  rig.blank(queries.total, width, 8),
                                  rig.blank(keys.total, key_width),
                                  rig.blank(keys.total, key_width),
                                  shape.causal ? rig.floats(1, head_size / 2, 0.5F, true) : Tensor{}};
  if (shape.rank > 0) backward.project = a_gradient(rig, op.out, shape.rank, shape.masked);
  run_backward(rig, backward);
  if (backward.kept_rows() == 0) return;
  backward.kept_scores = rig.blank(backward.kept_rows(), ops::AttentionBackward::KeptTile::kQueries);
  backward.d_out = rig.random(queries.total, width);  // so that the first run's dots are of no use
  for (Tensor* output : {&backward.d_q, &backward.d_k, &backward.d_v}) *output = rig.blank(output->rows, output->cols);
  run_backward(rig, backward);
}

}  // namespace

void add_attention_trials(const AddTrial& add) {
  const std::vector<AttentionShape> shapes{
      {{1, 63, 129, 700, 64, 257}, {1, 63, 129, 700, 64, 257}, 4, 2, true, true, false, 24, true},
      {{131}, {131}, 3, 1, true, true, false, 72},
      {{5}, {5}, 7, 7, true, true},  // with fewer heads, the output's rounding does not average out
      {{97, 390, 2, 192}, {97, 390, 2, 192}, 32, 16, true, true, false, 16},  // many jobs a block
      {{333, 200}, {333, 200}, 3, 3, false, true, false, 8},
      {{130, 1, 329, 64}, {200, 577, 3, 700}, 16, 16, false, true},
      {{70, 200}, {1700, 90}, 2, 2, false, true},  // too many keys for one sweep
      {{7, 70}, {1500, 1500}, 2, 2, false, true},
      {{7, 64}, {1500, 1500}, 2, 2, false, true},  // few queries
      {{1, 1, 40}, {300, 1, 171}, 8, 2, true, false, true},
      {{1, 1, 1}, {517, 1, 30}, 6, 2, true, false},
      {{1, 1, 1}, {64, 1, 193}, 6, 2, true, false, true}};
  add({"attention", "gates"}, [](OpRig& rig) {
    const Tensor pairs = rig.random(21, 144), heads = rig.blank(21, 72, 8), out = rig.blank(21, 72),
                 d_out = rig.random(21, 72), d_pairs = rig.blank(21, 144);
    rig.backend.run(ops::SplitHeads{pairs, heads, 24});
    rig.backend.run(ops::GateHeads{pairs, heads, out, 24});
    rig.backend.run(ops::GateHeads{pairs, heads, d_out, 24, d_pairs});
    rig.backend.run(ops::SplitHeads{d_pairs, d_out, 24, true});
    for (const Tensor& output : {out, d_pairs}) rig.keep(output);
  });
  // The plain kernel takes heads of 8 and 40.
  const std::vector<ScoringTrial> kinds{
      {"", {64, 128, 80, 96, 256, 512, 8, 40}},
      {" in a narrow window, with sinks", {64, 96, 256, 40}, {.window = 24}, false, true},
      {" in a wide window", {64, 128, 256}, {.scale = 0.05F, .window = 300}},
      {" with sharp scores", {64, 128, 256}, {.scale = 8}},  // later tiles lift the softmax's level
      {" with a cap", {128, 256, 40}, {.window = 200, .soft_cap = 2}},
      {" with a bias", {64, 128, 40}, {}, true}};
  for (const ScoringTrial& kind : kinds) {
    for (const int64_t head_size : kind.head_sizes) {
      for (const AttentionShape& shape : shapes) {
        const bool too_slow = shape.heads > 8 && (*kind.name != 0 || head_size % 64 != 0 || head_size > 256);
        if (too_slow || (kind.scoring.window > 0 && !shape.causal)) continue;
        add({"attention",
             fmt::format("heads of {}{}, {} queries and {} keys last", head_size, kind.name, shape.queries.back(),
                         shape.keys.back()),
             2},
            [=](OpRig& rig) { try_attention(rig, shape, head_size, kind); });
      }
    }
  }
}

}  // namespace floe

#pragma once

#include "kernels/ops/linear.h"

namespace floe::ops {

// Where each packed sequence lies among a matrix's rows.
struct Spans {
  Tensor ranges;  // I32 [sequences, 2]: first row, length
  int64_t longest = 0;
  int64_t total = 0;
};

// How the product of a query and a key becomes their score, where that differs from the usual.
struct Scoring {
  float scale = 0;     // 0 for 1 / sqrt(head_size)
  int64_t window = 0;  // when causal: a query sees only its last this many keys; 0 for all
  float soft_cap = 0;  // score = cap * tanh(score / cap); 0 for none
  Tensor bias;         // F32 [buckets, heads], optional, and never with a cap
  Tensor buckets;      // I32 [1, 2 * reach + 1], by the key's position less the query's; the ends reach on
  Tensor sinks;        // F32 [1, heads], optional: one more score in each softmax, which has no value
};

// softmax(q k' / sqrt(head_size)) v for each sequence and head. Key heads may be shared by groups of query heads.
// When causal, a sequence's last query sees its last key, so a cache of earlier keys works. Rows outside every span
// must be finite.
struct Attention {
  Tensor q, k, v;  // [rows, heads * head_size]
  Spans queries, keys;
  int64_t head_size = 0;
  bool causal = false;
  Tensor out;         // like q
  Tensor statistics;  // F32 [heads, 2 * q.rows]: log2 of each softmax's sum, and room for backward's dot(out, d_out)
  // Each sequence has one query, and no statistics are needed. A GPU reads the spans while earlier ops still run.
  bool decoding = false;
  Scoring scoring;
  // Optional, where k and v are a cache: the queries' own keys and values, which join it first as its sequences' last.
  struct Joining {
    Tensor k, v;
    Tensor rows;  // I32 [1, q.rows]: theirs in the cache
  } joining;

  template <class Run>
  void for_each_join(const Run& run) const {
    if (!joining.k) return;
    run(ScatterRows{joining.k, joining.rows, k});
    run(ScatterRows{joining.v, joining.rows, v});
  }
  int64_t heads() const { return q.cols / head_size; }
  int64_t key_heads() const { return k.cols / head_size; }
};

struct AttentionBackward {
  Attention forward;
  Tensor d_out, d_q, d_k, d_v;
  Tensor rope_frequencies;  // optional: also takes d_q and d_k back through Rope, with positions from 0
  Tensor kept_scores;       // optional: [kept_rows(), KeptTile::kQueries]. With it, Hopper finds d_scores only once
  Project project;          // optional: an A's gradient from forward.out. With kept scores, one read serves both

  struct KeptTile {
    static constexpr int kQueries = 128, kKeys = 64, kHeadSize = 128;
  };
  // A sequence of n * kQueries rows fills a triangle of n * (n + 1) tiles. Each kQueries rows get the longest one's
  // n + 1, so that a sequence's first row and its number say where its tiles start.
  int64_t kept_tiles_of_head() const {
    const Spans& spans = forward.queries;
    return (forward.q.rows / KeptTile::kQueries + spans.ranges.rows) *
           (ceil_div(spans.longest, KeptTile::kQueries) + 1);
  }
  // 0 if the op has no use for them.
  int64_t kept_rows() const {
    constexpr int64_t kMostRows = 1 << 25;  // 8 GiB
    const Scoring& scoring = forward.scoring;
    const bool whole_triangle = forward.causal && forward.queries.total == forward.keys.total &&
                                (scoring.window == 0 || scoring.window >= forward.keys.longest);
    const bool suits =
        whole_triangle && forward.head_size == KeptTile::kHeadSize && scoring.soft_cap == 0 && !scoring.bias;
    const int64_t rows = forward.heads() * kept_tiles_of_head() * KeptTile::kKeys;
    return suits && rows <= kMostRows ? rows : 0;
  }
};

// In `pairs`, each head is followed by its gate. Copies the heads out, or if `backward`, in.
struct SplitHeads {
  Tensor pairs, heads;
  int64_t head_size = 0;
  bool backward = false;
};

// out = x * sigmoid(those gates). With d_pairs it is the backward pass: `out` holds d_out, and becomes d_x.
struct GateHeads {
  Tensor pairs, x, out;
  int64_t head_size = 0;
  Tensor d_pairs;  // only its gates are written
};

}  // namespace floe::ops

#pragma once

// Flash attention over packed sequences. Backward is two sweeps, one for the queries' gradient and one for the keys'
// and values'. That repeats two products, but needs no atomic sums, and always gives the same bits. On Hopper, narrow
// heads can take one sweep instead, whose jobs add to d_q in any order, and with memory to spare the key sweep of heads
// of 128 can keep d_scores for d_q.

#include "kernels/cuda/attention_products.cuh"
#include "kernels/cuda/attention_softmax.cuh"

namespace floe::cuda {

template <class T>
struct AttentionProblem {
  AttentionJobs jobs;
  CUtensorMap d_q_sum;   // for AllGradients
  Matrix<T> results[2];  // out; d_q; or d_k and d_v
  const float* rope_frequencies;
  ScoreRule rule;
  uint4* kept_scores;
};

template <class T, int kCount>
__device__ __forceinline__ void pack_all(const float* values, uint32_t (&pairs)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pairs[i] = pack<T>(values[2 * i], values[2 * i + 1]);
}

template <int kHead, int kSlabs>
using HeadSums = float[kSlabs][Slabs<kHead>::kColumns / 2];

template <int kHead, int kSlabs>
__device__ __forceinline__ int first_slab_of(const Job& job) {
  return kSlabs < Slabs<kHead>::kCount ? job.first_slab : 0;
}

// Writes a job's own rows, within the sequence `span`.
template <class T, int kHead, int kSlabs>
__device__ __forceinline__ void write_head(const HeadSums<kHead, kSlabs>& sums, Matrix<T> out, int2 span,
                                           const Job& job) {
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    write_accumulator<T>(sums[slab], [&](int row, int within, uint4 values) {
      const int column = Slabs<kHead>::column(first_slab_of<kHead, kSlabs>(job) + slab, within);
      row += job.first + 16 * warp();
      if (row < span.y && (kHead % 64 == 0 || column < kHead))
        store_raw(out.at(span.x + row, job.head * kHead + column), values);
    });
  }
}

// Whether d_scores and `along` have the scores' scale in them, which spares it every share of d_q. fp16 might
// underflow.
template <class T, Sweep kSweep>
constexpr bool kScalesEarly = (kSweep == Sweep::AllGradients) && std::is_same_v<T, bfloat>;

// Applies the scores' scale to the gradient of q or k, unless it has that, and undoes RoPE's rotation.
template <class T, int kHead, bool kScaled = false, int kSlabs>
__device__ __forceinline__ void finish_gradient(HeadSums<kHead, kSlabs>& gradients, const AttentionProblem<T>& problem,
                                                const Job& job) {
  constexpr int kPairs = (kHead < 128 ? kHead : 128) / 4;  // that a lane has in a slab
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    auto& gradient = gradients[slab];
    for (float& value : gradient) value *= kScaled ? 1 : problem.rule.scale;
    if (problem.rope_frequencies == nullptr) continue;
    const float* frequencies = problem.rope_frequencies + 64 * (first_slab_of<kHead, kSlabs>(job) + slab);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float angle = __fmul_rn(job.first + own_row(lower_of(i)), frequencies[column_of(i)]);
      const float turns = rintf(angle * 0.159154943F);
      const float reduced = fmaf(turns, 1.74845553e-7F, fmaf(turns, -6.28318548F, angle));  // 2 pi in two parts
      const float cos = __cosf(reduced), sin = __sinf(reduced), low = gradient[i], high = gradient[i + kPairs];
      gradient[i] = low * cos + high * sin;
      gradient[i + kPairs] = high * cos - low * sin;
    }
  }
}

template <int kSlabs, int kCount>
__device__ __forceinline__ void scale_rows(float (&sums)[kSlabs][kCount], const float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < kSlabs * kCount; ++i) sums[i / kCount][i % kCount] *= factors[lower_of(i)];
}

// A lane's share of dot(out, d_out), for each of its two rows.
template <class T, int kHead, class Stream>
__device__ __forceinline__ void add_dots(float (&dots)[2], const AttentionJobs& jobs, const Job& job, Stream& stream) {
  if constexpr (attention_tiling(kArchitecture, Sweep::QueryGradient, kHead).own_matrices() == 3) {
#pragma unroll
    for (int k = 0; k < kHead; k += 16) {
      const Eight d_out = unpack<T>(stream.own(1).left(16 * warp(), k)),
                  out = unpack<T>(stream.own(2).left(16 * warp(), k));
      for (int i = 0; i < 8; ++i) dots[lower_of(i)] += d_out[i] * out[i];
    }
  } else {
#pragma unroll
    for (int piece = 0; piece < kHead / 16; ++piece) {
      const int row = job.queries.x + min(job.first + own_row(piece % 2), job.queries.y - 1);
      const int column = job.head * kHead + piece / 2 * 32 + lane() % 4 * 8;
      const Eight d_out = unpack<T>(load_raw(jobs.own[1].matrix.at(row, column))),
                  out = unpack<T>(load_raw(jobs.own[2].matrix.at(row, column)));
      for (int i = 0; i < 8; ++i) dots[piece % 2] += d_out[i] * out[i];
    }
  }
}

template <class T, int kHead, Scores kScores, class Stream>
__device__ __forceinline__ void attend(const AttentionProblem<T>& problem, const Job& job, Stream& stream) {
  constexpr int kStep = Stream::kStep;
  const float to_log2 = factor_to_log2<kScores>(problem.rule);
  HeadSums<kHead, Stream::kSlabs> out = {};
  float scores[kStep / 2] = {};
  uint32_t weights[kStep / 4] = {};
  RunningSoftmax softmax;
  const ScoreMask<false, kStep> mask(job, problem.jobs.window);
  const auto q = stream.template left<0>();
  int first_key = uniform(job.begin);
  bool rose = false;
  const auto weigh = [&](unsigned tile) {
    rose = softmax.weigh<T>(scores, to_log2, [&](bool again) {
      if (again) score_as_warp<T, kHead>(scores, q, stream.streamed(tile, 0));
      adjust<kScores, false>(scores, problem.rule, job, first_key, [](int, float) {});
      mask.apply(scores, first_key);
    });
    first_key += kStep;
  };
  const auto settle = [&](unsigned) {
    pack_all<T>(scores, weights);
    if (rose) scale_rows(out, softmax.shrink);
  };
  stream.sweep([&](unsigned tile) { score<T, kHead>(scores, q, stream.streamed(tile, 0)); }, weigh, settle,
               [&](unsigned tile) { mix<T, kHead>(out, weights, stream.streamed(tile, 1), job.first_slab); }, scores,
               out, weights);

  float inverses[2];
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    const int query = job.first + own_row(lower);
    const float level = softmax.level[lower];
    const float total = reduce<4>(softmax.sum[lower], Add{}) + problem.rule.sink_weight(job.head, level);
    if (lane() % 4 == 0 && query < job.queries.y) {
      *problem.jobs.statistics.at(job.head, job.queries.x + query) = {level + __log2f(total), 0};
    }
    inverses[lower] = __fdividef(1, total);
  }
  scale_rows(out, inverses);
  write_head<T, kHead>(out, problem.results[0], job.queries, job);
}

// d_scores = weights * (d_out v' - along), where along = dot(out, d_out); d_q = d_scores k. Keeps `along` for the keys.
template <class T, int kHead, Scores kScores, class Stream>
__device__ __forceinline__ void query_gradient(const AttentionProblem<T>& problem, const Job& job, Stream& stream) {
  constexpr int kStep = Stream::kStep;
  const auto statistics = [&](int lower) {
    return problem.jobs.statistics.at(job.head, job.queries.x + min(job.first + own_row(lower), job.queries.y - 1));
  };
  const float log2_sum[2] = {statistics(0)->x, statistics(1)->x};
  float along[2] = {};
  add_dots<T, kHead>(along, problem.jobs, job, stream);
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    along[lower] = reduce<4>(along[lower], Add{});
    if (lane() % 4 == 0 && job.first + own_row(lower) < job.queries.y) statistics(lower)->y = along[lower];
  }

  const float to_log2 = factor_to_log2<kScores>(problem.rule);
  HeadSums<kHead, Stream::kSlabs> d_q = {};
  float products[2][kStep / 2] = {};
  auto &scores = products[0], &d_weights = products[1];
  uint32_t d_scores[kStep / 4] = {};
  const auto q = stream.template left<0>();
  const auto d_out = stream.template left<1>();
  const ScoreMask<false, kStep> mask(job, problem.jobs.window);
  const auto score_tile = [&](unsigned tile) {
    score<T, kHead>(scores, q, stream.streamed(tile, 0));
    score<T, kHead>(d_weights, d_out, stream.streamed(tile, 1));
  };
  int first_key = uniform(job.begin);
  const auto weigh = [&](unsigned) {
#pragma unroll
    for (int i = 0; i < kStep / 2; ++i) d_weights[i] -= along[lower_of(i)];
    adjust<kScores, false>(scores, problem.rule, job, first_key, [&](int i, float slope) { d_weights[i] *= slope; });
    mask.apply(scores, first_key);
    first_key += kStep;
#pragma unroll
    for (int i = 0; i < kStep / 2; ++i) {
      scores[i] = fast_exp2(scores[i] * to_log2 - log2_sum[lower_of(i)]) * d_weights[i];
    }
  };
  stream.sweep(
      score_tile, weigh, [&](unsigned) { pack_all<T>(scores, d_scores); },
      [&](unsigned tile) { mix<T, kHead>(d_q, d_scores, stream.streamed(tile, 0), job.first_slab); }, products, d_q,
      d_scores);
  finish_gradient<T, kHead>(d_q, problem, job);
  write_head<T, kHead>(d_q, problem.results[0], job.queries, job);
}

// d_q = d_scores k, from KeptScores.
template <class T, int kHead, class Stream>
__device__ __forceinline__ void kept_query_gradient(const AttentionProblem<T>& problem, const Job& job,
                                                    Stream& stream) {
  HeadSums<kHead, Stream::kSlabs> d_q = {};
  uint32_t d_scores[Stream::kStep / 4] = {};
  stream.sweep([](unsigned) {}, [](unsigned) {},
               [&](unsigned tile) { KeptScores::get(stream.streamed(tile, 1), d_scores); },
               [&](unsigned tile) { mix<T, kHead>(d_q, d_scores, stream.streamed(tile, 0), 0); }, d_scores, d_q);
  finish_gradient<T, kHead>(d_q, problem, job);
  write_head<T, kHead>(d_q, problem.results[0], job.queries, job);
}

// A pair of gradients times their weights. bf16 multiplies them packed; fp16 might overflow before they are weighted.
template <class T>
__device__ __forceinline__ uint32_t weighted(uint32_t weights, float low, float high) {
  if constexpr (std::is_same_v<T, half>) {
    return pack<T>(unpack<T>(weights).x * low, unpack<T>(weights).y * high);
  } else {
    const __nv_bfloat162 pair = reinterpret_cast<const __nv_bfloat162&>(weights) * __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

// The same, transposed: d_v = weights' d_out and d_k = d_scores' q, summed over the query heads that share these keys.
// The scores and the weights' gradient take turns in the same registers, which leaves room for wider tiles.
template <class T, int kHead, Scores kScores, bool kKeys, bool kValues, Sweep kSweep, class Stream>
__device__ __forceinline__ void key_gradient(const AttentionProblem<T>& problem, const Job& job, Stream& stream) {
  constexpr int kStep = Stream::kStep;
  constexpr bool kQueries = kSweep == Sweep::AllGradients, kKeeps = kSweep == Sweep::KeepingKeyGradient;
  const auto statistics = [&](unsigned tile, int which, int i) {
    return *reinterpret_cast<const float2*>(stream.statistics(tile, which) + column_of(i));
  };
  const float to_log2 = factor_to_log2<kScores>(problem.rule);
  HeadSums<kHead, Stream::kSlabs> sums[kKeys + kValues] = {};
  auto &d_k = sums[0], &d_v = sums[kKeys && kValues];
  float scores[kStep / 2] = {};
  uint32_t weights[kStep / 4] = {}, slopes[kStep / 4] = {};  // of a cap, as pairs of halves
  const auto k = stream.template left<0>();
  const auto v = stream.template left<1>();
  const ScoreMask<true, kStep> mask(job, problem.jobs.window);
  const int begin = uniform(job.begin), end = uniform(job.end);
  const int first_key = job.first + 16 * warp();
  int first_query = begin;
  unsigned first_kept = 0;
  if constexpr (kKeeps) {
    first_kept = uniform((job.first_kept + KeptScores::tile(0, first_key, end)) * KeptScores::kOperands +
                         KeptScores::operand(0, first_key));
  }
  const auto weigh = [&](unsigned tile) {
    float even_slope = 0;
    adjust<kScores, true>(scores, problem.rule, job, first_query, [&](int i, float slope) {
      if (i % 2 == 1) slopes[i / 2] = pack<half>(even_slope, slope);
      even_slope = slope;
    });
    mask.apply(scores, first_query);
#pragma unroll
    for (int i = 0; i < kStep / 2; i += 2) {
      const float2 log2_sum = statistics(tile, 0, i);
      scores[i] = fast_exp2(scores[i] * to_log2 - log2_sum.x);
      scores[i + 1] = fast_exp2(scores[i + 1] * to_log2 - log2_sum.y);
    }
  };
  // A tile's d_q is put off by one, so that the other groups are seldom waited for.
  const auto take_queries = [&](unsigned tile, int tile_query) {
    if constexpr (kQueries) {
      if (!stream.template mix_passed<T>(tile, scores)) return;
      for (float& value : scores) value *= kScalesEarly<T, kSweep> ? 1 : problem.rule.scale;
      // Rows past the sequence's end are zeros.
      stream.template add_to_sum<T>(scores, problem.d_q_sum, {job.queries.x + tile_query + warp() % 4 * 16, job.head});
    }
  };
  const auto settle = [&](unsigned tile) {
    pack_all<T>(scores, weights);
    if constexpr (!kKeys) return;
    const auto centre = [&] {
      const float scale = kScalesEarly<T, kSweep> ? problem.rule.scale : 1;
#pragma unroll
      for (int i = 0; i < kStep / 2; i += 2) {
        const float2 along = statistics(tile, 1, i);
        const float2 slope = kScores == Scores::Capped ? unpack<half>(slopes[i / 2]) : float2{1, 1};
        scores[i] = slope.x * (scores[i] * scale - along.x);
        scores[i + 1] = slope.y * (scores[i + 1] * scale - along.y);
      }
    };
    stream.multiply(
        tile, [&] { score<T, kHead>(scores, v, stream.streamed(tile, 1)); },
        [&] {
          if constexpr (kValues) mix<T, kHead>(d_v, weights, stream.streamed(tile, 1), job.first_slab);
        },
        centre, scores, d_v, weights);
#pragma unroll
    for (int i = 0; i < kStep / 4; ++i) weights[i] = weighted<T>(weights[i], scores[2 * i], scores[2 * i + 1]);
    if constexpr (kQueries) {
      stream.pass_on(tile, weights);
      if (first_query > begin) take_queries(tile - 1, first_query - kStep);
    }
    if constexpr (kKeeps)
      KeptScores::put(problem.kept_scores, first_kept + KeptScores::operand(first_query, 0), end - first_query,
                      weights);
  };
  const auto settle_and_advance = [&](unsigned tile) {
    settle(tile);
    first_query += kStep;
    if (kQueries || first_query < end) return;
    first_query = begin;  // of the group's next head
    first_kept += problem.jobs.kept_tiles * KeptScores::kOperands;
  };
  stream.sweep(
      [&](unsigned tile) { score<T, kHead>(scores, k, stream.streamed(tile, 0)); }, weigh, settle_and_advance,
      [&](unsigned tile) { mix<T, kHead>(d_k, weights, stream.streamed(tile, kKeys ? 0 : 1), job.first_slab); }, scores,
      d_k, weights);
  if constexpr (kQueries) take_queries(stream.last_tile(), first_query - kStep);
  if constexpr (kValues) write_head<T, kHead>(d_v, problem.results[1], job.keys, job);
  if constexpr (!kKeys) return;
  finish_gradient<T, kHead, kScalesEarly<T, kSweep>>(d_k, problem, job);
  write_head<T, kHead>(d_k, problem.results[0], job.keys, job);
}

}  // namespace floe::cuda

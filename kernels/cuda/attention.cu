// Flash attention over packed sequences. Backward is two sweeps, one for the queries' gradient and one for the keys'
// and values'. That repeats two products, but needs no atomics and no fp32 buffer, and always gives the same bits.

#include <cudaTypedefs.h>

#include <numeric>
#include <utility>

#include "kernels/cuda/attention_products.cuh"

namespace floe::cuda {
namespace {

template <class T>
struct Problem {
  TileSource own[2], streamed[2];
  const int2 *queries, *keys;  // first row and length of each sequence
  Matrix<float2> statistics;
  Matrix<T> out, d_out, gradients[2];
  const float* rope_frequencies;
  int group;  // query heads per key head
  int heads_at_once;
  float scale;
  bool causal;
};

// A block's sequence and head. Blocks start a few heads at a time, which keeps the streamed rows in cache.
struct Place {
  template <class T>
  __device__ __forceinline__ explicit Place(const Problem<T>& problem)
      : queries(problem.queries[blockIdx.x / problem.heads_at_once]),
        keys(problem.keys[blockIdx.x / problem.heads_at_once]),
        head(blockIdx.z * problem.heads_at_once + blockIdx.x % problem.heads_at_once),
        lead(problem.causal ? keys.y - queries.y : keys.y) {}

  __device__ __forceinline__ int visible_keys(int query) const { return min(keys.y, query + lead + 1); }

  int2 queries, keys;
  int head;
  int lead;  // query i sees keys 0...i + lead
};

constexpr float kLog2E = 1.44269504F;

// For accumulator entry i: which of this lane's two rows it is in, and its column.
__device__ __forceinline__ int lower_of(int i) { return i / 2 % 2; }
__device__ __forceinline__ int column_of(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }
__device__ __forceinline__ int own_row(int lower) { return 16 * warp() + lane() / 4 + 8 * lower; }

__device__ __forceinline__ float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The tiles of keys and values that the queries from `first` on can see.
template <Sweep kSweep, int kHead, class T>
__device__ __forceinline__ auto stream_keys(const Problem<T>& problem, const Place& place, int first) {
  constexpr AttentionTiling kTiling = attention_tiling(kArchitecture, kSweep, kHead);
  constexpr int kStep = kTiling.step;
  const auto locate = [row = place.keys.x, column = place.head / problem.group * kHead](int i) {
    return Corner{row + i * kStep, column};
  };
  return TileStream<kSweep, kHead, decltype(locate)>(
      problem.own, {place.queries.x + first, place.head * kHead}, problem.streamed,
      (place.visible_keys(first + kTiling.rows() - 1) + kStep - 1) / kStep, locate);
}

template <int kCount>
__device__ __forceinline__ void hide_keys(float (&scores)[kCount], const Place& place, int first_query, int first_key) {
  if (first_key + 2 * kCount <= place.visible_keys(first_query + 16 * warp())) return;
  const int visible[2] = {place.visible_keys(first_query + own_row(0)) - first_key,
                          place.visible_keys(first_query + own_row(1)) - first_key};
#pragma unroll
  for (int i = 0; i < kCount; ++i) scores[i] = column_of(i) < visible[lower_of(i)] ? scores[i] : -INFINITY;
}

// Writes the block's rows, from `first` on within the sequence `span`, to one head's columns.
template <class T, int kCount>
__device__ __forceinline__ void write_head(const float (&sum)[kCount], Matrix<T> out, int2 span, int first, int head) {
  write_accumulator<T>(sum, [&](int row, int column, uint4 values) {
    row += first + 16 * warp();
    if (row < span.y) store_raw(out.at(span.x + row, head * 2 * kCount + column), values);
  });
}

// Applies the scores' scale to the gradient of q or k, and undoes RoPE's rotation.
template <class T, int kCount>
__device__ __forceinline__ void finish_gradient(float (&gradient)[kCount], const Problem<T>& problem, int first) {
  for (float& value : gradient) value *= problem.scale;
  if (problem.rope_frequencies == nullptr) return;
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    const float angle = __fmul_rn(first + own_row(lower_of(i)), problem.rope_frequencies[column_of(i)]);
    const float turns = rintf(angle * 0.159154943F);
    const float reduced = fmaf(turns, 1.74845553e-7F, fmaf(turns, -6.28318548F, angle));  // 2 pi in two parts
    const float cos = __cosf(reduced), sin = __sinf(reduced), low = gradient[i], high = gradient[i + kCount / 2];
    gradient[i] = low * cos + high * sin;
    gradient[i + kCount / 2] = high * cos - low * sin;
  }
}

#define FLOE_SWEEP_KERNEL(sweep) \
  template <class T, int kHead>  \
  __global__ void __launch_bounds__(attention_tiling(kArchitecture, sweep, kHead).threads(), 1)

FLOE_SWEEP_KERNEL(Sweep::Forward) forward_kernel(const __grid_constant__ Problem<T> problem) {
  follow_previous_kernel();
  constexpr AttentionTiling kTiling = attention_tiling(kArchitecture, Sweep::Forward, kHead);
  constexpr int kStep = kTiling.step;
  const Place place(problem);
  const int first = (gridDim.y - 1 - blockIdx.y) * kTiling.rows();  // the longest sweeps start first
  if (first >= place.queries.y) return;
  const auto tiles = stream_keys<Sweep::Forward, kHead>(problem, place, first);

  const float to_log2 = problem.scale * kLog2E;
  float out[kHead / 2] = {}, scores[kStep / 2] = {}, most[2] = {-INFINITY, -INFINITY}, sum[2] = {};
  uint32_t weights[kStep / 4] = {};
  const auto weigh = [&](int tile) {
    hide_keys(scores, place, first, tile * kStep);
    float new_most[2] = {-INFINITY, -INFINITY}, shrink[2];
#pragma unroll
    for (int i = 0; i < kStep / 2; ++i) new_most[lower_of(i)] = fmaxf(new_most[lower_of(i)], scores[i]);
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      new_most[lower] = fmaxf(most[lower], reduce<4>(new_most[lower], Max{}) * to_log2);
      shrink[lower] = exp2_fast(most[lower] - new_most[lower]);
      most[lower] = new_most[lower];
      sum[lower] *= shrink[lower];
    }
#pragma unroll
    for (int i = 0; i < kStep / 2; i += 2) {
      const float a = exp2_fast(scores[i] * to_log2 - most[lower_of(i)]);
      const float b = exp2_fast(scores[i + 1] * to_log2 - most[lower_of(i)]);
      sum[lower_of(i)] += a + b;
      weights[i / 2] = pack<T>(a, b);
    }
#pragma unroll
    for (int i = 0; i < kHead / 2; ++i) out[i] *= shrink[lower_of(i)];
  };
  sweep(
      tiles, [&](int tile) { score<T, kHead>(scores, tiles.own(0), tiles.tile(tile, 0)); }, weigh,
      [&](int tile) { mix<T, kHead>(out, weights, tiles.tile(tile, 1)); }, out, scores, weights);

#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    const int query = first + own_row(lower);
    const float total = reduce<4>(sum[lower], Add{});
    if (lane() % 4 == 0 && query < place.queries.y) {
      *problem.statistics.at(place.head, place.queries.x + query) = {most[lower] + __log2f(total), 0};
    }
    sum[lower] = __frcp_rn(total);
  }
#pragma unroll
  for (int i = 0; i < kHead / 2; ++i) out[i] *= sum[lower_of(i)];
  write_head(out, problem.out, place.queries, first, place.head);
}

// d_scores = weights * (d_out v' - along), where along = dot(out, d_out); d_q = d_scores k. Keeps `along` for the keys.
FLOE_SWEEP_KERNEL(Sweep::QueryGradient) query_gradient_kernel(const __grid_constant__ Problem<T> problem) {
  follow_previous_kernel();
  constexpr AttentionTiling kTiling = attention_tiling(kArchitecture, Sweep::QueryGradient, kHead);
  constexpr int kStep = kTiling.step;
  const Place place(problem);
  const int first = (gridDim.y - 1 - blockIdx.y) * kTiling.rows();
  if (first >= place.queries.y) return;
  const auto tiles = stream_keys<Sweep::QueryGradient, kHead>(problem, place, first);

  float log2_sum[2], along[2] = {};
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    const int row = place.queries.x + min(first + own_row(lower), place.queries.y - 1);
    log2_sum[lower] = problem.statistics.at(place.head, row)->x;
#pragma unroll
    for (int part = 0; part < kHead; part += 32) {
      const int column = place.head * kHead + part + lane() % 4 * 8;
      const Eight out = load(problem.out.at(row, column)), d_out = load(problem.d_out.at(row, column));
      for (int i = 0; i < 8; ++i) along[lower] += out[i] * d_out[i];
    }
  }
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    const int query = first + own_row(lower);
    along[lower] = reduce<4>(along[lower], Add{});
    if (lane() % 4 == 0 && query < place.queries.y) {
      problem.statistics.at(place.head, place.queries.x + query)->y = along[lower];
    }
  }

  const float to_log2 = problem.scale * kLog2E;
  float d_q[kHead / 2] = {}, scores[kStep / 2] = {}, d_weights[kStep / 2] = {};
  uint32_t d_scores[kStep / 4] = {};
  const auto score_tile = [&](int tile) {
    score<T, kHead>(scores, tiles.own(0), tiles.tile(tile, 0));
    score<T, kHead>(d_weights, tiles.own(1), tiles.tile(tile, 1));
  };
  const auto weigh = [&](int tile) {
    hide_keys(scores, place, first, tile * kStep);
    const auto d_score = [&](int i) {
      return exp2_fast(scores[i] * to_log2 - log2_sum[lower_of(i)]) * (d_weights[i] - along[lower_of(i)]);
    };
#pragma unroll
    for (int i = 0; i < kStep / 2; i += 2) d_scores[i / 2] = pack<T>(d_score(i), d_score(i + 1));
  };
  sweep(
      tiles, score_tile, weigh, [&](int tile) { mix<T, kHead>(d_q, d_scores, tiles.tile(tile, 0)); }, d_q, scores,
      d_weights, d_scores);
  finish_gradient(d_q, problem, first);
  write_head(d_q, problem.gradients[0], place.queries, first, place.head);
}

// The same, transposed: d_v = weights' d_out and d_k = d_scores' q, summed over the query heads that share these keys.
FLOE_SWEEP_KERNEL(Sweep::KeyGradient) key_gradient_kernel(const __grid_constant__ Problem<T> problem) {
  follow_previous_kernel();
  constexpr AttentionTiling kTiling = attention_tiling(kArchitecture, Sweep::KeyGradient, kHead);
  constexpr int kStep = kTiling.step;
  const Place place(problem);
  const int first = blockIdx.y * kTiling.rows();
  if (first >= place.keys.y) return;
  const int first_query = max(0, first - place.lead), per_head = (place.queries.y - first_query + kStep - 1) / kStep;
  const int first_head = place.head * problem.group;
  const auto locate = [=, row = place.queries.x + first_query](int i) {
    return Corner{row + i % per_head * kStep, (first_head + i / per_head) * kHead};
  };
  const TileStream<Sweep::KeyGradient, kHead, decltype(locate)> tiles(
      problem.own, {place.keys.x + first, place.head * kHead}, problem.streamed, per_head * problem.group, locate);

  // Statistics belong to columns here. Each warp fetches a tile's one tile ahead, and spreads them through its strip.
  float2* strip = reinterpret_cast<float2*>(shared_memory + kTiling.strips_start()) + warp() * kStep;
  float2 fetched[kStep / 32];
  int head = first_head, query = first_query;
  const auto fetch_statistics = [&] {
#pragma unroll
    for (int i = 0; i < kStep / 32; ++i) {
      const int at = query + 32 * i + lane();
      const bool inside = at < place.queries.y && head < first_head + problem.group;
      fetched[i] = inside ? *problem.statistics.at(head, place.queries.x + at) : float2{INFINITY, 0};
    }
  };
  fetch_statistics();

  const float to_log2 = problem.scale * kLog2E;
  float d_k[kHead / 2] = {}, d_v[kHead / 2] = {}, scores[kStep / 2] = {}, d_weights[kStep / 2] = {};
  uint32_t weights[kStep / 4] = {}, d_scores[kStep / 4] = {};
  const auto score_tile = [&](int tile) {
    score<T, kHead>(scores, tiles.own(0), tiles.tile(tile, 0));
    score<T, kHead>(d_weights, tiles.own(1), tiles.tile(tile, 1));
  };
  const auto weigh = [&](int) {
    __syncwarp();
    for (int i = 0; i < kStep / 32; ++i) strip[32 * i + lane()] = fetched[i];
    __syncwarp();
    const int blind = first - place.lead - query;  // key `first` is hidden from this many of the tile's queries
    if (blind + 16 * warp() + 15 > 0) {
#pragma unroll
      for (int i = 0; i < kStep / 2; ++i)
        scores[i] = column_of(i) < blind + own_row(lower_of(i)) ? -INFINITY : scores[i];
    }
    query += kStep;
    if (query >= place.queries.y) {
      query = first_query;
      ++head;
    }
    fetch_statistics();
#pragma unroll
    for (int i = 0; i < kStep / 2; i += 2) {
      const float4 pair = *reinterpret_cast<const float4*>(strip + column_of(i));  // log2_sum and along, twice
      const float a = exp2_fast(scores[i] * to_log2 - pair.x), b = exp2_fast(scores[i + 1] * to_log2 - pair.z);
      weights[i / 2] = pack<T>(a, b);
      d_scores[i / 2] = pack<T>(a * (d_weights[i] - pair.y), b * (d_weights[i + 1] - pair.w));
    }
  };
  const auto mix_tile = [&](int tile) {
    mix<T, kHead>(d_v, weights, tiles.tile(tile, 1));
    mix<T, kHead>(d_k, d_scores, tiles.tile(tile, 0));
  };
  sweep(tiles, score_tile, weigh, mix_tile, d_k, d_v, scores, d_weights, weights, d_scores);
  write_head(d_v, problem.gradients[1], place.keys, first, place.head);
  finish_gradient(d_k, problem, first);
  write_head(d_k, problem.gradients[0], place.keys, first, place.head);
}

TileSource tile_source(const Tensor& tensor, int tile_rows) {
  TileSource source{{}, tensor};
  if (kernel_architecture() != 90 || !tensor) return source;
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint64_t size[] = {static_cast<cuuint64_t>(tensor.cols), static_cast<cuuint64_t>(tensor.rows)};
  const cuuint64_t row_bytes = tensor.stride * 2;
  const cuuint32_t box[] = {64, static_cast<cuuint32_t>(tile_rows)}, steps[] = {1, 1};
  FLOE_CHECK(encode(&source.map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, tensor.data, size, &row_bytes, box, steps,
                    CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS);
  return source;
}

template <class T, int kHead>
void launch_sweep(Sweep sweep, const ops::AttentionBackward& op) {
  const ops::Attention& forward = op.forward;
  const AttentionTiling tiling = attention_tiling(kernel_architecture(), sweep, kHead);
  const bool owns_keys = sweep == Sweep::KeyGradient;
  const int query_rows = owns_keys ? tiling.step : tiling.rows(), key_rows = owns_keys ? tiling.rows() : tiling.step;
  const int64_t heads = owns_keys ? forward.key_heads() : forward.heads();
  Problem<T> problem{{tile_source(forward.q, query_rows), tile_source(op.d_out, query_rows)},
                     {tile_source(forward.k, key_rows), tile_source(forward.v, key_rows)},
                     reinterpret_cast<const int2*>(forward.queries.ranges.data),
                     reinterpret_cast<const int2*>(forward.keys.ranges.data),
                     forward.statistics,
                     forward.out,
                     op.d_out,
                     {owns_keys ? op.d_k : op.d_q, op.d_v},
                     op.rope_frequencies.row<float>(),
                     static_cast<int>(forward.heads() / forward.key_heads()),
                     static_cast<int>(std::gcd(heads, 4)),
                     1 / std::sqrt(static_cast<float>(kHead)),
                     forward.causal};
  problem.statistics.stride /= 2;
  for (int i = 0; i < 2 && owns_keys; ++i) std::swap(problem.own[i], problem.streamed[i]);
  const dim3 blocks(forward.queries.ranges.rows * problem.heads_at_once,
                    ceil_div((owns_keys ? forward.keys : forward.queries).longest, tiling.rows()),
                    heads / problem.heads_at_once);
  const auto kernel = owns_keys                 ? key_gradient_kernel<T, kHead>
                      : sweep == Sweep::Forward ? forward_kernel<T, kHead>
                                                : query_gradient_kernel<T, kHead>;
  launch(kernel, blocks, tiling.threads(), tiling.shared_bytes(sweep), problem);
}

void run_sweep(Sweep sweep, const ops::AttentionBackward& op, DType dtype) {
  FLOE_CHECK(op.forward.head_size == 64 || op.forward.head_size == 128);
  with_type(dtype, [&]<class T>(T) {
    op.forward.head_size == 64 ? launch_sweep<T, 64>(sweep, op) : launch_sweep<T, 128>(sweep, op);
  });
}

}  // namespace

void run(const ops::Attention& op, DType dtype) { run_sweep(Sweep::Forward, {op}, dtype); }

void run(const ops::AttentionBackward& op, DType dtype) {
  run_sweep(Sweep::QueryGradient, op, dtype);
  run_sweep(Sweep::KeyGradient, op, dtype);
}

}  // namespace floe::cuda

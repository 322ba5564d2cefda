// Attention without tensor cores: for GPUs before Turing, and for head sizes that the tiled kernel lacks. It makes the
// same three sweeps. A team of neighbouring threads owns one row of one head, 32 values each, and tiles of the other
// side's rows pass through shared memory.

#include <bit>

#include "kernels/cuda/attention_jobs.cuh"
#include "kernels/cuda/plain.h"
#include "kernels/position_rules.h"

namespace floe::cuda {
namespace {

constexpr int kThreads = 128, kEights = 4;

template <class T>
struct PlainProblem {
  Matrix<T> own[3], streamed[2], results[2];  // as in AttentionJobs and AttentionProblem
  const int2 *queries, *keys;
  Matrix<float2> statistics;
  const float* rope_frequencies;
  int head_size, team, row_tiles, group;
  bool causal;
  ScoreRule rule;
};

// A thread's share of a row. The team's members take its eights in turn, and those beyond the head are zero.
struct Share {
  Eight parts[kEights] = {};
};

class Team {
 public:
  __device__ Team(int size, int head_size) : size_(size), head_size_(head_size) {}

  __device__ int rows() const { return kThreads / size_; }  // in a block, and in a tile
  __device__ int row() const { return threadIdx.x / size_; }
  __device__ bool leads() const { return threadIdx.x % size_ == 0; }
  __device__ int column(int part) const { return 8 * (part * size_ + threadIdx.x % size_); }
  __device__ float* row_in(float* tile, int row) const { return tile + row * size_ * kEights * 8; }

  template <class T>
  __device__ __forceinline__ Share read(const T* row) const {
    Share share;
#pragma unroll
    for (int part = 0; part < kEights; ++part) {
      if (column(part) < head_size_) share.parts[part] = load(row + column(part));
    }
    return share;
  }

  template <class T>
  __device__ __forceinline__ void write(T* row, const Share& share) const {
#pragma unroll
    for (int part = 0; part < kEights; ++part) {
      if (column(part) < head_size_) store(row + column(part), share.parts[part]);
    }
  }

  // The whole warp calls it.
  __device__ __forceinline__ float dot(const Share& a, const Share& b) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kEights * 8; ++i) sum += a.parts[i / 8][i % 8] * b.parts[i / 8][i % 8];
    for (int step = size_ / 2; step > 0; step /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, step);
    return sum;
  }

 private:
  int size_, head_size_;
};

__device__ __forceinline__ void add_scaled(Share& sum, float factor, const Share& share) {
#pragma unroll
  for (int i = 0; i < kEights * 8; ++i) sum.parts[i / 8][i % 8] += factor * share.parts[i / 8][i % 8];
}

__device__ __forceinline__ Share scaled(float factor, const Share& share) {
  Share product;
  add_scaled(product, factor, share);
  return product;
}

// Takes the gradient of q or k back through RoPE, in shared memory, since a pair's values are in different threads.
__device__ __forceinline__ void unrotate(Share& gradient, const Team& team, float* row, int position,
                                         const float* frequencies, int half_head) {
  __syncthreads();
  team.write(row, gradient);
  __syncthreads();
  const int members = kThreads / team.rows();
  for (int j = threadIdx.x % members; j < half_head; j += members) {
    float sin, cos;
    sincosf(static_cast<float>(position) * frequencies[j], &sin, &cos);
    const float low = row[j], high = row[j + half_head];
    row[j] = low * cos + high * sin;
    row[j + half_head] = high * cos - low * sin;
  }
  __syncthreads();
  gradient = team.read(row);
}

// blockIdx.x is a sequence's tile of own rows, and blockIdx.y their head.
template <class T, Sweep kSweep>
__global__ void __launch_bounds__(kThreads) plain_attention_kernel(const PlainProblem<T> problem) {
  follow_previous_kernel();
  constexpr bool kOwnsKeys = kSweep == Sweep::KeyGradient;
  __shared__ __align__(16) float tiles[2][kThreads * kEights * 8];
  __shared__ float2 tile_statistics[kThreads];
  const Team team(problem.team, problem.head_size);
  const int sequence = blockIdx.x / problem.row_tiles, first = blockIdx.x % problem.row_tiles * team.rows();
  const int2 queries = problem.queries[sequence], keys = problem.keys[sequence];
  const int2 own = kOwnsKeys ? keys : queries, other = kOwnsKeys ? queries : keys;
  if (first >= own.y) return;
  const bool inside = first + team.row() < own.y;  // the others repeat the last row, and write nothing
  const int row = min(first + team.row(), own.y - 1), head = blockIdx.y;
  const int lead = problem.causal ? keys.y - queries.y : keys.y;  // query i sees a window of keys up to i + lead
  const auto own_row = [&](Matrix<T> matrix) { return matrix.at(own.x + row, head * problem.head_size); };
  const ScoreRule& rule = problem.rule;

  const Share scored = team.read(own_row(problem.own[0]));                                       // q, or k
  const Share second = kSweep == Sweep::Forward ? Share{} : team.read(own_row(problem.own[1]));  // d_out, or v
  float2* const own_statistics = problem.statistics.at(head, own.x + row);
  float2 statistics{};  // log2 of the softmax's sum, and dot(out, d_out)
  if (kSweep == Sweep::QueryGradient) {
    statistics = {own_statistics->x, team.dot(second, team.read(own_row(problem.own[2])))};
    if (inside && team.leads()) own_statistics->y = statistics.y;
  }

  Share sums[2];  // out; d_q; or d_k and d_v
  float top_score = kNoScore, total = 0;
  const int begin = max(0, kOwnsKeys ? first - lead : first + lead + 1 - rule.window);
  const int end = kOwnsKeys ? min(queries.y, first + team.rows() - 1 - lead + rule.window)
                            : min(keys.y, first + team.rows() + lead);
  for (int sharer = 0; sharer < (kOwnsKeys ? problem.group : 1); ++sharer) {
    const int other_head = kOwnsKeys ? head * problem.group + sharer : head / problem.group;
    for (int start = begin; start < end; start += team.rows()) {
      const int fetched = other.x + min(start + team.row(), end - 1);
      __syncthreads();
      for (int i = 0; i < 2; ++i) {
        team.write(team.row_in(tiles[i], team.row()),
                   team.read(problem.streamed[i].at(fetched, other_head * problem.head_size)));
      }
      if (kOwnsKeys && team.leads()) tile_statistics[team.row()] = *problem.statistics.at(other_head, fetched);
      __syncthreads();
      for (int j = 0; j < min(team.rows(), end - start); ++j) {
        const Share met = team.read(team.row_in(tiles[0], j)), mixed = team.read(team.row_in(tiles[1], j));
        const int key = kOwnsKeys ? row : start + j, query = kOwnsKeys ? start + j : row;
        const bool visible = key <= query + lead && key > query + lead - rule.window;
        const Activated raw =
            rule.score(team.dot(scored, met), kOwnsKeys ? other_head : head, key - query - keys.y + queries.y);
        const float score = visible ? raw.value * kLog2E : -INFINITY;
        if constexpr (kSweep == Sweep::Forward) {
          if (score > top_score) {
            const float shrink = fast_exp2(top_score - score);
            sums[0] = scaled(shrink, sums[0]);
            total *= shrink;
            top_score = score;
          }
          const float weight = fast_exp2(score - top_score);
          total += weight;
          add_scaled(sums[0], weight, mixed);
        } else {
          if (kOwnsKeys) statistics = tile_statistics[j];
          const float weight = fast_exp2(score - statistics.x);
          add_scaled(sums[0], weight * (team.dot(second, mixed) - statistics.y) * raw.slope * rule.scale, met);
          if (kOwnsKeys) add_scaled(sums[1], weight, mixed);
        }
      }
    }
  }

  if constexpr (kSweep == Sweep::Forward) {
    total += rule.sink_weight(head, top_score);
    sums[0] = scaled(1 / total, sums[0]);
    if (inside && team.leads()) *own_statistics = {top_score + log2f(total), 0};
  } else if (problem.rope_frequencies != nullptr) {
    unrotate(sums[0], team, team.row_in(tiles[0], team.row()), row, problem.rope_frequencies, problem.head_size / 2);
  }
  if (inside) team.write(own_row(problem.results[0]), sums[0]);
  if (inside && kOwnsKeys) team.write(own_row(problem.results[1]), sums[1]);
}

template <Sweep kSweep>
void launch_plain_sweep(const ops::AttentionBackward& op, DType dtype) {
  constexpr bool kOwnsKeys = kSweep == Sweep::KeyGradient;
  const ops::Attention& forward = op.forward;
  FLOE_CHECK(forward.head_size % 8 == 0 && forward.head_size <= 32 * kEights * 8);
  const int team = std::bit_ceil<unsigned>(ceil_div(forward.head_size, kEights * 8));
  const int row_tiles = ceil_div((kOwnsKeys ? forward.keys : forward.queries).longest, kThreads / team);
  const Tensor query_side[] = {forward.q, op.d_out}, key_side[] = {forward.k, forward.v};
  const Tensor *own = kOwnsKeys ? key_side : query_side, *streamed = kOwnsKeys ? query_side : key_side;
  const Tensor& query_result = kSweep == Sweep::Forward ? forward.out : op.d_q;
  with_type(dtype, [&]<class T>(T) {
    PlainProblem<T> problem{.own = {own[0], own[1], forward.out},
                            .streamed = {streamed[0], streamed[1]},
                            .results = {kOwnsKeys ? op.d_k : query_result, op.d_v},
                            .queries = reinterpret_cast<const int2*>(forward.queries.ranges.data),
                            .keys = reinterpret_cast<const int2*>(forward.keys.ranges.data),
                            .statistics = forward.statistics,
                            .rope_frequencies = op.rope_frequencies.row<float>(),
                            .head_size = static_cast<int>(forward.head_size),
                            .team = team,
                            .row_tiles = row_tiles,
                            .group = static_cast<int>(forward.heads() / forward.key_heads()),
                            .causal = forward.causal,
                            .rule = ScoreRule(forward)};
    problem.statistics.stride /= 2;
    const dim3 blocks(forward.queries.ranges.rows * row_tiles, kOwnsKeys ? forward.key_heads() : forward.heads());
    launch(plain_attention_kernel<T, kSweep>, blocks, kThreads, 0, problem);
  });
}

}  // namespace

void run_plain(const ops::Attention& op, DType dtype) { launch_plain_sweep<Sweep::Forward>({op}, dtype); }

void run_plain(const ops::AttentionBackward& op, DType dtype) {
  launch_plain_sweep<Sweep::QueryGradient>(op, dtype);
  launch_plain_sweep<Sweep::KeyGradient>(op, dtype);
}

}  // namespace floe::cuda

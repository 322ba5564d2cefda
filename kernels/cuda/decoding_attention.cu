// Attention for one new token of each sequence. It is bound by reading the cache, so it reads no key twice or in vain.

#include "kernels/cuda/common.cuh"
#include "kernels/gpu_attention.h"
#include "kernels/position_rules.h"

namespace floe::cuda {
namespace {

constexpr int kThreads = 256, kKeysAtOnce = 4;
// The blocks that start beside the small kernels before them ask for keys while they wait, since memory is idle then.
constexpr int kEarlyBlocks = 3 * 132, kFewBlocks = 128, kKeysAhead = 128;  // twice as many keys for few blocks
static_assert(kWidestDecodingHead <= kThreads);

// A block takes one head of one sequence. Each team of kLanes threads has its own keys, and its own running softmax.
// If given, new_k and new_v have each sequence's last key and value, which the first of their heads puts in the cache.
template <class T, int kLanes>
__global__ void __launch_bounds__(kThreads, 3)
    decoding_attention_kernel(Matrix<T> q, Matrix<T> k, Matrix<T> v, Matrix<T> new_k, Matrix<T> new_v,
                              const int2* queries, const int2* keys, int head_size, ScoreRule rule, Matrix<T> out) {
  constexpr int kTeams = kThreads / kLanes;
  __shared__ Eight sums[kTeams][kLanes];
  __shared__ float2 statistics[kTeams];  // the highest score, and the sum of weights
  release_next_kernel();
  const int heads = q.cols / head_size, head = blockIdx.x % heads, sequence = blockIdx.x / heads;
  const int team = threadIdx.x / kLanes, within = threadIdx.x % kLanes * 8;
  const int2 own_query = queries[sequence], own_keys = keys[sequence];
  const bool inside = within < head_size;
  const int group = q.cols / k.cols, key_column = head / group * head_size + (inside ? within : 0);
  const bool stores = new_k && inside && head % group == 0;
  const int first_key = max(0, own_keys.y - rule.window);
  if (blockIdx.x < kEarlyBlocks && within % 32 == 0) {
    const int end = min(first_key + (gridDim.x <= kFewBlocks ? 2 : 1) * kKeysAhead, own_keys.y);
#pragma unroll 1
    for (int key = first_key + team; key < end; key += kTeams) {
      prefetch(k.at(own_keys.x + key, key_column));
      prefetch(v.at(own_keys.x + key, key_column));
    }
  }
  await_previous_kernel();
  const Eight query = inside ? load(q.at(own_query.x, head * head_size + within)) : Eight{};

  float highest = -1e30F, total = 0;
  Eight sum{};
  for (int first = first_key; first < own_keys.y; first += kTeams * kKeysAtOnce) {
    uint4 key[kKeysAtOnce], value[kKeysAtOnce];
#pragma unroll
    for (int i = 0; i < kKeysAtOnce; ++i) {
      const int position = min(first + i * kTeams + team, own_keys.y - 1);
      const bool is_new = new_k && position == own_keys.y - 1;
      key[i] = load_raw(is_new ? new_k.at(own_query.x, key_column) : k.at(own_keys.x + position, key_column));
      value[i] = load_raw(is_new ? new_v.at(own_query.x, key_column) : v.at(own_keys.x + position, key_column));
    }
    const float earlier = highest;
    float scores[kKeysAtOnce];
#pragma unroll
    for (int i = 0; i < kKeysAtOnce; ++i) {
      float dot = 0;
      for (int j = 0; j < 8; ++j) dot += query[j] * unpack<T>(key[i])[j];
      const int distance = first + i * kTeams + team + 1 - own_keys.y;
      if (stores && distance == 0) {
        store_raw(k.at(own_keys.x + own_keys.y - 1, key_column), key[i]);
        store_raw(v.at(own_keys.x + own_keys.y - 1, key_column), value[i]);
      }
      const float score = 1.44269504F * rule.score(reduce<kLanes>(dot, Add{}), head, distance).value;
      scores[i] = distance <= 0 ? score : -INFINITY;
      highest = fmaxf(highest, scores[i]);
    }
    const float shrink = fast_exp2(earlier - highest);
    total *= shrink;
    for (float& one : sum.values) one *= shrink;
#pragma unroll
    for (int i = 0; i < kKeysAtOnce; ++i) {
      const float weight = fast_exp2(scores[i] - highest);
      total += weight;
      for (int j = 0; j < 8; ++j) sum[j] += weight * unpack<T>(value[i])[j];
    }
  }
  sums[team][within / 8] = sum;
  if (within == 0) statistics[team] = {highest, total};
  __syncthreads();

  const int column = threadIdx.x;
  if (column >= head_size) return;
  for (const float2& one : statistics) highest = fmaxf(highest, one.x);
  float result = 0;
  total = rule.sink_weight(head, highest);
#pragma unroll
  for (int other = 0; other < kTeams; ++other) {
    const float weight = fast_exp2(statistics[other].x - highest);
    total += weight * statistics[other].y;
    result += weight * sums[other][column / 8][column % 8];
  }
  *out.at(own_query.x, head * head_size + column) = static_cast<T>(result / total);
}

}  // namespace

void run_decoding(const ops::Attention& op, DType dtype) {
  FLOE_CHECK(op.head_size <= kWidestDecodingHead && op.queries.longest == 1);
  with_type(dtype, [&]<class T>(T) {
    const auto kernel = op.head_size <= 64    ? decoding_attention_kernel<T, 8>
                        : op.head_size <= 128 ? decoding_attention_kernel<T, 16>
                                              : decoding_attention_kernel<T, 32>;
    launch(beside_decoding(kernel), op.heads() * op.queries.ranges.rows, kThreads, 0, op.q, op.k, op.v, op.joining.k,
           op.joining.v, reinterpret_cast<const int2*>(op.queries.ranges.data),
           reinterpret_cast<const int2*>(op.keys.ranges.data), op.head_size, ScoreRule(op), op.out);
  });
}

}  // namespace floe::cuda

// RoPE, with the RMSNorm of each head that may come before it.

#include <bit>

#include "kernels/cuda/norm_weights.cuh"
#include "kernels/position_rules.h"

namespace floe::cuda {
namespace {

constexpr int kThreads = 256;

// A block takes one token, whose angles it computes once for all heads, and a thread eight pairs. With a norm, a head's
// threads are within one warp.
template <class T>
__global__ void __launch_bounds__(kThreads)
    rope_kernel(Matrix<T> x, NormWeights<T> norm, RopeRule rule, Matrix<T> out) {
  __shared__ __align__(16) float cosines[kThreads], sines[kThreads];
  release_next_kernel();
  const int pairs = rule.pairs, pair = (blockIdx.y * kThreads + threadIdx.x) * 8;
  const int within = pair % pairs, column = pair / pairs * rule.head_size + within;
  if (threadIdx.x < pairs) rule.turn(blockIdx.x, threadIdx.x, cosines[threadIdx.x], sines[threadIdx.x]);
  await_previous_kernel();
  const T* from = x.at(blockIdx.x, column);
  const uint4 raw_low = column < x.cols ? load_raw(from) : uint4{},
              raw_high = column < x.cols ? load_raw(from + pairs) : uint4{};
  __syncthreads();
  Eight low = unpack<T>(raw_low), high = unpack<T>(raw_high);
  if (norm.weight != nullptr) {
    float squares = 0;
    for (int i = 0; i < 8; ++i) squares += low[i] * low[i] + high[i] * high[i];
    for (int step = pairs / 16; step > 0; step /= 2) squares += __shfl_xor_sync(kWholeWarp, squares, step);
    const float factor = rsqrtf(squares / static_cast<float>(norm.width) + norm.epsilon);
    const Eight low_gains = norm.gains(within), high_gains = norm.gains(within + pairs);
    for (int i = 0; i < 8; ++i) {
      low[i] *= factor * low_gains[i];
      high[i] *= factor * high_gains[i];
    }
  }
  if (column >= x.cols) return;
  const Eight cos = load(cosines + within), sin = load(sines + within);
  Eight new_low, new_high;
  for (int i = 0; i < 8; ++i) {
    new_low[i] = low[i] * cos[i] - high[i] * sin[i];
    new_high[i] = high[i] * cos[i] + low[i] * sin[i];
  }
  store(out.at(blockIdx.x, column), new_low);
  store(out.at(blockIdx.x, column + pairs), new_high);
}

// For any head size, a pair at a time.
template <class T>
__global__ void __launch_bounds__(kThreads) plain_rope_kernel(Matrix<T> x, RopeRule rule) {
  follow_previous_kernel();
  const int pairs = rule.pairs;
  for (int pair = threadIdx.x; pair / pairs * rule.head_size < x.cols; pair += kThreads) {
    T* at = x.at(blockIdx.x, pair / pairs * rule.head_size + pair % pairs);
    float sin, cos;
    rule.turn(blockIdx.x, pair % pairs, cos, sin);
    const auto low = static_cast<float>(at[0]), high = static_cast<float>(at[pairs]);
    at[0] = static_cast<T>(low * cos - high * sin);
    at[pairs] = static_cast<T>(high * cos + low * sin);
  }
}

}  // namespace

void run(const ops::Rope& op, DType dtype) {
  const int64_t pairs = op.frequencies.cols, head_size = op.head_columns();
  const ops::NormWeights& norm = op.norm.weights;
  const bool by_eights = pairs <= kThreads && head_size % 8 == 0 && pairs % 8 == 0;
  const bool takes_norm = by_eights && norm.weight.cols == head_size && !norm.bias && 2 * pairs == head_size &&
                          std::has_single_bit(static_cast<uint64_t>(pairs));
  if (op.norm.x && !takes_norm) run(op.norm, dtype);
  with_type(dtype, [&]<class T>(T) {
    if (!by_eights) return launch(beside_decoding(plain_rope_kernel<T>), op.x.rows, kThreads, 0, op.x, RopeRule(op));
    launch(beside_decoding(rope_kernel<T>), dim3(op.x.rows, ceil_div(op.x.cols / head_size * pairs, 8 * kThreads)),
           kThreads, 0, takes_norm ? op.norm.x : op.x, takes_norm ? norm : ops::NormWeights{}, RopeRule(op), op.x);
  });
}

}  // namespace floe::cuda

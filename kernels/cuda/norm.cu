#include "kernels/cuda/norm_weights.cuh"

namespace floe::cuda {
namespace {

constexpr __host__ __device__ int block_threads(int row_threads) { return row_threads < 128 ? 128 : row_threads; }

// One group of one row, spread over kThreads threads that each hold up to kEights loads.
template <class T, int kThreads, int kEights>
struct NormRow {
  __device__ NormRow(const NormWeights<T>& norm, Matrix<T> x) : weights(norm) {
    const int groups = x.cols / weights.width;
    const int index = blockIdx.x * (block_threads(kThreads) / kThreads) + threadIdx.x / kThreads;
    row = index / groups;
    start = index % groups * weights.width;
  }

  // Calls body(i, column within the group) for each of this thread's loads.
  template <class Body>
  __device__ __forceinline__ void each(const Body& body) const {
#pragma unroll
    for (int i = 0; i < kEights; ++i) {
      const int column = (i * kThreads + threadIdx.x % kThreads) * 8;
      if (column < weights.width) body(i, column);
    }
  }

  __device__ __forceinline__ void fetch(Matrix<T> from, uint4 (&to)[kEights]) const {
    each([&](int i, int column) { to[i] = load_raw(from.at(row, start + column)); });
  }

  __device__ float mean_of(float sum) const { return reduce<kThreads>(sum, Add{}) / static_cast<float>(weights.width); }

  __device__ __forceinline__ void measure() {
    float sum = 0, squares = 0;
    if (weights.bias != nullptr) {
      each([&](int i, int) {
        for (const float value : unpack<T>(raw[i]).values) sum += value;
      });
      mean = mean_of(sum);
    }
    each([&](int i, int) {
      for (const float value : unpack<T>(raw[i]).values) squares += (value - mean) * (value - mean);
    });
    inverse_deviation = rsqrtf(mean_of(squares) + weights.epsilon);
  }

  __device__ __forceinline__ Eight normalised(int i) const {
    Eight values = unpack<T>(raw[i]);
    for (float& value : values.values) value = (value - mean) * inverse_deviation;
    return values;
  }

  __device__ __forceinline__ void write(Matrix<T> out, Matrix<T> addend = {}) const {
    each([&](int i, int column) {
      Eight values = normalised(i);
      const Eight weight = weights.gains(column);
      const Eight bias = weights.shifts(column);
      for (int j = 0; j < 8; ++j) values[j] = values[j] * weight[j] + bias[j];
      if (addend) {
        const Eight onto = load(addend.at(row, start + column));
        for (int j = 0; j < 8; ++j) values[j] += onto[j];
      }
      store(out.at(row, start + column), values);
    });
  }

  NormWeights<T> weights;
  int row, start;
  uint4 raw[kEights];
  float mean = 0, inverse_deviation = 0;
};

template <class T, int kThreads, int kEights>
__global__ void __launch_bounds__(block_threads(kThreads))
    norm_kernel(NormWeights<T> weights, Matrix<T> x, Matrix<T> out, Matrix<T> addend) {
  NormRow<T, kThreads, kEights> norm(weights, x);
  // With the few rows of generation, nothing else hides the wait for the weights.
  if (blockIdx.x == 0) norm.each([&](int, int column) { prefetch(weights.weight + column); });
  follow_previous_kernel();
  if (norm.row >= x.rows) return;
  norm.fetch(x, norm.raw);
  norm.measure();
  norm.write(out, addend);
}

// With n the normalised row and g = d_out * weight: d_x = (g - mean(g) - n * mean(g * n)) / deviation.
template <class T, int kThreads, int kEights>
__global__ void __launch_bounds__(block_threads(kThreads))
    norm_backward_kernel(NormWeights<T> weights, Matrix<T> x, Matrix<T> d_out, Matrix<T> d_x, bool add, Matrix<T> out) {
  follow_previous_kernel();
  NormRow<T, kThreads, kEights> norm(weights, x);
  if (norm.row >= x.rows) return;
  uint4 gradient[kEights], earlier[kEights] = {};
  norm.fetch(x, norm.raw);
  norm.fetch(d_out, gradient);
  if (add) norm.fetch(d_x, earlier);
  norm.measure();
  const auto weighted = [&](int i, int column) {
    Eight values = unpack<T>(gradient[i]);
    const Eight weight = weights.gains(column);
    for (int j = 0; j < 8; ++j) values[j] *= weight[j];
    return values;
  };
  float sum = 0, along = 0;
  norm.each([&](int i, int column) {
    const Eight g = weighted(i, column), n = norm.normalised(i);
    for (int j = 0; j < 8; ++j) {
      sum += g[j];
      along += g[j] * n[j];
    }
  });
  const float mean = weights.bias != nullptr ? norm.mean_of(sum) : 0, mean_along = norm.mean_of(along);
  norm.each([&](int i, int column) {
    const Eight g = weighted(i, column), n = norm.normalised(i);
    Eight total = unpack<T>(earlier[i]);
    for (int j = 0; j < 8; ++j) total[j] += (g[j] - mean - n[j] * mean_along) * norm.inverse_deviation;
    store(d_x.at(norm.row, norm.start + column), total);
  });
  if (out) norm.write(out);
}

template <class T, int kThreads, int kEights, class Op>
void launch_norm(const Op& op) {
  constexpr int kBlock = block_threads(kThreads);
  const int64_t blocks = ceil_div(op.x.size() / op.weights.weight.cols, kBlock / kThreads);
  if constexpr (std::is_same_v<Op, ops::Norm>) {
    launch(beside_decoding(norm_kernel<T, kThreads, kEights>), blocks, kBlock, 0, op.weights, op.x, op.out, op.addend);
  } else {
    launch(norm_backward_kernel<T, kThreads, kEights>, blocks, kBlock, 0, op.weights, op.x, op.d_out, op.d_x, op.add,
           op.out);
  }
}

template <class Op>
void run_norm(const Op& op, DType dtype) {
  static_assert(ops::kMaxNormWidth == 512 * 4 * 8);
  with_type(dtype, [&]<class T>(T) {
    const int64_t width = op.weights.weight.cols;
    if (width <= 256) return launch_norm<T, 32, 1>(op);
    if constexpr (std::is_same_v<Op, ops::Norm>) {  // backward holds three times as much, and is slower this way
      if (width <= 1280 && op.x.rows > 1024) return launch_norm<T, 32, 5>(op);
    }
    if (width <= 2048) return launch_norm<T, 128, 2>(op);
    if (width <= 4096) return launch_norm<T, 256, 2>(op);
    launch_norm<T, 512, 4>(op);
  });
}

}  // namespace

void run(const ops::Norm& op, DType dtype) { run_norm(op, dtype); }
void run(const ops::NormBackward& op, DType dtype) { run_norm(op, dtype); }

}  // namespace floe::cuda

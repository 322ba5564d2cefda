// Ops on rows of logits, each taken by one block.

#include "kernels/cuda/common.cuh"
#include "kernels/formulas.h"

namespace floe::cuda {
namespace {

constexpr int kThreads = 1024;

__global__ void __launch_bounds__(kThreads) find_largest_kernel(Matrix<float> x, float* columns) {
  follow_previous_kernel();
  float own_most = -INFINITY;
  int own_column = 0;
  for (int column = threadIdx.x * 8; column < x.cols; column += kThreads * 8) {
    const Eight values = load(x.at(blockIdx.x, column));
    for (int i = 0; i < 8; ++i) {
      if (column + i >= x.cols || !(values[i] > own_most)) continue;
      own_most = values[i];
      own_column = column + i;
    }
  }
  const float most = reduce<kThreads>(own_most, Max{});
  const float first = -reduce<kThreads>(own_most == most ? -static_cast<float>(own_column) : -INFINITY, Max{});
  if (threadIdx.x == 0) columns[blockIdx.x] = first;
}

// One pass for the softmax's sum, and one, mostly from cache, for the gradient.
template <class T, bool kCapped>
__global__ void __launch_bounds__(kThreads)
    cross_entropy_kernel(Matrix<T> logits, int vocabulary, const int32_t* targets, float* losses, bool gradient,
                         float cap) {
  follow_previous_kernel();
  constexpr float kAbsent = -1e30F;
  T* row = logits.at(blockIdx.x);
  const int target = targets[blockIdx.x];
  const auto capped = [&](float logit) { return kCapped ? soft_capped(logit, cap).value : logit; };
  const float chosen = capped(static_cast<float>(row[target]));
  const auto load_logits = [&](int column) {
    Eight values = load(row + column);
    for (int i = 0; i < 8; ++i) values[i] = column + i < vocabulary ? capped(values[i]) : kAbsent;
    return values;
  };
  float own_most = kAbsent, own_sum = 0;
  for (int column = threadIdx.x * 8; column < vocabulary; column += kThreads * 8) {
    const Eight values = load_logits(column);
    const float before = own_most;
    for (int i = 0; i < 8; ++i) own_most = fmaxf(own_most, values[i]);
    own_sum *= __expf(before - own_most);
    for (int i = 0; i < 8; ++i) own_sum += __expf(values[i] - own_most);
  }
  const float most = reduce<kThreads>(own_most, Max{});
  const float log_sum = most + logf(reduce<kThreads>(own_sum * __expf(own_most - most), Add{}));
  if (threadIdx.x == 0) losses[blockIdx.x] = log_sum - chosen;
  if (!gradient) return;
  for (int column = threadIdx.x * 8; column < logits.cols; column += kThreads * 8) {
    Eight values = load_logits(column);
    for (int i = 0; i < 8; ++i) {
      const float slope = kCapped && column + i < vocabulary ? 1 - values[i] * values[i] / (cap * cap) : 1;
      values[i] = slope * (__expf(values[i] - log_sum) - (column + i == target ? 1.F : 0.F));
    }
    store(row + column, values);
  }
}

}  // namespace

void run(const ops::FindLargest& op, DType) {
  launch(find_largest_kernel, op.x.rows, kThreads, 0, op.x, op.columns.row<float>());
}

void run(const ops::CrossEntropy& op, DType dtype) {
  with_type(dtype, [&]<class T>(T) {
    launch(op.soft_cap > 0 ? cross_entropy_kernel<T, true> : cross_entropy_kernel<T, false>, op.logits.rows, kThreads,
           0, op.logits, op.vocabulary, op.targets.row<int32_t>(), op.losses.row<float>(), op.gradient, op.soft_cap);
  });
}

}  // namespace floe::cuda

#pragma once

// A norm's weights as a kernel sees them.

#include "kernels/cuda/common.cuh"

namespace floe::cuda {

template <class T>
struct NormWeights {
  NormWeights(const ops::NormWeights& weights)
      : weight(weights.weight.row<T>()),
        bias(weights.bias.row<T>()),
        width(weights.weight.cols),
        epsilon(weights.epsilon),
        offset(weights.offset) {}
  __device__ __forceinline__ Eight gains(int column) const {
    Eight values = load(weight + column);
    for (float& value : values.values) value += offset;
    return values;
  }

  const T *weight, *bias;
  int width;
  float epsilon, offset;
};

}  // namespace floe::cuda

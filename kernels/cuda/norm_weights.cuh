#pragma once

// A norm's weights as a kernel sees them.

#include <algorithm>

#include "kernels/cuda/common.cuh"

namespace floe::cuda {

struct RowScaling {
  __device__ __forceinline__ float normalised(float value) const { return fmaf(value, inverse_deviation, shift); }
  float inverse_deviation, shift;
};

template <class T>
struct NormWeights {
  NormWeights(const ops::NormWeights& weights)
      : weight(weights.weight.row<T>()),
        bias(weights.bias.row<T>()),
        width(weights.weight.cols),
        inverse_width(1.F / std::max(1, width)),
        epsilon(weights.epsilon),
        offset(weights.offset) {}
  __device__ __forceinline__ Eight gains(int column) const {
    Eight values = load(weight + column);
    for (float& value : values.values) value += offset;
    return values;
  }
  __device__ __forceinline__ Eight shifts(int column) const { return bias != nullptr ? load(bias + column) : Eight{}; }
  // From one pass over a row. 16-bit values are too coarse for the subtraction to lose much of a spread that they hold.
  __device__ __forceinline__ RowScaling scaling(float sum, float squares) const {
    const float mean = bias != nullptr ? sum * inverse_width : 0;
    const float inverse_deviation = rsqrtf(fmaxf(0, squares * inverse_width - mean * mean) + epsilon);
    return {inverse_deviation, -mean * inverse_deviation};
  }

  const T *weight, *bias;
  int width;
  float inverse_width, epsilon, offset;
};

}  // namespace floe::cuda

#pragma once

// Making 8-bit codes inside a kernel.

#include <cuda_fp8.h>

#include "kernels/cuda/mma.cuh"
#include "kernels/formulas.h"

namespace floe::cuda {

__device__ __forceinline__ uint32_t two_fp8(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

__device__ __forceinline__ uint2 eight_fp8(const Eight& v, float factor) {
  const auto four = [&](int i) {
    return __byte_perm(two_fp8(v[i] * factor, v[i + 1] * factor), two_fp8(v[i + 2] * factor, v[i + 3] * factor),
                       0x5410);
  };
  return {four(0), four(4)};
}

// A lane's 16 neighbouring columns. Four lanes hold the 64 that are rotated together.
struct Sixteen {
  uint4 eights[2];
};

// Those values as they are coded. Rotated ones are 8 times too large. The whole warp makes them together.
template <class T, bool kIntegers>
class Uncoded {
 public:
  __device__ __forceinline__ explicit Uncoded(const Sixteen& raw) {
    if constexpr (kIntegers) {
      rotate(raw);
    } else {
      for (int i = 0; i < 16; ++i) values_[i] = unpack<T>(raw.eights[i / 8])[i % 8];
    }
  }

  // The least that these values allow. An integer has no NaN, but the rotation has spread one to every value.
  __device__ __forceinline__ float scale() const {
    float largest = values_[0] == values_[0] ? 0 : INFINITY;
    for (const float value : values_) largest = fmaxf(largest, fabsf(value));
    return largest * (kShrink / kLimit);
  }

  __device__ __forceinline__ uint4 codes(float row_scale) const {
    const float factor = code_factor(row_scale) * kShrink;
    const auto two = [&](int i) -> uint32_t {
      if constexpr (kIntegers) {  // the sum leaves the nearest integer in the low byte
        return __byte_perm(__float_as_uint(fmaf(values_[i], factor, 0x1.8p23F)),
                           __float_as_uint(fmaf(values_[i + 1], factor, 0x1.8p23F)), 0x40);
      } else {
        return two_fp8(values_[i] * factor, values_[i + 1] * factor);
      }
    };
    const auto four = [&](int i) { return __byte_perm(two(i), two(i + 2), 0x5410); };
    return {four(0), four(4), four(8), four(12)};
  }

 private:
  static constexpr float kShrink = kIntegers ? 0.125F : 1.F;
  static constexpr float kLimit = ops::CodedRows::limit(kIntegers ? DType::I8 : DType::E4M3);

  // The rotation is a butterfly for each bit of the column. As a left operand, an eight has its columns' bits 0, 4, 5
  // and 2 in the depth, so the tensor cores do those four. Bits 1 and 3 stay within the lane.
  __device__ __forceinline__ void rotate(const Sixteen& raw) {
    const auto signs = [](int k, int n) {
      const auto sign = [n](int row) { return __popc(row & n) % 2 == 0 ? 1.F : -1.F; };
      return pack<T>(sign(k), sign(k + 1));
    };
    const int k = lane() % 4 * 2, n = lane() / 4;
    const uint4 hadamard{signs(k, n), signs(k + 8, n), signs(k, n + 8), signs(k + 8, n + 8)};
    for (float& value : values_) value = 0;
    for (int i = 0; i < 2; ++i) mma<T>(values_ + 8 * i, raw.eights[i], hadamard);
#pragma unroll
    for (int bit = 2; bit <= 8; bit *= 4) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if ((i & bit) != 0) continue;
        const float low = values_[i], high = values_[i + bit];
        values_[i] = low + high;
        values_[i + bit] = low - high;
      }
    }
  }

  float values_[16];
};

// Calls body(T{}, whether the codes are integers). FP8 comes only with bf16.
template <class Body>
void with_coding(DType dtype, DType codes, const Body& body) {
  if (codes == DType::I8) return with_type(dtype, [&](auto type) { body(type, std::true_type{}); });
  FLOE_CHECK(dtype == DType::BF16);
  body(bfloat{}, std::false_type{});
}

}  // namespace floe::cuda

#pragma once

// What a warp of a row cluster does with a step's rows: their keys, sums and codes.

#include "kernels/cuda/codes.cuh"
#include "kernels/cuda/row_cluster.cuh"

#if FLOE_ARCHITECTURE == 90
namespace floe::cuda {

// The dropout keys of a lane's two rows; zeros without dropout, or after the last step.
__device__ __forceinline__ uint2 keys_of_step(const uint32_t* keys, int first_row, int rows) {
  if (keys == nullptr || first_row < 0) return {};
  return {keys[min(first_row + lane() / 4, rows - 1)], keys[min(first_row + lane() / 4 + 8, rows - 1)]};
}

// Rows' sums and sums of squares, by the tensor cores: the squares are the diagonal of x x'.
template <class T>
struct RowMoments {
  __device__ __forceinline__ void add(uint4 left_operand) {
    mma<T>(sums, left_operand, pack<T>(1, 1), pack<T>(1, 1));
    mma<T>(upper, left_operand, left_operand.x, left_operand.z);
    mma<T>(lower, left_operand, left_operand.y, left_operand.w);
  }
  // The one lane of each four that has them: the upper row's sum and squares, then the lower row's.
  static __device__ __forceinline__ int holder() { return lane() / 4 * 4 + lane() / 8; }
  __device__ __forceinline__ float4 held() const {
    const bool odd = (lane() & 4) != 0;
    return {sums[0], odd ? upper[1] : upper[0], sums[2], odd ? lower[3] : lower[2]};
  }

  float sums[4] = {}, upper[4] = {}, lower[4] = {};
};

// The largest magnitudes in a lane's two rows, from left operands of bf16.
struct RowLargest {
  __device__ __forceinline__ void add(uint4 left_operand) {
    for (int i = 0; i < 4; ++i)
      asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pairs[i % 2]) : "r"((&left_operand.x)[i]));
  }
  __device__ __forceinline__ float of_warp(int lower) const {
    const float2 pair = unpack<bfloat>(pairs[lower]);
    return reduce<4>(fmaxf(fabsf(pair.x), fabsf(pair.y)), Max{});
  }

  uint32_t pairs[2] = {};  // of any sign
};

// Writes a step's rows of bf16 in FP8, as ops::CodeRows does.
class StepCodes {
 public:
  __device__ __forceinline__ StepCodes(Matrix<uint8_t> codes, float* scales, int first_row, const float (&largest)[2])
      : codes_(codes.at(first_row + lane() / 4, lane() % 4 * 16)),
        stride_(codes.stride),
        rows_left_(codes.rows - first_row - lane() / 4) {
    for (int lower = 0; lower < 2; ++lower) {
      const float scale = largest[lower] * (1 / kLimit);
      factors_[lower] = fast_inverse(fmaxf(scale, 1e-36F));
      if (scales != nullptr && lane() % 4 == 0 && 8 * lower < rows_left_)
        scales[first_row + lane() / 4 + 8 * lower] = scale;
    }
  }

  __device__ __forceinline__ void write(StepTile panel, int column) const {
    uint4 raw[2][2];
    for (int i = 0; i < 4; ++i)
      raw[i / 2][i % 2] = get_shared(panel.below(i / 2 * 8).at(lane() / 4, lane() % 4 * 16 + i % 2 * 8));
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const uint2 low = eight_fp8(unpack<bfloat>(raw[lower][0]), factors_[lower]),
                  high = eight_fp8(unpack<bfloat>(raw[lower][1]), factors_[lower]);
      if (8 * lower < rows_left_) store_raw(codes_ + 8 * lower * stride_ + column, {low.x, low.y, high.x, high.y});
    }
  }

 private:
  static constexpr float kLimit = ops::CodedRows::limit(DType::E4M3);
  uint8_t* codes_;
  int stride_, rows_left_;
  float factors_[2];
};

}  // namespace floe::cuda
#endif

#pragma once

// The scales of the 32 rows of a 4-bit matrix that a warp multiplies in decoding.

#include "kernels/cuda/frozen.cuh"
#include "kernels/cuda/mma.cuh"

namespace floe::cuda {

// Decodes those of a stretch of columns into shared memory, as [scale, kPitch] at 16 bits. That runs beside the small
// kernels before the product, and each load that it makes holds theirs up.
template <class T>
struct BandScales {
  static constexpr int kPitch = ops::QuantMatmul::Tiling::kFourBitRows + 4, kMost = 24;

  // `room` is for the warp's copy of the packed scales' table, or null.
  __device__ __forceinline__ void stage(float* room) const {
    const bool by_rows = room != nullptr && matrix.group_scales != nullptr && matrix.block_shift == shift;
    by_rows ? stage_by_rows(room) : stage_any();
    __syncwarp();
  }

  const Frozen& matrix;
  int top, start, count;  // the first row and column, and the scales in a row
  int shift;              // each scale is for 1 << shift columns
  uint16_t* out;

 private:
  // A lane takes a row, whose packed scales lie within 32 bytes and two groups.
  __device__ __forceinline__ void stage_by_rows(float* table) const {
    const uint32_t first = (static_cast<uint32_t>(min(top + lane(), matrix.rows - 1)) * matrix.cols + start) >> shift;
    const int skipped = first % 8;
    const auto* from = static_cast<const uint2*>(matrix.scales) + first / 8;
    uint2 codes[4];
    for (int i = 0; i < 4; ++i) codes[i] = 8 * i < skipped + count ? from[i] : uint2{};
    const uint32_t last_group = (first + count - 1) >> matrix.group_shift;
    const float earlier = matrix.group_scales[first >> matrix.group_shift], later = matrix.group_scales[last_group];
    const int first_later = (last_group << matrix.group_shift) - first;
    const float offset = matrix.tables->scale_offset;
    for (int i = 0; i < 2; ++i)
      store_raw(table + 128 * i + 4 * lane(), load_raw(matrix.tables->scales + 128 * i + 4 * lane()));
    __syncwarp();
#pragma unroll 1
    for (int index = -skipped; index < count; index += 8) {
      Eight values;
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = table[(i < 4 ? codes[0].x : codes[0].y) >> i % 4 * 8 & 255];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float scale = unpacked_scale(values[i], index + i < first_later ? earlier : later, offset);
        if (static_cast<unsigned>(index + i) < count) out[(index + i) * kPitch + lane()] = pack<T>(scale, 0);
      }
      for (int i = 0; i < 3; ++i) codes[i] = codes[i + 1];
    }
  }

  // A lane takes every eighth scale of eight rows.
  __device__ __forceinline__ void stage_any() const {
    const int row = min(top + lane() / 8 * 8, matrix.rows - 8);
#pragma unroll 1
    for (int index = lane() % 8; index < count; index += 8) {
      Coded<T, 4> scales[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) scales[i].fetch_scale(matrix, row + i, start + (index << shift));
      Eight values;
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = scales[i].block_scale(*matrix.tables);
      const uint4 packed = pack<T>(values);
      auto* to = reinterpret_cast<uint2*>(out + index * kPitch + lane() / 8 * 8);
      to[0] = {packed.x, packed.y};
      to[1] = {packed.z, packed.w};
    }
  }
};

}  // namespace floe::cuda

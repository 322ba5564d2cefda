#pragma once

// Reading quantised matrices inside a kernel.

#include <bit>

#include "kernels/cuda/common.cuh"

namespace floe::cuda {

struct Frozen {
  const uint8_t* codes;
  const void* scales;
  const float* group_scales;  // null unless the scales are packed
  const QuantTables* tables;
  int rows, cols, first_row;  // first_row: within the stack
  int bits;                   // 4, 8 or 16
  int block_shift, group_shift;
  Eights eights;
};

inline Frozen frozen_of(const QuantMatrix& matrix, int first_row) {
  FLOE_CHECK(matrix.rows * matrix.cols < int64_t{1} << 32);
  const QuantFormat& format = matrix.format;
  return {reinterpret_cast<const uint8_t*>(matrix.codes.data),
          matrix.scales.data,
          matrix.group_scales.row<float>(),
          reinterpret_cast<const QuantTables*>(matrix.tables.data),
          static_cast<int>(matrix.rows),
          static_cast<int>(matrix.cols),
          first_row,
          format.four_bit() ? 4 : static_cast<int>(8 * size_of(matrix.codes.dtype)),
          std::countr_zero(static_cast<uint64_t>(format.block)),
          std::countr_zero(static_cast<uint64_t>(format.scale_group)),
          Eights(matrix.rows, matrix.cols)};
}

struct FrozenStack {
  FrozenStack(std::span<const QuantMatrix> matrices) {
    for (const QuantMatrix& matrix : matrices) add(matrix);
  }
  void add(const QuantMatrix& matrix) {
    parts[count++] = frozen_of(matrix, rows);
    rows += matrix.rows;
    tallest = std::max<int>(tallest, matrix.rows);
  }
  Frozen parts[ops::kMaxStacked + 1]{};  // one more for the adapters' A
  int count = 0, rows = 0, tallest = 0;
};

// A packed scale, from its entry in the table of scales.
__device__ __forceinline__ float unpacked_scale(float entry, float group_scale, float offset) {
  return entry * group_scale + offset;
}

// 8 * kEights neighbouring weights of a row, which share a scale. Fetching and decoding are apart so that several
// fetches can be in flight.
template <class T, int kBits, int kEights = 1>
struct Coded {
  static constexpr int kWords = kBits * kEights / 4;

  __device__ __forceinline__ void fetch(const Frozen& matrix, int row, int column) {
    words = *reinterpret_cast<const Words*>(codes_at(matrix, row, column));
    fetch_scale(matrix, row, column);
  }

  static __device__ __forceinline__ const uint8_t* codes_at(const Frozen& matrix, int row, int column) {
    return matrix.codes + static_cast<size_t>((static_cast<uint32_t>(row) * matrix.cols + column) / 8) * kBits;
  }

  __device__ __forceinline__ void fetch_scale(const Frozen& matrix, int row, int column) {
    if constexpr (kBits == 8) scale = static_cast<const float*>(matrix.scales)[row] * (1.F / 127);
    if constexpr (kBits == 4) {
      const uint32_t block = (static_cast<uint32_t>(row) * matrix.cols + column) >> matrix.block_shift;
      if (matrix.group_scales == nullptr) {
        scale = static_cast<const float*>(matrix.scales)[block];
      } else {
        packed_scale = static_cast<const uint8_t*>(matrix.scales)[block];
        scale = matrix.group_scales[block >> matrix.group_shift];
      }
    }
  }

  __device__ __forceinline__ float block_scale(const QuantTables& tables) const {
    return packed_scale < 0 ? scale : unpacked_scale(tables.scales[packed_scale], scale, tables.scale_offset);
  }

  __device__ __forceinline__ Eight decode(const QuantTables& tables, int eight = 0) const {
    Eight values;
    if constexpr (kBits == 4) {
      const float factor = block_scale(tables);
      for (int i = 0; i < 8; ++i) values[i] = tables.values[words.at[eight] >> (i ^ 1) * 4 & 15] * factor;
    } else if constexpr (kBits == 8) {
      // A byte set into the mantissa of 2^23 converts faster than an integer does.
      for (int i = 0; i < 8; ++i) {
        const uint32_t bits = __byte_perm(words.at[2 * eight + i / 4] ^ 0x80808080, 0x4b000000, 0x7440 + i % 4);
        values[i] = (__uint_as_float(bits) - (0x1p23F + 128)) * scale;
      }
    } else {
      const uint32_t* at = words.at + 4 * eight;
      values = unpack<T>(uint4{at[0], at[1], at[2], at[3]});
    }
    return values;
  }

  struct alignas(kWords < 4 ? kWords * 4 : 16) Words {
    uint32_t at[kWords];
  } words;
  float scale = 0;
  int packed_scale = -1;
};

// Copies a 4-bit matrix's tables to shared memory. The whole block of 256 threads calls it.
template <int kBits>
__device__ __forceinline__ void stage_tables(const Frozen& matrix, QuantTables& tables) {
  if constexpr (kBits == 4) {
    tables.scales[threadIdx.x] = matrix.tables->scales[threadIdx.x];
    if (threadIdx.x < 16) tables.values[threadIdx.x] = matrix.tables->values[threadIdx.x];
    if (threadIdx.x == 16) tables.scale_offset = matrix.tables->scale_offset;
    __syncthreads();
  }
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls body(Constant<bits>{}).
template <class Body>
__device__ __forceinline__ void with_bits(const Frozen& matrix, const Body& body) {
  matrix.bits == 4 ? body(Constant<4>{}) : matrix.bits == 8 ? body(Constant<8>{}) : body(Constant<16>{});
}

}  // namespace floe::cuda

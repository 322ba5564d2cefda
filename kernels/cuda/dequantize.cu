#include <cuda_fp8.h>

#include "kernels/cuda/frozen.cuh"
#include "kernels/cuda/low_rank.cuh"
#include "kernels/formulas.h"

namespace floe::cuda {
namespace {

constexpr int kEightsPerThread = 4;
constexpr int kValuesPerBlock = 256 * kEightsPerThread * 8;
constexpr float kWeightLimit = ops::fp8_limit(DType::E4M3);

__device__ __forceinline__ uint32_t pack_fp8(float a, float b, float c, float d, __nv_fp8_interpretation_t type) {
  return __nv_cvt_float2_to_fp8x2({a, b}, __NV_SATFINITE, type) |
         static_cast<uint32_t>(__nv_cvt_float2_to_fp8x2({c, d}, __NV_SATFINITE, type)) << 16;
}

__device__ __forceinline__ void store_fp8(uint8_t* at, const Eight& v, __nv_fp8_interpretation_t type) {
  *reinterpret_cast<uint2*>(at) = {pack_fp8(v[0], v[1], v[2], v[3], type), pack_fp8(v[4], v[5], v[6], v[7], type)};
}

// A thread's i-th eight in a block's share. Threads beyond the end repeat the last one.
__device__ __forceinline__ Eights::Place own_eight(const Eights& eights, uint32_t share, int i) {
  return eights.place(min(share * (kValuesPerBlock / 8) + i * 256 + threadIdx.x, eights.count - 1));
}

// Calls write(row in the stack, column, weights * factor) for this block's share of a matrix.
template <class T, class Write>
__device__ __forceinline__ void decode_share(const Frozen& matrix, float factor, const Write& write) {
  __shared__ QuantTables tables;
  if (blockIdx.x * (kValuesPerBlock / 8) >= matrix.eights.count) return;
  with_bits(matrix, [&](auto bits) {
    Coded<T, bits.value> coded[kEightsPerThread];
#pragma unroll
    for (int i = 0; i < kEightsPerThread; ++i) {
      const auto [row, column] = own_eight(matrix.eights, blockIdx.x, i);
      coded[i].fetch(matrix, row, column);
    }
    stage_tables<bits.value>(matrix, tables);
#pragma unroll
    for (int i = 0; i < kEightsPerThread; ++i) {
      const auto [row, column] = own_eight(matrix.eights, blockIdx.x, i);
      write(matrix.first_row + row, column, coded[i].decode(tables, 0, factor));
    }
  });
}

// Writes B beside the weights, with zeros in the rows of other projections, or A below them.
template <class T>
__device__ void fold_adapters(const Adapters<T>& adapters, int rows, int depth, Matrix<T> out) {
  const int first = blockIdx.x * 256 + threadIdx.x, step = gridDim.x * 256;
  for (int p = 0; p < adapters.count; ++p) {
    const auto& part = adapters.parts[p];
    if (out.cols == depth) {
      for (int i = first; i < adapters.rank * depth / 8; i += step) {
        store_raw(out.at(rows + part.slot + i * 8 / depth, i * 8 % depth), load_raw(part.basis.data + i * 8));
      }
      continue;
    }
    for (int i = first; i < rows * adapters.rank / 8; i += step) {
      const int row = i % rows, rank = i / rows * 8, own_row = row - part.column;
      Eight values{};
      if (own_row >= 0 && own_row < part.basis.cols) {
        for (int j = 0; j < 8; ++j) values[j] = static_cast<float>(*part.basis.at(rank + j, own_row));
      }
      store(out.at(row, depth + part.slot + rank), values);
    }
  }
}

// blockIdx.y is 0 for the adapters, then one for each matrix.
template <class T>
__global__ void __launch_bounds__(256) dequantize_kernel(const __grid_constant__ FrozenStack stack,
                                                         const __grid_constant__ Adapters<T> adapters, Matrix<T> out) {
  follow_previous_kernel();
  if (blockIdx.y == 0) return fold_adapters(adapters, stack.rows, stack.parts[0].cols, out);
  decode_share<T>(stack.parts[blockIdx.y - 1], 1,
                  [&](int row, int column, const Eight& values) { store(out.at(row, column), values); });
}

template <class T>
__global__ void __launch_bounds__(256)
    dequantize_fp8_kernel(const __grid_constant__ FrozenStack stack, const float* largest, Matrix<uint8_t> out) {
  follow_previous_kernel();
  decode_share<T>(stack.parts[blockIdx.y], fp8_scale(*largest, kWeightLimit),
                  [&](int row, int column, const Eight& values) { store_fp8(out.at(row, column), values, __NV_E4M3); });
}

// A thread turns 16 rows by 8 columns in its registers. A warp is 4 x 8 of those and a block 4 x 2 warps, so that
// reads and writes both cover whole sectors.
constexpr int kTurnRows = 256, kTurnColumns = 128;
template <class T>
__global__ void __launch_bounds__(256)
    dequantize_turned_kernel(const __grid_constant__ FrozenStack stack, const float* largest, Matrix<uint8_t> out) {
  follow_previous_kernel();
  __shared__ QuantTables tables;
  const Frozen& matrix = stack.parts[blockIdx.z];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int row = blockIdx.y * kTurnRows + warp / 2 * 64 + lane / 8 * 16;
  const int column = blockIdx.x * kTurnColumns + warp % 2 * 64 + lane % 8 * 8;
  const float factor = fp8_scale(*largest, kWeightLimit);
  with_bits(matrix, [&](auto bits) {
    stage_tables<bits.value>(matrix, tables);
    if (row >= matrix.rows || column >= matrix.cols) return;
    uint32_t words[8][4];
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      Coded<T, bits.value> coded[4];
      Eight v[4];
      for (int i = 0; i < 4; ++i) coded[i].fetch(matrix, row + 4 * quarter + i, column);
      for (int i = 0; i < 4; ++i) v[i] = coded[i].decode(tables, 0, factor);
      for (int c = 0; c < 8; ++c) words[c][quarter] = pack_fp8(v[0][c], v[1][c], v[2][c], v[3][c], __NV_E4M3);
    }
    for (int c = 0; c < 8; ++c) {
      store_raw(out.at(column + c, matrix.first_row + row), {words[c][0], words[c][1], words[c][2], words[c][3]});
    }
  });
}

template <class T>
__global__ void __launch_bounds__(256) largest_kernel(Matrix<T> x, float* largest) {
  follow_previous_kernel();
  float most = 0;
#pragma unroll 4
  for (int column = threadIdx.x * 8; column < x.cols; column += 256 * 8) {
    most = largest_magnitude(load(x.at(blockIdx.x, column)), most);
  }
  raise_largest(largest, most);
}

// Last rows first: they are the likeliest to be still in cache.
template <class T, __nv_fp8_interpretation_t kType>
__global__ void __launch_bounds__(256)
    cast_fp8_kernel(Matrix<T> x, Eights eights, const float* largest, float limit, Matrix<uint8_t> out,
                    const float* weights_largest, float* factor) {
  follow_previous_kernel();
  const uint32_t share = gridDim.x - 1 - blockIdx.x;
  uint4 raw[kEightsPerThread];
#pragma unroll
  for (int i = 0; i < kEightsPerThread; ++i) {
    const auto [row, column] = own_eight(eights, share, i);
    raw[i] = load_raw(x.at(row, column));
  }
  const float scale = fp8_scale(*largest, limit);
  if (share == 0 && threadIdx.x == 0) *factor = 1 / scale / fp8_scale(*weights_largest, kWeightLimit);
#pragma unroll
  for (int i = 0; i < kEightsPerThread; ++i) {
    const auto [row, column] = own_eight(eights, share, i);
    Eight values = unpack<T>(raw[i]);
    for (float& value : values.values) value *= scale;
    store_fp8(out.at(row, column), values, kType);
  }
}

int share_count(const FrozenStack& stack) {
  return ceil_div(static_cast<int64_t>(stack.tallest) * stack.parts[0].cols, kValuesPerBlock);
}

}  // namespace

void run(const ops::Dequantize& op, DType dtype) {
  const FrozenStack stack(op.matrices);
  with_type(dtype, [&]<class T>(T) {
    launch(dequantize_kernel<T>, dim3(share_count(stack), stack.count + 1), 256, 0, stack, op.adapters, op.out);
  });
}

void run(const ops::DequantizeFp8& op, DType dtype) {
  FLOE_CHECK(dtype == DType::BF16);
  const FrozenStack stack(op.matrices);
  const float* largest = op.largest.row<float>();
  if (!op.transposed) {
    return launch(dequantize_fp8_kernel<bfloat>, dim3(share_count(stack), stack.count), 256, 0, stack, largest, op.out);
  }
  for (const QuantMatrix& matrix : op.matrices) FLOE_CHECK(matrix.rows % 16 == 0);
  const dim3 blocks(ceil_div(op.out.rows, kTurnColumns), ceil_div(stack.tallest, kTurnRows), stack.count);
  launch(dequantize_turned_kernel<bfloat>, blocks, 256, 0, stack, largest, op.out);
}

void run(const ops::Largest& op, DType dtype) {
  with_type(dtype, [&]<class T>(T) { launch(largest_kernel<T>, op.x.rows, 256, 0, op.x, op.largest.row<float>()); });
}

void run(const ops::CastFp8& op, DType dtype) {
  FLOE_CHECK(dtype == DType::BF16);
  launch(op.out.dtype == DType::E4M3 ? cast_fp8_kernel<bfloat, __NV_E4M3> : cast_fp8_kernel<bfloat, __NV_E5M2>,
         ceil_div(op.x.size(), kValuesPerBlock), 256, 0, op.x, Eights(op.x.rows, op.x.cols), op.largest.row<float>(),
         ops::fp8_limit(op.out.dtype), op.out, op.weights_largest.row<float>(), op.factor.row<float>());
}

}  // namespace floe::cuda

// Adds the adapters' update to a frozen product that another kernel made.

#include "kernels/cuda/adapter_tiles.cuh"
#include "kernels/cuda/eight_bit.h"

namespace floe::cuda {
namespace {

template <class T>
struct FinishedProduct : Matrix<T> {
  __device__ Eight eight(int row, int column) const { return load(this->at(row, column)); }
};

// The sums of codes' products, still without their scales and bias.
template <class T, class Sum>
struct CodeSums : Matrix<Sum> {
  __device__ Eight eight(int row, int column) const {
    Eight values = load(this->at(row, column));
    const Eight scales = load(column_scales + column), shift = bias != nullptr ? load(bias + column) : Eight{};
    for (int i = 0; i < 8; ++i) values[i] = values[i] * row_scales[row] * scales[i] + shift[i];
    return values;
  }

  const float *row_scales, *column_scales;
  const T* bias;
};

// One block per tile of the output; a warp takes 16 rows.
template <class T, class Product>
__global__ void __launch_bounds__(kThreads, 2)
    expand_kernel(const __grid_constant__ Adapters<T> adapters, Matrix<T> narrow, Matrix<T> addend, Product frozen,
                  Matrix<T> out, float* largest) {
  follow_previous_kernel();
  const int first_row = blockIdx.y * kTile, first_column = blockIdx.x * kTile, warp_row = first_row + 16 * warp();
  const Tile<kTile> coefficient_tile{shared_base()};
  const Tile<kRankStep> basis_tile{shared_base() + kNarrowBytes};
  uint32_t token_keys[2] = {};
  for (int lower = 0; lower < 2 && adapters.token_keys != nullptr; ++lower) {
    token_keys[lower] = adapters.token_keys[min(warp_row + lane() / 4 + 8 * lower, out.rows - 1)];
  }
  // What the last step reads comes into the cache meanwhile.
  if (const int row = first_row + threadIdx.x / 2, column = first_column + threadIdx.x % 2 * 64;
      row < out.rows && column < out.cols) {
    if (addend) prefetch(addend.at(row, column));
    if (frozen) prefetch(frozen.at(row, column));
  }
  float total[kTile / 2] = {};
  for (int p = 0; p < adapters.count; ++p) {
    const auto& part = adapters.parts[p];
    const int own_column = first_column - part.column;
    if (own_column <= -kTile || own_column >= part.basis.cols) continue;
    for (int first_rank = 0; first_rank < adapters.rank; first_rank += kRankStep) {
      const int rank = min(adapters.rank - first_rank, kRankStep);
      Staged<kTile, kRankStep> coefficients;
      Staged<kRankStep, kTile> basis;
      coefficients.fetch(columns_of(narrow, part.slot + first_rank, rank), first_row, 0);
      basis.fetch(part.basis, first_rank, own_column);
      __syncthreads();
      coefficients.put(coefficient_tile);
      basis.put(basis_tile);
      __syncthreads();
#pragma unroll
      for (int half = 0; half < kTile; half += kTile / 2) {
        float update[kTile / 4] = {};
#pragma unroll 1
        for (int k = 0; k < rank; k += 16) {
          const uint4 rows = coefficient_tile.left(16 * warp(), k);
#pragma unroll
          for (int column = 0; column < kTile / 2; column += 16)
            mma<T>(update + column / 2, rows, basis_tile.right_turned(k, half + column));
        }
        if (adapters.token_keys != nullptr) {
          const uint32_t keys[2] = {token_keys[0] ^ part.dropout_key, token_keys[1] ^ part.dropout_key};
          add_masked(total + half / 2, update, keys, own_column + half, adapters.threshold);
        } else {
          for (int i = 0; i < kTile / 4; ++i) total[half / 2 + i] += update[i];
        }
      }
    }
  }
  // The addend may be the output, so all of it is read before any of it is written.
  uint4 results[kTile / 16];
  int count = 0;
  write_accumulator<T>(total, [&](int row, int column, uint4 update) {
    if (frozen && warp_row + row < out.rows && first_column + column < out.cols) {
      Eight sum = addend ? load(addend.at(warp_row + row, first_column + column)) : Eight{};
      const Eight product = frozen.eight(warp_row + row, first_column + column);
      for (int i = 0; i < 8; ++i) sum[i] += product[i] + unpack<T>(update)[i];
      update = pack<T>(sum);
    }
    results[count++] = update;
  });
#pragma unroll
  for (int i = 0; i < kTile / 16; ++i) {
    const int row = warp_row + lane() / 4 + i % 2 * 8, column = first_column + i / 2 * 32 + lane() % 4 * 8;
    if (row < out.rows && column < out.cols) store_raw(out.at(row, column), results[i]);
  }
  if (largest == nullptr) return;
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    float own = 0;
    for (int i = lower; i < kTile / 16; i += 2) own = largest_magnitude(unpack<T>(results[i]), own);
    own = reduce<4>(own, Max{});
    const int row = warp_row + lane() / 4 + 8 * lower;
    if (lane() % 4 == 0 && row < out.rows) raise_to(largest + row, own);
  }
}

template <class T, class Product>
void expand(const ops::Expand& op, const Product& frozen, const Tensor& largest = {}) {
  launch(expand_kernel<T, Product>, dim3(ceil_div(op.out.cols, kTile), ceil_div(op.out.rows, kTile)), kThreads,
         2 * kNarrowBytes, Adapters<T>(op.adapters, op.dropout), op.coefficients, op.addend, frozen, op.out,
         largest.row<float>());
}

}  // namespace

void run(const ops::Expand& op, DType dtype) {
  ops::Expand sum = op;
  if (!op.frozen) std::swap(sum.frozen, sum.addend);  // the kernel adds an addend only to a product
  with_type(dtype, [&]<class T>(T) { expand<T>(sum, FinishedProduct<T>{sum.frozen}); });
}

void finish_sums(const ops::CodedMatmul& op, DType dtype) {
  const float *row_scales = op.x.scales.row<float>(), *column_scales = op.w.scales.row<float>();
  if (op.sums.dtype == DType::BF16) {
    FLOE_CHECK(dtype == DType::BF16);
    return expand<bfloat>(
        op.update, CodeSums<bfloat, bfloat>{op.sums, row_scales, column_scales, op.bias.row<bfloat>()}, op.largest);
  }
  with_type(dtype, [&]<class T>(T) {
    expand<T>(op.update, CodeSums<T, int32_t>{op.sums, row_scales, column_scales, op.bias.row<T>()}, op.largest);
  });
}

}  // namespace floe::cuda

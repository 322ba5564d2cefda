#include "kernels/cuda/frozen.cuh"
#include "kernels/cuda/low_rank.cuh"

namespace floe::cuda {
namespace {

constexpr int kEightsPerThread = 4;
constexpr int kValuesPerBlock = 256 * kEightsPerThread * 8;

// A thread's i-th eight in a block's share. Threads beyond the end repeat the last one.
__device__ __forceinline__ Eights::Place own_eight(const Eights& eights, uint32_t share, int i) {
  return eights.place(min(share * (kValuesPerBlock / 8) + i * 256 + threadIdx.x, eights.count - 1));
}

// One block's share of the rows that matrix.eights numbers, which start at `top`.
template <class T>
__device__ __forceinline__ void decode_share(const Frozen& matrix, Matrix<T> out, uint32_t share, int top = 0) {
  __shared__ QuantTables tables;
  if (share * (kValuesPerBlock / 8) >= matrix.eights.count) return;
  with_bits(matrix, [&](auto bits) {
    Coded<T, bits.value> coded[kEightsPerThread];
#pragma unroll
    for (int i = 0; i < kEightsPerThread; ++i) {
      const auto [row, column] = own_eight(matrix.eights, share, i);
      coded[i].fetch(matrix, top + row, column);
    }
    stage_tables<bits.value>(matrix, tables);
#pragma unroll
    for (int i = 0; i < kEightsPerThread; ++i) {
      const auto [row, column] = own_eight(matrix.eights, share, i);
      store(out.at(matrix.first_row + top + row, column), coded[i].decode(tables));
    }
  });
}

// blockIdx.y is 0 for the adapters, then one for each matrix.
template <class T>
__global__ void __launch_bounds__(256)
    dequantize_kernel(const __grid_constant__ FrozenStack stack, const __grid_constant__ Folding<T> folding) {
  follow_previous_kernel();
  if (blockIdx.y > 0) return decode_share(stack.parts[blockIdx.y - 1], folding.out, blockIdx.x);
  for (int adapter = 0; adapter < folding.adapters.count; ++adapter) folding.write(adapter);
}

// blockIdx.y is the expert. Each has few blocks, since in generation most have nothing to do.
template <class T>
__global__ void __launch_bounds__(256)
    expand_experts_kernel(const __grid_constant__ Frozen expert, const int32_t* starts, Matrix<T> out) {
  follow_previous_kernel();
  if (starts[blockIdx.y] == starts[blockIdx.y + 1]) return;
  for (uint32_t share = blockIdx.x; share * (kValuesPerBlock / 8) < expert.eights.count; share += gridDim.x) {
    decode_share(expert, out, share, blockIdx.y * expert.rows);
    __syncthreads();
  }
}

}  // namespace

void run(const ops::Dequantize& op, DType dtype) {
  const FrozenStack stack(op.matrices);
  const dim3 blocks(ceil_div(int64_t{stack.tallest} * stack.parts[0].cols, kValuesPerBlock), stack.count + 1);
  with_type(dtype, [&]<class T>(T) { launch(dequantize_kernel<T>, blocks, 256, 0, stack, op.fold); });
}

void run(const ops::ExpandExperts& op, DType dtype) {
  constexpr int64_t kBlocks = 8192;
  const int64_t experts = op.starts.cols - 1;
  Frozen expert = frozen_of(op.matrix, 0);
  expert.eights = Eights(expert.rows /= experts, expert.cols);
  const dim3 blocks(std::min(ceil_div(expert.eights.count, kValuesPerBlock / 8), kBlocks / experts), experts);
  with_type(dtype, [&]<class T>(T) {
    launch(expand_experts_kernel<T>, blocks, 256, 0, expert, op.starts.row<int32_t>(), op.out);
  });
}

}  // namespace floe::cuda

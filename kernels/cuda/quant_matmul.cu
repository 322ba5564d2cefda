#include "kernels/cuda/frozen.cuh"
#include "kernels/cuda/mma.cuh"

namespace floe::cuda {
namespace {

constexpr int kOutputs = 32;  // weight rows per block
constexpr int kStep = ops::QuantMatmul::kDepthStep;

// The block's eight warps split the depth. Weights are the left operand and up to 8 * kGroups tokens the right one.
// A product does not care in which order the depth comes, so each lane reads 32 neighbouring values of both.
template <class T, int kGroups>
__global__ void __launch_bounds__(256) quant_matmul_kernel(const __grid_constant__ FrozenStack stack, Matrix<T> x,
                                                           const T* bias, Matrix<T> addend, Matrix<T> out) {
  __shared__ QuantTables tables;
  __shared__ float by_warp[8][8 * kGroups][kOutputs + 4];
  const Frozen& matrix = stack.parts[blockIdx.y];
  const int first = blockIdx.x * kOutputs;
  // No kernel writes the weights, so they can be on their way to the cache while the one before this still runs.
  const int row_bytes = matrix.cols / 8 * matrix.bits, own_bytes = min(kOutputs, matrix.rows - first) * row_bytes;
  for (int at = threadIdx.x * 128; at < own_bytes; at += 256 * 128) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(matrix.codes + static_cast<size_t>(first) * row_bytes + at));
  }
  follow_previous_kernel();
  if (first >= matrix.rows) return;
  float sums[2][kGroups][4] = {};
  with_bits(matrix, [&](auto bits) {
    stage_tables<bits.value>(matrix, tables);
#pragma unroll(kGroups == 1 ? 2 : 1)
    for (int column = warp() * kStep + lane() % 4 * 32; column < x.cols; column += 8 * kStep) {
      Coded<T, bits.value, 4> coded[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) coded[i].fetch(matrix, min(first + 8 * i + lane() / 4, matrix.rows - 1), column);
#pragma unroll
      for (int eight = 0; eight < 4; ++eight) {
        uint4 w[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) w[i] = pack<T>(coded[i].decode(tables, eight));
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const uint4 tokens = load_raw(x.at(min(8 * group + lane() / 4, x.rows - 1), column + 8 * eight));
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const uint4 &upper = w[2 * i], &lower = w[2 * i + 1];
            mma<T>(sums[i][group], {upper.x, lower.x, upper.y, lower.y}, tokens.x, tokens.y);
            mma<T>(sums[i][group], {upper.z, lower.z, upper.w, lower.w}, tokens.z, tokens.w);
          }
        }
      }
    }
  });
#pragma unroll
  for (int i = 0; i < 8 * kGroups; ++i) {
    const int tile = i / (4 * kGroups), group = i / 4 % kGroups, entry = i % 4;
    by_warp[warp()][8 * group + lane() % 4 * 2 + entry % 2][16 * tile + entry / 2 * 8 + lane() / 4] =
        sums[tile][group][entry];
  }
  __syncthreads();
  const int column = matrix.first_row + first + lane();
  for (int token = warp(); token < x.rows && first + lane() < matrix.rows; token += 8) {
    float sum = bias != nullptr ? static_cast<float>(bias[column]) : 0;
    if (addend) sum += static_cast<float>(*addend.at(token, column));
    for (const auto& partial : by_warp) sum += partial[token][lane()];
    *out.at(token, column) = static_cast<T>(sum);
  }
}

}  // namespace

void run(const ops::QuantMatmul& op, DType dtype) {
  const FrozenStack stack(op.matrices);
  with_type(dtype, [&]<class T>(T) {
    launch(op.x.rows <= 8 ? quant_matmul_kernel<T, 1> : quant_matmul_kernel<T, ops::QuantMatmul::kMaxRows / 8>,
           dim3(ceil_div(stack.tallest, kOutputs), stack.count), 256, 0, stack, op.x, op.bias.row<T>(), op.addend,
           op.out);
  });
}

}  // namespace floe::cuda

#include <algorithm>

#include "kernels/cuda/frozen.cuh"
#include "kernels/cuda/mma.cuh"

namespace floe::cuda {
namespace {

constexpr int kOutputs = 32;  // weight rows per block
constexpr int kStep = ops::QuantMatmul::kDepthStep;

// Turns codes into a product's operand. 4-bit codes are looked up a byte at a time and scaled at 16 bits, as in
// bitsandbytes' own kernel for one row. Each lane has a copy of that table in its own bank.
template <class T, int kBits>
struct Decoder {
  __device__ __forceinline__ void stage(const Frozen& matrix) {
    if constexpr (kBits == 4) {
      const uint32_t pair = pack<T>(matrix.tables->values[threadIdx.x / 16], matrix.tables->values[threadIdx.x % 16]);
      for (int i = 0; i < 8; ++i) store_raw(&pairs[threadIdx.x][(i + lane()) % 8 * 4], {pair, pair, pair, pair});
    }
    stage_tables<kBits>(matrix, tables);
  }

  __device__ __forceinline__ uint4 operand(const Coded<T, kBits, 4>& coded, int eight) const {
    if constexpr (kBits != 4) {
      return pack<T>(coded.decode(tables, eight));
    } else {
      const uint32_t scale = pack<T>(coded.block_scale(tables), coded.block_scale(tables));
      const auto scaled = [&](int byte) {
        using Pair = std::conditional_t<std::is_same_v<T, half>, half2, __nv_bfloat162>;
        const uint32_t pair = pairs[__byte_perm(coded.words.at[eight], 0, 0x4440 + byte)][lane()];
        const Pair product = __hmul2(reinterpret_cast<const Pair&>(pair), reinterpret_cast<const Pair&>(scale));
        return reinterpret_cast<const uint32_t&>(product);
      };
      return {scaled(0), scaled(1), scaled(2), scaled(3)};
    }
  }

  alignas(16) uint32_t pairs[kBits == 4 ? 256 : 1][32];
  QuantTables tables;
};

// The block's eight warps split the depth. Weights are the left operand and up to 8 * kGroups tokens the right one.
// A product does not care in which order the depth comes, so each lane reads 32 neighbouring values of both.
template <class T, int kBits, int kGroups>
__global__ void __launch_bounds__(256, kBits < 16 && kGroups == 1 ? 2 : 1)
    quant_matmul_kernel(const __grid_constant__ FrozenStack stack, Matrix<T> x, const T* bias, Matrix<T> addend,
                        Matrix<T> out) {
  __shared__ union {
    Decoder<T, kBits> decoder;
    float by_warp[8][8 * kGroups][kOutputs + 4];
  } shared;
  const Frozen& matrix = stack.parts[blockIdx.y];
  const int first = blockIdx.x * kOutputs, first_column = warp() * kStep + lane() % 4 * 32;
  if (first >= matrix.rows || matrix.bits != kBits) return follow_previous_kernel();

  // The first weights and the tables are read while the kernel before this one still runs.
  Coded<T, kBits, 4> next[4];
  const auto fetch = [&](int column) {
    if (column >= x.cols) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) next[i].fetch(matrix, min(first + 8 * i + lane() / 4, matrix.rows - 1), column);
  };
  fetch(first_column);
  shared.decoder.stage(matrix);
  follow_previous_kernel();

  float sums[2][kGroups][4] = {};
#pragma unroll 1
  for (int column = first_column; column < x.cols; column += 8 * kStep) {
    const Coded<T, kBits, 4> coded[4] = {next[0], next[1], next[2], next[3]};
    fetch(column + 8 * kStep);
#pragma unroll
    for (int eight = 0; eight < 4; ++eight) {
      uint4 w[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) w[i] = shared.decoder.operand(coded[i], eight);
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
  __syncthreads();
  auto& by_warp = shared.by_warp;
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

// A checkpoint may leave some of a stack's matrices unquantised, so each width of code has its own launch.
template <class T, int kBits>
void launch_for(const ops::QuantMatmul& op, const FrozenStack& stack) {
  if (std::ranges::count(stack.parts, kBits, &Frozen::bits) == 0) return;
  constexpr int kMostGroups = ops::QuantMatmul::kMaxRows / 8;
  launch(op.x.rows <= 8 ? quant_matmul_kernel<T, kBits, 1> : quant_matmul_kernel<T, kBits, kMostGroups>,
         dim3(ceil_div(stack.tallest, kOutputs), stack.count), 256, 0, stack, op.x, op.bias.row<T>(), op.addend,
         op.out);
}

}  // namespace

void run(const ops::QuantMatmul& op, DType dtype) {
  const FrozenStack stack(op.matrices);
  with_type(dtype, [&]<class T>(T) {
    launch_for<T, 4>(op, stack);
    launch_for<T, 8>(op, stack);
    launch_for<T, 16>(op, stack);
  });
}

}  // namespace floe::cuda

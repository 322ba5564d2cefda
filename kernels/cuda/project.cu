// The adapters' products of a wide matrix. They are bound by memory, so they read it exactly once.

#include "kernels/cuda/adapter_tiles.cuh"

namespace floe::cuda {
namespace {

// kRowTiles is how many tiles of `projected` a block holds in registers, 0 for none. In a tile, a warp takes 16 rows
// for the projection and 16 columns for the gradient. The next tile is fetched while this one is multiplied.
template <class T, int kRank, int kRowTiles, bool kGradient, bool kDots = false>
__global__ void __launch_bounds__(kThreads, kRank == 64 && kGradient ? 1 : 2)
    project_kernel(const __grid_constant__ Adapters<T> adapters, Matrix<T> wide, Matrix<T> narrow,
                   const __grid_constant__ Partials partials, Matrix<T> d_out, Matrix<float> statistics) {
  follow_previous_kernel();
  const int block = blockIdx.x, first_rank = blockIdx.z * kRankStep;
  int adapter = 0;
  while (block >= partials.first_blocks[adapter + 1]) ++adapter;
  const auto& part = adapters.parts[adapter];
  const int rank = min(adapters.rank - first_rank, kRankStep);
  const Matrix<T> x = columns_of(wide, part.column, part.basis.cols);
  const Matrix<T> coefficients = columns_of(narrow, part.slot + first_rank, rank);
  const int first_row = blockIdx.y * partials.row_tiles * kTile,
            first_column = (block - partials.first_blocks[adapter]) * partials.column_tiles * kTile;
  const int end_row = min(x.rows, first_row + partials.row_tiles * kTile);
  const int end_column = min(x.cols, first_column + partials.column_tiles * kTile);
  const bool masked = kRowTiles <= 1 && adapters.token_keys != nullptr;

  const Tile<kTile> x_tile{shared_base()}, coefficient_tile{shared_base() + kWideBytes};
  const Tile<kRank> basis_tile{shared_base() + kWideBytes + (kGradient ? kNarrowBytes : 0)};
  Staged<kTile, kTile> next_x, next_d_out;
  Staged<kTile, kRank> next_coefficients;
  Staged<kRank, kTile> next_basis;
  uint32_t next_keys[next_x.kCount];
  const auto fetch = [&](int row, int column) {
    next_x.fetch(x, row, column);
    if (kDots) next_d_out.fetch(d_out, row, column);
    if (kGradient) next_coefficients.fetch(coefficients, row, 0);
    if (kRowTiles > 0 && row == first_row) next_basis.fetch(part.basis, first_rank, column);
    for (int i = 0; i < next_x.kCount && masked; ++i)
      next_keys[i] = adapters.token_keys[min(row + next_x.row(i), x.rows - 1)];
  };

  float projected[kRowTiles > 0 ? kRowTiles : 1][kRank / 2] = {}, gradient[kRank / 2];
  const auto multiply_tile = [&](int row, int column) {
#pragma unroll
    for (int i = 0; i < (kDots ? next_x.kCount : 0); ++i) {
      const float along = dot_across<kTile>(unpack<T>(next_x.raw[i]), unpack<T>(next_d_out.raw[i]));
      const int own = row + next_x.row(i);
      if (next_x.column() == 0 && own < x.rows) *statistics.at(column / kTile, 2 * own + 1) = along;
    }
#pragma unroll
    for (int i = 0; i < next_x.kCount && masked; ++i) {
      next_x.raw[i] =
          next_x.raw[i] & mask_of_eight(next_keys[i] ^ part.dropout_key, column + next_x.column(), adapters.threshold);
    }
    __syncthreads();
    next_x.put(x_tile);
    if (kGradient) next_coefficients.put(coefficient_tile);
    if (kRowTiles > 0 && row == first_row) next_basis.put(basis_tile);
    __syncthreads();
    const bool wraps = row + kTile >= end_row;
    if (!wraps || column + kTile < end_column) fetch(wraps ? first_row : row + kTile, wraps ? column + kTile : column);
#pragma unroll
    for (int k = 0; k < kTile; k += 16) {
      if (kRowTiles > 0) {
        const uint4 rows = x_tile.left(16 * warp(), k);
        for (int r = 0; r < kRank; r += 16) mma<T>(projected[0] + r / 2, rows, basis_tile.right(r, k));
      }
      if (kGradient) {
        const uint4 columns = x_tile.right_turned(k, 16 * warp());
        for (int r = 0; r < kRank; r += 16) mma<T>(gradient + r / 2, coefficient_tile.left_turned(k, r), columns);
      }
    }
  };

  fetch(first_row, first_column);
  for (int column = first_column; column < end_column; column += kTile) {
    for (float& value : gradient) value = 0;
#pragma unroll 1
    for (int t = 0; t < (kRowTiles > 0 ? kRowTiles : partials.row_tiles); ++t) {
      if (first_row + t * kTile < end_row) multiply_tile(first_row + t * kTile, column);
        // Registers cannot be indexed, so the row tiles' sums move round instead.
#pragma unroll
      for (int i = 0; i < (kRowTiles - 1) * kRank / 2; ++i) {
        float* sums = &projected[0][0];
        const float first = sums[i];
        sums[i] = sums[i + kRank / 2];
        sums[i + kRank / 2] = first;
      }
    }
#pragma unroll
    for (int i = 0; i < (kGradient ? kRank / 2 : 0); i += 2) {
      const int slot = i / 8 * 16 + (i & 2) * 4 + lane() / 4, at = column + 16 * warp() + (i & 4) * 2 + lane() % 4 * 2;
      if (slot >= rank || at >= x.cols) continue;
      *reinterpret_cast<float2*>(partials.gradient_at(adapter, blockIdx.y, first_rank + slot, at)) = {gradient[i],
                                                                                                      gradient[i + 1]};
    }
  }
#pragma unroll
  for (int t = 0; t < kRowTiles; ++t) {
#pragma unroll
    for (int i = 0; i < kRank / 2; i += 2) {
      const int row = first_row + t * kTile + 16 * warp() + (i & 2) * 4 + lane() / 4, slot = i / 4 * 8 + lane() % 4 * 2;
      if (row >= x.rows || slot >= rank) continue;
      *reinterpret_cast<float2*>(partials.projected_at(block, row, first_rank + slot)) = {projected[t][i],
                                                                                          projected[t][i + 1]};
    }
  }
}

__device__ __forceinline__ float4 add_partials(const float* first, int64_t step, int count, float4 sum) {
  constexpr int kInFlight = 10;
#pragma unroll 1
  for (int done = 0; done < count; done += kInFlight) {
    float4 partials[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      partials[i] = done + i < count ? *reinterpret_cast<const float4*>(first + (done + i) * step) : float4{};
#pragma unroll
    for (const float4& partial : partials) sum = sum + partial;
  }
  return sum;
}

// Along blockIdx.z, those that there are of an adapter's projection, gradient and fold. A thread takes four sums.
template <class T>
__global__ void __launch_bounds__(kThreads)
    finish_project_kernel(const __grid_constant__ Adapters<T> adapters, const __grid_constant__ Partials partials,
                          float scale, Matrix<T> projected, Matrix<T> kept,
                          const __grid_constant__ Folding<T> folding) {
  follow_previous_kernel();
  if (folding.adapters.count > 0 && blockIdx.z == gridDim.z - 1) {
    for (int adapter = blockIdx.y; adapter < folding.adapters.count; adapter += gridDim.y) folding.write(adapter);
    return;
  }
  const auto& part = adapters.parts[blockIdx.y];
  const int index = (blockIdx.x * kThreads + threadIdx.x) * 4, rank = adapters.rank;
  if (projected && blockIdx.z == 0) {
    const int row = index / rank, slot = index % rank;
    if (row >= projected.rows) return;
    const int* blocks = partials.first_blocks + blockIdx.y;
    const float4 sum = add_partials(partials.projected_at(blocks[0], row, slot),
                                    static_cast<int64_t>(partials.rows) * rank, blocks[1] - blocks[0], {});
    const uint2 packed{pack<T>(sum.x * scale, sum.y * scale), pack<T>(sum.z * scale, sum.w * scale)};
    *reinterpret_cast<uint2*>(projected.at(row, part.slot + slot)) = packed;
    if (kept) *reinterpret_cast<uint2*>(kept.at(row, part.slot + slot)) = packed;
  } else if (index < rank * part.basis.cols) {
    auto* gradient = reinterpret_cast<float4*>(part.gradient + index);
    *gradient = add_partials(partials.gradient_at(blockIdx.y, 0, index / part.basis.cols, index % part.basis.cols),
                             static_cast<int64_t>(rank) * partials.widest, partials.row_blocks, *gradient);
  }
}

template <class T, int kRank>
void project(const ops::Project& op, DType dtype, const HeadDots& dots) {
  const ops::Project::Tiling tiling = op.tiling();
  const Adapters<T> adapters(op.adapters, op.dropout);
  const Partials partials(op, tiling);
  const bool projects = static_cast<bool>(op.projected), accumulates = static_cast<bool>(op.coefficients);
  FLOE_CHECK(!(projects && accumulates && op.dropout.token_keys));
  const auto launch_over = [&](auto kernel, const Partials& layout, int shared_bytes) {
    launch(kernel, dim3(tiling.first_blocks.back(), layout.row_blocks, ceil_div(adapters.rank, kRankStep)), kThreads,
           kWideBytes + shared_bytes, adapters, op.x, op.coefficients, layout, dots.d_out, dots.statistics);
  };
  constexpr int kBasisBytes = kRank * kTile * 2;
  if (projects && accumulates && kernel_architecture() >= 70) {  // earlier GPUs lack the shared memory for both at once
    launch_over(project_kernel<T, kRank, ops::Project::joint_row_tiles(kRank), true>, partials,
                kNarrowBytes + kBasisBytes);
  } else {
    Partials by_tile = partials;
    by_tile.row_tiles = 1;
    by_tile.row_blocks = ceil_div(op.x.rows, kTile);
    if (projects) launch_over(project_kernel<T, kRank, 1, false>, by_tile, kBasisBytes);
    if (accumulates)
      launch_over(dots.d_out ? project_kernel<T, kRank, 0, true, true> : project_kernel<T, kRank, 0, true>, partials,
                  kNarrowBytes);
  }
  finish_projection(op, tiling, dtype);
}

}  // namespace

void finish_projection(const ops::Project& op, const ops::Project::Tiling& tiling, DType dtype) {
  const bool projects = static_cast<bool>(op.projected), accumulates = static_cast<bool>(op.coefficients);
  const int64_t sums = op.adapters.rank() * std::max(projects ? op.x.rows : 0, accumulates ? tiling.widest : 0);
  with_type(dtype, [&]<class T>(T) {
    const Folding<T> folding(op.fold);
    const dim3 blocks(ceil_div(std::max<int64_t>(sums / 4, folding.eights()), kThreads), op.adapters.size(),
                      projects + accumulates + !op.fold.adapters.empty());
    launch(finish_project_kernel<T>, blocks, kThreads, 0, op.adapters, Partials(op, tiling), op.scale, op.projected,
           op.kept, folding);
  });
}

void run(const ops::Project& op, DType dtype, const HeadDots& dots) {
  with_type(dtype, [&]<class T>(T) {
    const int64_t rank = op.adapters.rank();
    (rank <= 16 ? project<T, 16> : rank <= 32 ? project<T, 32> : project<T, 64>)(op, dtype, dots);
  });
}

}  // namespace floe::cuda

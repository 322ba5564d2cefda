#pragma once

// The adapters' products, taken from an elementwise kernel's values while they are still in registers.
//
// A warp owns 32 columns and walks down the rows, 16 at a time. A lane holds 8 neighbouring columns of rows lane / 4
// and lane / 4 + 8. Products over the columns take those as they are, since the order of a sum does not matter;
// products over the rows transpose them first.

#include "kernels/cuda/low_rank.cuh"
#include "kernels/cuda/mma.cuh"

namespace floe::cuda {

constexpr int kStripThreads = ops::Project::kStripColumns, kStripWarps = kStripThreads / 32;

// A lane's share of 16 x 32 values.
struct Patch {
  uint4 rows[2];
};

// One ops::Project.
template <class T>
struct Side {
  Side(const ops::Project& op)
      : adapters(op.adapters), coefficients(op.coefficients), partials(op, op.strip_tiling()) {}
  Adapters<T> adapters;
  Matrix<T> coefficients;
  Partials partials;
};

struct Strip {
  __device__ Strip(int rows, int width)
      : column(blockIdx.x * kStripThreads + 32 * warp() + lane() % 4 * 8), inside(column < width) {
    const int share = (rows + 16 * gridDim.y - 1) / (16 * gridDim.y) * 16;
    first_row = blockIdx.y * share;
    end_row = min(rows, first_row + share);
  }

  template <class T>
  __device__ __forceinline__ Patch fetch(Matrix<T> from, int row, int end, int offset = 0) const {
    Patch patch;
    for (int lower = 0; lower < 2; ++lower) {
      const int own = row + lane() / 4 + 8 * lower;
      patch.rows[lower] = inside && own < end ? load_raw(from.at(own, offset + column)) : uint4{};
    }
    return patch;
  }

  template <class T>
  __device__ __forceinline__ Patch basis(const Side<T>& side, int adapter) const {
    return fetch(side.adapters.parts[adapter].basis, 0, side.adapters.rank);
  }

  int column;
  bool inside;
  int first_row, end_row;
};

// The warps' shares of patch basis', for each adapter.
template <int kAdapters>
using WarpSums = float2[kStripWarps][kAdapters * 4][32];

template <class T, int kAdapters>
__device__ __forceinline__ void project(const Patch* patches, const Patch* bases, WarpSums<kAdapters>& sums) {
#pragma unroll
  for (int adapter = 0; adapter < kAdapters; ++adapter) {
    const Patch& basis = bases[adapter];
    const uint4 &upper = patches[adapter].rows[0], &lower = patches[adapter].rows[1];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum[4] = {};
      mma<T>(sum, {upper.x, lower.x, upper.y, lower.y}, basis.rows[half].x, basis.rows[half].y);
      mma<T>(sum, {upper.z, lower.z, upper.w, lower.w}, basis.rows[half].z, basis.rows[half].w);
      sums[warp()][4 * adapter + 2 * half][lane()] = {sum[0], sum[1]};
      sums[warp()][4 * adapter + 2 * half + 1][lane()] = {sum[2], sum[3]};
    }
  }
}

// Adds up the shares, after a barrier.
template <class T, int kAdapters>
__device__ __forceinline__ void write_projection(const Side<T>& side, const Strip& strip, int row,
                                                 const WarpSums<kAdapters>& sums) {
  const int own = row + lane() / 4 + warp() % 2 * 8, slot = warp() / 2 % 2 * 8 + lane() % 4 * 2;
  if (warp() >= 4 * kAdapters || own >= strip.end_row || slot >= side.adapters.rank) return;
  float2 total{};
  for (const auto& share : sums) total = {total.x + share[warp()][lane()].x, total.y + share[warp()][lane()].y};
  *reinterpret_cast<float2*>(side.partials.projected_at(warp() / 4 * gridDim.x + blockIdx.x, own, slot)) = total;
}

// coefficients' patch, over all of a strip's rows. A lane has the sums of ranks lane / 4 and lane / 4 + 8, in its own
// 8 columns.
template <class T>
struct GradientSums {
  __device__ __forceinline__ void add(uint4 turned_coefficients, const Patch& patch) {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      mma<T>(sums[pair], turned_coefficients, transposed((&patch.rows[0].x)[pair]),
             transposed((&patch.rows[1].x)[pair]));
    }
  }

  __device__ __forceinline__ void write(const Partials& partials, int adapter, int first_rank, int column) const {
#pragma unroll
    for (int later = 0; later < 2; ++later) {
      const int slot = first_rank + lane() / 4 + 8 * later;
      Eight values;
      for (int i = 0; i < 8; ++i) values[i] = sums[i / 2][2 * later + i % 2];
      if (slot < partials.rank) store(partials.gradient_at(adapter, blockIdx.y, slot, column), values);
    }
  }

  float sums[4][4] = {};
};

}  // namespace floe::cuda

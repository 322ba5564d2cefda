#pragma once

// Hopper's clusters for ops::ClusterTiling. Block x has a strip of the columns, and the blocks with one y take the same
// steps of 16 rows. A lane works on rows lane / 4 and lane / 4 + 8 of a step.

#include <map>
#include <tuple>

#include "kernels/cuda/hopper.cuh"
#include "kernels/cuda/low_rank.cuh"
#include "kernels/cuda/resident.h"

namespace floe::cuda {

constexpr int kStepRows = ops::ClusterTiling::kStepRows, kUnitRanks = ops::ClusterTiling::kUnitRanks;
constexpr int kPanelColumns = ops::ClusterTiling::kPanelColumns, kMostStrips = ops::ClusterTiling::kMostStrips;
using StepTile = Tile<kStepRows>;

// A kernel's matrices, as a block sees them.
struct Strips {
  Strips(const Tensor& x, const ops::ClusterTiling& tiling)
      : rows(x.rows), cols(x.cols), panels(tiling.strip_columns / kPanelColumns) {}
  CUtensorMap map_of(const Tensor& matrix) const {
    return matrix ? panels_map(matrix, kStepRows, panels) : CUtensorMap{};
  }

  __host__ __device__ int width() const { return panels * kPanelColumns; }
  __host__ __device__ int step_bytes() const { return panels * StepTile::kPanelBytes; }
  __device__ int first_panel() const { return blockIdx.x * panels; }
  __device__ int first_column() const { return blockIdx.x * width(); }
  // Negative after the last step. The last rows come first: they are the likeliest to be still in cache.
  __device__ int first_row(int step) const {
    return ((rows - 1) / kStepRows - static_cast<int>(step * gridDim.y + blockIdx.y)) * kStepRows;
  }

  int rows, cols, panels;
};

// Launches as many row blocks as run at once, which it sets in `tiling` before it calls problem_for(). Blocks that
// share nothing need no clusters.
template <class Problem, class ProblemFor>
void launch_over_rows(void (*kernel)(Problem), ops::ClusterTiling& tiling, bool shares, unsigned warps,
                      int shared_bytes, const ProblemFor& problem_for) {
  const unsigned cluster = shares ? tiling.strips : 1;
  static std::map<std::tuple<void (*)(Problem), unsigned, unsigned, int>, int> clusters_at_once;
  int& clusters = clusters_at_once[{kernel, cluster, warps, shared_bytes}];
  if (shares && clusters == 0) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, std::max(shared_bytes, 48 << 10)));
    cudaLaunchAttribute size{cudaLaunchAttributeClusterDimension};
    size.val.clusterDim = {cluster, 1, 1};
    const cudaLaunchConfig_t config{cluster, 32 * warps, static_cast<size_t>(shared_bytes), stream(), &size, 1};
    check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config));
  }
  const int64_t at_once = shares ? clusters - multiprocessors_for_transfers
                                 : tiling.row_blocks - ceil_div(multiprocessors_for_transfers, tiling.strips);
  tiling.row_blocks = std::clamp<int64_t>(at_once, 1, tiling.row_blocks);
  launch_clusters(kernel, dim3(tiling.strips, tiling.row_blocks), cluster, 32 * warps, shared_bytes, problem_for());
}

#if FLOE_ARCHITECTURE == 90

// How such a kernel starts, once it has made its barriers.
__device__ __forceinline__ void join_cluster(bool shares) {
  publish_shared();
  __syncthreads();
  if (shares) asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
  follow_previous_kernel();
}

__device__ __forceinline__ float from_lane(float value, int from) { return __shfl_sync(kWholeWarp, value, from); }
__device__ __forceinline__ float4 from_lane(float4 v, int from) {
  return {from_lane(v.x, from), from_lane(v.y, from), from_lane(v.z, from), from_lane(v.w, from)};
}

template <class Combine>
__device__ __forceinline__ float combine_each(float a, float b, Combine combine) {
  return combine(a, b);
}
template <class Combine>
__device__ __forceinline__ float4 combine_each(float4 a, float4 b, Combine combine) {
  return {combine(a.x, b.x), combine(a.y, b.y), combine(a.z, b.z), combine(a.w, b.w)};
}

#endif

}  // namespace floe::cuda

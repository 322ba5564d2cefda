#pragma once

// Hopper's clusters for ops::ClusterTiling. Block x has a strip of the columns, and the blocks with one y take the same
// steps of 16 rows. A lane works on rows lane / 4 and lane / 4 + 8 of a step.

#include <map>
#include <tuple>

#include "kernels/cuda/codes.cuh"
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

// The dropout keys of a lane's two rows; zeros without dropout, or after the last step.
__device__ __forceinline__ uint2 keys_of_step(const uint32_t* keys, int first_row, int rows) {
  if (keys == nullptr || first_row < 0) return {};
  return {keys[min(first_row + lane() / 4, rows - 1)], keys[min(first_row + lane() / 4 + 8, rows - 1)]};
}

// Rows' sums and sums of squares, by the tensor cores: the squares are the diagonal of x x'.
template <class T>
struct RowMoments {
  __device__ __forceinline__ void add(uint4 left_operand) {
    mma<T>(sums, left_operand, pack<T>(1, 1), pack<T>(1, 1));
    mma<T>(upper, left_operand, left_operand.x, left_operand.z);
    mma<T>(lower, left_operand, left_operand.y, left_operand.w);
  }
  // The one lane of each four that has them: the upper row's sum and squares, then the lower row's.
  static __device__ __forceinline__ int holder() { return lane() / 4 * 4 + lane() / 8; }
  __device__ __forceinline__ float4 held() const {
    const bool odd = (lane() & 4) != 0;
    return {sums[0], odd ? upper[1] : upper[0], sums[2], odd ? lower[3] : lower[2]};
  }

  float sums[4] = {}, upper[4] = {}, lower[4] = {};
};

// The largest magnitudes in a lane's two rows, from left operands of bf16.
struct RowLargest {
  __device__ __forceinline__ void add(uint4 left_operand) {
    for (int i = 0; i < 4; ++i)
      asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pairs[i % 2]) : "r"((&left_operand.x)[i]));
  }
  __device__ __forceinline__ float of_warp(int lower) const {
    const float2 pair = unpack<bfloat>(pairs[lower]);
    return reduce<4>(fmaxf(fabsf(pair.x), fabsf(pair.y)), Max{});
  }

  uint32_t pairs[2] = {};  // of any sign
};

// Writes a step's rows of bf16 in FP8, as ops::CodeRows does.
class StepCodes {
 public:
  __device__ __forceinline__ StepCodes(Matrix<uint8_t> codes, float* scales, int first_row, const float (&largest)[2])
      : codes_(codes.at(first_row + lane() / 4, lane() % 4 * 16)),
        stride_(codes.stride),
        rows_left_(codes.rows - first_row - lane() / 4) {
    for (int lower = 0; lower < 2; ++lower) {
      const float scale = largest[lower] * (1 / kLimit);
      factors_[lower] = fast_inverse(fmaxf(scale, 1e-36F));
      if (scales != nullptr && lane() % 4 == 0 && 8 * lower < rows_left_)
        scales[first_row + lane() / 4 + 8 * lower] = scale;
    }
  }

  __device__ __forceinline__ void write(StepTile panel, int column) const {
    uint4 raw[2][2];
    for (int i = 0; i < 4; ++i)
      raw[i / 2][i % 2] = get_shared(panel.below(i / 2 * 8).at(lane() / 4, lane() % 4 * 16 + i % 2 * 8));
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const uint2 low = eight_fp8(unpack<bfloat>(raw[lower][0]), factors_[lower]),
                  high = eight_fp8(unpack<bfloat>(raw[lower][1]), factors_[lower]);
      if (8 * lower < rows_left_) store_raw(codes_ + 8 * lower * stride_ + column, {low.x, low.y, high.x, high.y});
    }
  }

 private:
  static constexpr float kLimit = ops::CodedRows::limit(DType::E4M3);
  uint8_t* codes_;
  int stride_, rows_left_;
  float factors_[2];
};

#endif

}  // namespace floe::cuda

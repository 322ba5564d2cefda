// ops::GroupedMatmul on Hopper. A block stays on its multiprocessor and takes tile after tile: one thread feeds it
// through the copy engine, and two groups of warps multiply 64 rows each. An adapter is a few more steps of 16.

#include "kernels/cuda/grouped.cuh"
#include "kernels/cuda/hopper.cuh"
#include "kernels/cuda/resident.h"

namespace floe::cuda {
namespace {

constexpr int kThreads = 2 * 128 + 32, kLeftBytes = kGroupedRows * kGroupedDepth * 2, kRankStep = ops::kExpertRankStep;
constexpr int kWide = 256, kNarrow = 64;  // a tile's columns
template <int kColumns>
constexpr int kStageBytes = kLeftBytes + kColumns* kGroupedDepth * 2;
template <int kColumns>
constexpr int kStages = kColumns == kWide ? 4 : 8;

template <class T>
struct GroupedProblem {
  CUtensorMap x, w, coefficients, basis;
  Matrix<int32_t> starts;
  GroupedResult<T> result;
  int depth, rank, column_tiles, tiles;
};

#if FLOE_ARCHITECTURE == 90
template <class T, int kColumns, bool kBackward>
class GroupedPipeline {
 public:
  __device__ __forceinline__ explicit GroupedPipeline(const GroupedProblem<T>& problem) : problem_(problem) {}

  __device__ __forceinline__ void run() {
    if (threadIdx.x < kDepth) {
      full(threadIdx.x).init(1);
      emptied(threadIdx.x).init(2 * 128);
      publish_shared();
    }
    __syncthreads();
    follow_previous_kernel();
    const bool feeds = group() == 2;
    if (feeds && lane() != 0) return;
    for (int tile = blockIdx.x; tile < problem_.tiles; tile += gridDim.x) {
      const ExpertRows rows(problem_.starts, tile / problem_.column_tiles);
      const int column = tile % problem_.column_tiles * kColumns;
      if (rows.first < rows.end) feeds ? feed(rows, column) : multiply(rows, column);
    }
  }

 private:
  static constexpr int kDepth = kStages<kColumns>;

  static __device__ __forceinline__ Barrier* barriers() {
    return reinterpret_cast<Barrier*>(shared_memory + kDepth * kStageBytes<kColumns>);
  }
  static __device__ __forceinline__ Barrier& full(unsigned step) { return barriers()[step % kDepth]; }
  static __device__ __forceinline__ Barrier& emptied(unsigned step) { return barriers()[kDepth + step % kDepth]; }
  static __device__ __forceinline__ uint32_t left(unsigned step) {
    return shared_base() + step % kDepth * kStageBytes<kColumns>;
  }

  // The right side is kRows of the depth, from `row` on if it is turned.
  template <bool kTurned, int kRows>
  __device__ __forceinline__ void feed_step(const CUtensorMap& x, int x_row, int depth, const CUtensorMap& w, int row,
                                            int column) {
    emptied(step_).wait(step_ / kDepth - 1);
    full(step_).arrive_expecting(kLeftBytes + kColumns * kRows * 2);
    load_box(x, x_row, depth, left(step_), full(step_));
#pragma unroll
    for (int panel = 0; panel < (kTurned ? kColumns / 64 : 1); ++panel)
      load_box(w, row, column + 64 * panel, left(step_) + kLeftBytes + panel * kRows * 128, full(step_));
    ++step_;
  }

  __device__ __forceinline__ void feed(const ExpertRows& rows, int column) {
    const GroupedProblem<T>& p = problem_;
    for (int depth = 0; depth < p.depth; depth += kGroupedDepth) {
      feed_step<kBackward, kGroupedDepth>(
          p.x, rows.first, depth, p.w,
          kBackward ? rows.expert * p.depth + depth : rows.expert * p.result.out.cols + column,
          kBackward ? column : depth);
    }
    for (int rank = 0; rank < p.rank; rank += kRankStep)
      feed_step<true, kRankStep>(p.coefficients, rows.first, rank, p.basis, rows.expert * p.rank + rank, column);
  }

  // It returns once the step before is done.
  template <bool kTurned, int kRows>
  __device__ __forceinline__ void multiply_step(float (&sum)[kColumns / 2]) {
    const uint64_t a = describe_tile(left(step_) + group() * 64 * 128, 16),
                   b = describe_tile(left(step_) + kLeftBytes, kTurned ? kRows * 128 : 16);
    full(step_).wait(step_ / kDepth);
    start_products();
#pragma unroll
    for (int k = 0; k < kRows; k += 16) wgmma<T, true, kTurned>(sum, a + k * 2 / 16, b + k * (kTurned ? 128 : 2) / 16);
    commit_products();
    await_products<1>();
    ++step_;
  }

  __device__ __forceinline__ void multiply(const ExpertRows& rows, int column) {
    const int first_row = uniform(rows.first + 64 * group());
    if (first_row >= uniform(rows.end)) {
      for (int i = 0; i < problem_.depth / kGroupedDepth + problem_.rank / kRankStep; ++i, ++step_) {
        full(step_).wait(step_ / kDepth);
        emptied(step_).arrive();
      }
      return;
    }
    float sum[kColumns / 2] = {};
    pin(sum);
    for (int depth = 0; depth < problem_.depth; depth += kGroupedDepth) {
      multiply_step<kBackward, kGroupedDepth>(sum);
      if (depth > 0) emptied(step_ - 2).arrive();
    }
    for (int rank = 0; rank < problem_.rank; rank += kRankStep) {
      multiply_step<true, kRankStep>(sum);
      emptied(step_ - 2).arrive();
    }
    await_products<0>();
    pin(sum);
    emptied(step_ - 1).arrive();
    problem_.result.write(sum, rows, first_row + warp() % 4 * 16, column);
  }

  const GroupedProblem<T>& problem_;
  unsigned step_ = 0;
};
#endif

template <class T, int kColumns, bool kBackward>
__global__ void __launch_bounds__(kThreads, 1)
    grouped_hopper_kernel(const __grid_constant__ GroupedProblem<T> problem) {
#if FLOE_ARCHITECTURE == 90
  GroupedPipeline<T, kColumns, kBackward>(problem).run();
#endif
}

template <class T, int kColumns, bool kBackward>
void launch_grouped(const ops::GroupedMatmul& op) {
  const int rank = op.coefficients.cols, column_tiles = ceil_div(op.out.cols, kColumns);
  const GroupedProblem<T> problem{tensor_map(op.x, kGroupedRows),
                                  tensor_map(op.w, kBackward ? kGroupedDepth : kColumns),
                                  rank > 0 ? tensor_map(op.coefficients, kGroupedRows) : CUtensorMap{},
                                  rank > 0 ? tensor_map(op.basis, kRankStep) : CUtensorMap{},
                                  op.starts,
                                  GroupedResult<T>(op),
                                  static_cast<int>(op.x.cols),
                                  rank,
                                  column_tiles,
                                  static_cast<int>(ExpertRows::slots(op) * column_tiles)};
  launch(grouped_hopper_kernel<T, kColumns, kBackward>,
         std::min(problem.tiles, multiprocessor_count() - multiprocessors_for_transfers), kThreads,
         kStages<kColumns> * (kStageBytes<kColumns> + 16), problem);
}

}  // namespace

void run_on_hopper(const ops::GroupedMatmul& op, DType dtype) {
  with_type(dtype, [&]<class T>(T) {
    if (op.backward) return launch_grouped<T, kWide, true>(op);
    op.out.cols <= kNarrow ? launch_grouped<T, kNarrow, false>(op) : launch_grouped<T, kWide, false>(op);
  });
}

}  // namespace floe::cuda

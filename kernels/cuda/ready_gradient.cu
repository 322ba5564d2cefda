// The adapters' two products of an output's gradient, and its FP8 codes, from one read of the rows. On Hopper.

#include "kernels/cuda/step_queue.cuh"
#include "kernels/cuda/step_rows.cuh"

namespace floe::cuda {
namespace {

using Queue = StepQueue<float>;
// A warp's share of a step's projection onto 8 ranks. There is room for two steps', so that one barrier is enough.
using Share = float4[32];

template <class T>
struct Problem {
  StepSources sources;
  Adapters<T> adapters;
  Partials partials;
  Matrix<uint8_t> codes;
  float* scales;
};

#if FLOE_ARCHITECTURE == 90

// A warp has kColumns of the strip, which belong to one adapter at most.
template <class T, int kUnits>
class Warp {
  static constexpr int kColumns = ops::ReadyOperand::warp_columns(kUnits), kShares = 2 * kUnits;

 public:
  __device__ __forceinline__ explicit Warp(const Problem<T>& problem)
      : problem_(problem), strips_(problem.sources), queue_(problem.sources, static_cast<bool>(problem.codes)) {
    for (int i = 1; i < problem.adapters.count; ++i) {
      if (first_column() >= problem.adapters.parts[i].column) own_ = i;
    }
    const auto& part = problem.adapters.parts[own_];
    adapted_ = uniform(first_column() >= part.column && first_column() < part.column + part.basis.cols) != 0;
#pragma unroll
    for (int i = 0; i < kUnits * kColumns / 4; ++i) {
      const int rank = i / (kColumns / 4) * kUnitRanks + (i & 2) * 4 + lane() / 4;
      const int column = first_column() - part.column + i % (kColumns / 4) / 4 * 16 + i % 2 * 8 + lane() % 4 * 2;
      const bool inside = adapted_ && rank < problem.adapters.rank && column < part.basis.cols;
      (&bases_[0][0].x)[i] = inside ? *reinterpret_cast<const uint32_t*>(part.basis.at(rank, column)) : 0;
    }
    plan_sum();
  }

  // A step's codes wait for the next, so that its rows' scales have time to arrive.
  __device__ __forceinline__ void run() {
    int step = 0;
    for (; strips_.first_row(step) >= 0; ++step) {
      queue_.await(step);
      const RowLargest largest = multiply(step);
      if (problem_.codes) {
        const float rows[2] = {largest.of_warp(0), largest.of_warp(1)};
        if (step > 0) write_codes(step - 1);
        if (lane() % 4 < 2) queue_.offer(lane() / 4 + lane() % 2 * 8, lane() % 2 == 0 ? rows[0] : rows[1]);
      }
      __syncthreads();
      if (problem_.codes) queue_.send(step, Max{});
      queue_.replace(step - 1);
      write_projection(step);
    }
    if (problem_.codes) write_codes(step - 1);
    if (adapted_) write_gradient();
  }

 private:
  __device__ __forceinline__ int first_column() const { return strips_.first_column() + warp() * kColumns; }
  __device__ __forceinline__ StepTile own_tile(int step) const {
    return {queue_.wide(step).address + warp() * (kColumns / kPanelColumns) * StepTile::kPanelBytes};
  }
  __device__ __forceinline__ Share* shares(unsigned step, int of_warp) const {
    return reinterpret_cast<Share*>(shared_memory + Queue::end(problem_.sources)) + (2 * of_warp + step % 2) * kShares;
  }

  __device__ __forceinline__ RowLargest multiply(int step) {
    const StepTile tile = own_tile(step);
    RowLargest largest;
    if (!adapted_) {
      for (int k = 0; k < kColumns; k += 16) largest.add(tile.left(0, k));
      return largest;
    }
    uint4 coefficients[kUnits];
    for (int unit = 0; unit < kUnits; ++unit)
      coefficients[unit] =
          queue_.template coefficients<true>(step, problem_.adapters.parts[own_].slot + unit * kUnitRanks);
    float sums[kUnits][8] = {};
#pragma unroll
    for (int k = 0; k < kColumns; k += 16) {
      const uint4 rows = tile.left(0, k), columns = tile.right_turned(0, k);
      largest.add(rows);
      for (int unit = 0; unit < kUnits; ++unit) {
        mma<T>(sums[unit], rows, bases_[unit][k / 16]);
        mma<T>(gradient_[unit] + k / 2, coefficients[unit], columns);
      }
    }
#pragma unroll
    for (int i = 0; i < kShares; ++i) {
      const float* sum = sums[i / 2] + i % 2 * 4;
      shares(step, warp())[i][lane()] = {sum[0], sum[1], sum[2], sum[3]};
    }
    return largest;
  }

  // The first warps each add up one share of one adapter, from the warps that have its columns.
  __device__ __forceinline__ void plan_sum() {
    const int adapter = warp() / kShares, slot = warp() % kShares * 8;
    if (adapter >= problem_.adapters.count || slot >= problem_.adapters.rank) return;
    const auto& part = problem_.adapters.parts[adapter];
    const int start = part.column - strips_.first_column();
    first_summed_ = max(0, start / kColumns);
    end_summed_ = min(blockDim.x / 32, max(0, start + part.basis.cols + kColumns - 1) / kColumns);
    const int block = problem_.partials.first_blocks[adapter] + blockIdx.x - part.column / strips_.width();
    projected_ = problem_.partials.projected_at(block, lane() / 4, slot + lane() % 4 * 2);
  }

  __device__ __forceinline__ void write_projection(int step) const {
    if (first_summed_ >= end_summed_) return;
    float4 total{};
#pragma unroll 2
    for (int from = first_summed_; from < end_summed_; ++from)
      total = total + shares(step, from)[warp() % kShares][lane()];
    const int row = strips_.first_row(step), rank = problem_.adapters.rank;
    if (row + lane() / 4 < strips_.rows) *reinterpret_cast<float2*>(projected_ + row * rank) = {total.x, total.y};
    if (row + lane() / 4 + 8 < strips_.rows)
      *reinterpret_cast<float2*>(projected_ + (row + 8) * rank) = {total.z, total.w};
  }

  __device__ __forceinline__ void write_codes(int step) const {
    const float largest = queue_.collect(step, Max{});
    const StepCodes codes(problem_.codes, first_column() == 0 ? problem_.scales : nullptr, strips_.first_row(step),
                          {from_lane(largest, lane() / 4), from_lane(largest, lane() / 4 + 8)});
#pragma unroll
    for (int k = 0; k < kColumns; k += kPanelColumns) {
      if (first_column() + k < strips_.cols) codes.write({own_tile(step).at(0, k)}, first_column() + k);
    }
  }

  __device__ __forceinline__ void write_gradient() const {
    const auto& part = problem_.adapters.parts[own_];
#pragma unroll
    for (int i = 0; i < kUnits * kColumns / 2; i += 2) {
      const int unit = i / (kColumns / 2), entry = i % (kColumns / 2);
      const int slot = unit * kUnitRanks + lane() / 4 + (entry & 2) * 4;
      const int column = first_column() - part.column + entry / 4 * 8 + lane() % 4 * 2;
      if (slot >= problem_.adapters.rank || column >= part.basis.cols) continue;
      *reinterpret_cast<float2*>(problem_.partials.gradient_at(own_, blockIdx.y, slot, column)) = {
          gradient_[unit][entry], gradient_[unit][entry + 1]};
    }
  }

  const Problem<T>& problem_;
  const Strips& strips_;
  Queue queue_;
  int own_ = 0;  // its adapter
  bool adapted_;
  int first_summed_ = 0, end_summed_ = 0;
  float* projected_ = nullptr;
  uint4 bases_[kUnits][kColumns / 16];
  float gradient_[kUnits][kColumns / 2] = {};
};

template <class T>
__device__ __forceinline__ bool strip_has_work(const Problem<T>& problem) {
  const int first = problem.sources.first_column(), end = first + problem.sources.width();
  bool has_work = static_cast<bool>(problem.codes);
  for (int i = 0; i < problem.adapters.count; ++i) {
    const auto& part = problem.adapters.parts[i];
    has_work = has_work || (end > part.column && first < part.column + part.basis.cols);
  }
  return has_work;
}

#endif

template <class T, int kUnits>
__global__ void __launch_bounds__(32 * ops::ReadyOperand::kMostWarps, 1)
    ready_gradient_kernel(const __grid_constant__ Problem<T> problem) {
#if FLOE_ARCHITECTURE == 90
  if (strip_has_work(problem)) Warp<T, kUnits>(problem).run();
#endif
}

void ready_gradient(const ops::ReadyOperand& op, ops::ClusterTiling& tiling, DType dtype) {
  const ops::Project& project = op.project;
  const StepSources sources(project, tiling, {project.x});
  const int warps = tiling.strip_columns / ops::ReadyOperand::warp_columns(tiling.units);
  const int shared_bytes = Queue::end(sources) + warps * 4 * tiling.units * sizeof(Share);
  with_type(dtype, [&]<class T>(T) {
    launch_over_rows(
        tiling.units == 1 ? ready_gradient_kernel<T, 1> : ready_gradient_kernel<T, 2>, tiling,
        static_cast<bool>(op.coded), warps, shared_bytes, [&] {
          return Problem<T>{sources, project.adapters, {project, tiling}, op.coded.codes, op.coded.scales.row<float>()};
        });
  });
}

}  // namespace

void run(const ops::ReadyOperand& op, DType dtype) {
  FLOE_CHECK(!op.coded || dtype == DType::BF16);
  ops::ClusterTiling tiling = op.tiling();
  op.project.coefficients ? ready_gradient(op, tiling, dtype) : ready_input(op, tiling, dtype);
  finish_projection(op.project, tiling, dtype);
}

}  // namespace floe::cuda

#pragma once

// For a block of a row cluster whose warps take each step together, and divide its columns. They can then sum a
// gradient over all of the block's rows in registers.

#include "kernels/cuda/row_cluster.cuh"

namespace floe::cuda {

// What a block reads in a step: its strip of up to three matrices, and a panel of coefficients.
struct StepSources : Strips {
  StepSources(const ops::Project& op, const ops::ClusterTiling& tiling, std::initializer_list<Tensor> matrices)
      : Strips(op.x, tiling), coefficients(tensor_map(op.coefficients, kStepRows)) {
    for (const Tensor& matrix : matrices) wide[count++] = map_of(matrix);
    stage_bytes = StepTile::kPanelBytes + count * step_bytes();
  }

  CUtensorMap wide[3], coefficients;
  int count = 0, stage_bytes;
};

// Value is what the warps combine for each row: float or float4.
template <class Value>
class StepQueue {
  static constexpr int kStages = 4, kMostWarps = 16;
  struct alignas(1024) Header {
    Value by_warp[kMostWarps][kStepRows], by_strip[2][kMostStrips][kStepRows];  // zeros where there is none
    uint64_t barriers[kStages + 2];
  };

 public:
  // Where the kernel's own shared memory starts.
  static __host__ __device__ int end(const StepSources& sources) {
    return sizeof(Header) + kStages * sources.stage_bytes;
  }

#if FLOE_ARCHITECTURE == 90
  __device__ __forceinline__ StepQueue(const StepSources& sources, bool shares) : sources_(sources) {
    for (int i = threadIdx.x; i < offsetof(Header, barriers) / sizeof(uint4); i += blockDim.x)
      put_shared(shared_base() + sizeof(uint4) * i, {});
    if (threadIdx.x < kStages + 2) barrier(threadIdx.x).init(threadIdx.x < kStages ? 1 : 32);  // a loader, or senders
    join_cluster(shares);
#pragma unroll 1
    for (int step = 0; step < kStages; ++step) request(step);
  }

  // After a barrier that follows the last use of the step.
  __device__ __forceinline__ void replace(int step) const {
    if (step >= 0) request(step + kStages);
  }
  __device__ __forceinline__ void await(unsigned step) const { barrier(step % kStages).wait(step / kStages); }

  __device__ __forceinline__ StepTile wide(unsigned step, int matrix = 0) const {
    return {stage(step) + StepTile::kPanelBytes + matrix * sources_.step_bytes()};
  }
  // A unit of them, as the left operand of a product over the ranks, or if turned, over the rows.
  template <bool kTurned>
  __device__ __forceinline__ uint4 coefficients(unsigned step, int slot) const {
    const unsigned own = threadIdx.x % 32, lower = kTurned ? own / 16 : own / 8 % 2,
                   later = kTurned ? own / 8 % 2 : own / 16;
    return load_operand<kTurned>(stage(step) + (own % 8 + 8 * lower) * 128 + ((2 * slot + 16 * later) ^ own % 8 * 16));
  }

  // Each step, a warp offers a value for each row. After a barrier, send() passes them on. Then collect() gives that
  // of row lane % 16, over all columns.
  static __device__ __forceinline__ void offer(int row, Value value) { header().by_warp[warp()][row] = value; }
  template <class Combine>
  static __device__ __forceinline__ void send(unsigned step, Combine combine) {
    if (threadIdx.x < blockDim.x - 32) return;
    Barrier& arrived = barrier(kStages + step % 2);
    const Value total = combined(header().by_warp, combine);
#pragma unroll
    for (int strip = 0; strip < kMostStrips; strip += 2) {
      if (strip + lane() / 16 < gridDim.x)
        send_to_block(strip + lane() / 16, &header().by_strip[step % 2][blockIdx.x][lane() % 16], total, arrived);
    }
    arrived.arrive_expecting(gridDim.x * kStepRows * sizeof(Value) / 32);
  }
  template <class Combine>
  static __device__ __forceinline__ Value collect(unsigned step, Combine combine) {
    barrier(kStages + step % 2).wait(step / 2);
    return combined(header().by_strip[step % 2], combine);
  }

 private:
  static __device__ __forceinline__ Header& header() { return *reinterpret_cast<Header*>(shared_memory); }
  static __device__ __forceinline__ Barrier& barrier(int index) {
    return reinterpret_cast<Barrier&>(header().barriers[index]);
  }
  __device__ __forceinline__ uint32_t stage(unsigned step) const {
    return shared_base() + static_cast<uint32_t>(sizeof(Header)) + step % kStages * sources_.stage_bytes;
  }

  __device__ __forceinline__ void request(unsigned step) const {
    if (threadIdx.x == blockDim.x - 64 && sources_.first_row(step) >= 0) {
      Barrier& full = barrier(step % kStages);
      full.arrive_expecting(sources_.stage_bytes);
      load_box(sources_.coefficients, sources_.first_row(step), 0, stage(step), full);
#pragma unroll 1
      for (int i = 0; i < sources_.count; ++i)
        load_panels(sources_.wide[i], sources_.first_row(step), sources_.first_panel(), wide(step, i).address, full);
    }
    __syncwarp();
  }

  template <int kCount, class Combine>
  static __device__ __forceinline__ Value combined(const Value (&shares)[kCount][kStepRows], Combine combine) {
    const Value* own = shares[0] + lane();  // each half of the warp takes every other share
    Value total = own[0];
#pragma unroll
    for (int i = 1; i < kCount / 2; ++i) total = combine_each(total, own[32 * i], combine);
    return combine_each(total, from_lane(total, lane() ^ 16), combine);
  }

  const StepSources& sources_;
#endif
};

}  // namespace floe::cuda

#pragma once

// What a fused SwiGLU's backward kernel reads in a step, on its way through shared memory: patches of gate, up and
// d_out, and the coefficients of the same three. The block copies whole rows of its strip, which memory serves faster
// than patches. Hopper uses its copy engine, Ampere copies in the background, and before that they wait in registers.

#include "kernels/cuda/hopper.cuh"
#include "kernels/cuda/strips.cuh"

namespace floe::cuda {

template <class T>
struct SwiGluInputs {
  SwiGluInputs(const ops::AdaptedSwiGluBackward& op)
      : x(op.activate.x), d_out(op.activate.d_out), down(op.down), up(op.up) {
    if (kernel_architecture() != 90) return;
    const Tensor &raised = op.activate.x, &gradient = op.activate.d_out;
    const Tensor sources[] = {raised.columns(0, gradient.cols), raised.columns(gradient.cols, gradient.cols), gradient,
                              op.up.coefficients, op.down.coefficients};
    for (int i = 0; i < 5; ++i) maps[i] = tensor_map(sources[i], 16);
  }

  CUtensorMap maps[5];  // of the three wide matrices, then the two of coefficients
  Matrix<T> x, d_out;
  Side<T> down, up;
};

// The block's shared memory: stages of inputs, the warps' sums, and on Hopper a barrier for each stage.
struct SwiGluRoom {
  static constexpr int kWideBytes = 16 * kStripThreads * 2, kNarrowBytes = Tile<16>::kPanelBytes;

  constexpr __host__ __device__ int stage_bytes() const {
    return 3 * kWideBytes + (architecture == 90 ? 2 : 1) * kNarrowBytes;
  }
  constexpr __host__ __device__ int stages() const { return architecture == 90 ? 4 : 1; }
  // Two places that are used in turn spare a barrier.
  constexpr __host__ __device__ int places_for_sums() const { return architecture == 90 ? 2 : 1; }
  // Before Volta a block has only 48 KiB, so the sums take turns with the inputs in one place.
  constexpr __host__ __device__ bool shared_with_sums() const { return architecture < 70; }
  constexpr __host__ __device__ int sums_start() const { return shared_with_sums() ? 0 : stages() * stage_bytes(); }
  constexpr __host__ __device__ int sums_end() const { return sums_start() + places_for_sums() * sizeof(WarpSums<2>); }
  constexpr __host__ __device__ int bytes() const {
    return shared_with_sums() ? stage_bytes() : sums_end() + 8 * stages();
  }

  int architecture;
};

__device__ __forceinline__ WarpSums<2>& sums_of_step(unsigned row) {
  constexpr SwiGluRoom kRoom{kArchitecture};
  return reinterpret_cast<WarpSums<2>*>(shared_memory + kRoom.sums_start())[row / 16 % kRoom.places_for_sums()];
}

#if FLOE_ARCHITECTURE == 90

template <class T>
class InputQueue {
  static constexpr int kStages = SwiGluRoom{90}.stages(), kLoaders = 4;

 public:
  __device__ __forceinline__ InputQueue(const Strip& strip, const SwiGluInputs<T>& inputs)
      : strip_(strip), inputs_(inputs), loader_(uniform(warp()) - (kStripWarps - kLoaders)) {
    if (threadIdx.x < kStages) full(threadIdx.x).init(kLoaders);
    publish_shared();
    __syncthreads();
#pragma unroll 1
    for (int step = 0; step < kStages - 1; ++step) request(step);
  }

  // Gives a step's inputs. It calls between() when the sums of the step before are complete.
  template <class Between>
  __device__ __forceinline__ void take(int row, Patch (&patches)[3], uint4 (&turned_coefficients)[3],
                                       const Between& between) {
    const unsigned step = (row - strip_.first_row) / 16;
    __syncthreads();
    request(step + kStages - 1);
    full(step).wait(step / kStages);
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const uint32_t first = matrix(step, i).at(lane() / 4, 32 * warp() + lane() % 4 * 8);
      patches[i] = {get_shared(first), get_shared(first + 8 * 128)};
      const int slot = (i < 2 ? inputs_.up.adapters.parts[i] : inputs_.down.adapters.parts[0]).slot;
      turned_coefficients[i] =
          load_operand<true>(matrix(step, 3).at(lane() % 8 + lane() / 16 * 8, i / 2 * 64 + slot + (lane() & 8)));
    }
    between();
  }

 private:
  static __device__ __forceinline__ Barrier& full(unsigned step) {
    return reinterpret_cast<Barrier*>(shared_memory + SwiGluRoom{90}.sums_end())[step % kStages];
  }
  // The fourth has a panel for each matrix of coefficients.
  static __device__ __forceinline__ Tile<16> matrix(unsigned step, int index) {
    return {shared_base() + step % kStages * SwiGluRoom{90}.stage_bytes() + index * SwiGluRoom::kWideBytes};
  }

  // Each of the last warps, which have no sums to add up, loads one matrix.
  __device__ __forceinline__ void request(unsigned step) const {
    const int row = strip_.first_row + 16 * step;
    if (loader_ < 0 || row >= strip_.end_row) return;
    if (lane() == 0) {
      const bool wide = loader_ < 3;
      const int panels = wide ? kStripThreads / 64 : 2;
      full(step).arrive_expecting(panels * SwiGluRoom::kNarrowBytes);
#pragma unroll 1
      for (int panel = 0; panel < panels; ++panel) {
        load_box(inputs_.maps[wide ? loader_ : 3 + panel], row, wide ? blockIdx.x * kStripThreads + 64 * panel : 0,
                 matrix(step, loader_).at(0, 64 * panel), full(step));
      }
    }
    __syncwarp();
  }

  const Strip& strip_;
  const SwiGluInputs<T>& inputs_;
  int loader_;
};

#else

template <class T>
class InputQueue {
 public:
  __device__ __forceinline__ InputQueue(const Strip& strip, const SwiGluInputs<T>& inputs)
      : end_row_(strip.end_row),
        x_(inputs.x),
        d_out_(inputs.d_out),
        narrow_((warp() < 2 ? inputs.up : inputs.down).coefficients) {
    const int slot = lane() & 8;
    narrow_.data += (warp() < 2 ? inputs.up.adapters.parts[warp() % 2] : inputs.down.adapters.parts[0]).slot + slot;
    narrow_.rows = slot < inputs.up.adapters.rank ? end_row_ : 0;
    request(strip.first_row);
  }

  // The same, with between() between two barriers.
  template <class Between>
  __device__ __forceinline__ void take(int row, Patch (&patches)[3], uint4 (&turned_coefficients)[3],
                                       const Between& between) {
    constexpr bool kSharesRoom = SwiGluRoom{kArchitecture}.shared_with_sums();
    if constexpr (kSharesRoom) {
      __syncthreads();
      between();
      __syncthreads();
    }
#if FLOE_ARCHITECTURE >= 80
    await_copies<0>();
#else
    each_copy(row, [&](int i, uint4& to, const T*, bool) { to = held_[i]; });
#endif
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      for (int lower = 0; lower < 2; ++lower)
        patches[i].rows[lower] = stage().eight(i, lane() / 4 + 8 * lower, 4 * warp() + lane() % 4);
      turned_coefficients[i] = load_operand<true>(shared_address(&stage().coefficients[i][lane()]));
    }
    if constexpr (!kSharesRoom) between();
    __syncthreads();
    request(row + 16);
  }

 private:
  struct Stage {
    // Odd rows swap the halves of each 128 bytes, against bank conflicts.
    __device__ __forceinline__ uint4& eight(int matrix, int row, int index) {
      return wide[matrix][row][index ^ row % 2 * 4];
    }

    uint4 wide[3][16][kStripThreads / 8];
    uint4 coefficients[3][32];  // in the order that load_operand reads
  };
  static_assert(sizeof(Stage) <= SwiGluRoom{kArchitecture}.stage_bytes());
  static __device__ __forceinline__ Stage& stage() { return *reinterpret_cast<Stage*>(shared_memory); }

  // Calls copy(number, to, from, inside) for each of this thread's shares of a step.
  template <class Copy>
  __device__ __forceinline__ void each_copy(int first_row, const Copy& copy) const {
    Stage& inputs = stage();
    const int index = threadIdx.x % (kStripThreads / 8), column = blockIdx.x * kStripThreads + 8 * index;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int row = threadIdx.x / (kStripThreads / 8) + 8 * lower;
      const bool inside = column < d_out_.cols && first_row + row < end_row_;
      const T* gate = x_.at(first_row + row, column);
      copy(3 * lower, inputs.eight(0, row, index), gate, inside);
      copy(3 * lower + 1, inputs.eight(1, row, index), gate + d_out_.cols, inside);
      copy(3 * lower + 2, inputs.eight(2, row, index), d_out_.at(first_row + row, column), inside);
    }
    const int row = first_row + lane() / 16 * 8 + lane() % 8;
    if (warp() < 3) copy(6, inputs.coefficients[warp()][lane()], narrow_.at(row), row < narrow_.rows);
  }

  __device__ __forceinline__ void request(int row) {
#if FLOE_ARCHITECTURE >= 80
    each_copy(row, [](int, uint4& to, const T* from, bool inside) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(&to)), "l"(from),
                   "r"(inside ? 16 : 0)
                   : "memory");
    });
    commit_copies();
#else
    each_copy(row, [&](int i, uint4&, const T* from, bool inside) { held_[i] = inside ? load_raw(from) : uint4{}; });
#endif
  }

  int end_row_;
  Matrix<T> x_, d_out_, narrow_;
#if FLOE_ARCHITECTURE < 80
  uint4 held_[7];
#endif
};

#endif

}  // namespace floe::cuda

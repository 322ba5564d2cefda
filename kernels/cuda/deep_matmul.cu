// A deep 16-bit product on Hopper, shaped for the least energy, since the card's power limit sets its speed.
//
// Fetching operands costs about a sixth of that speed, so a tile is as large as the registers allow: 256 of the
// output's columns by about 200 of its rows. The weights are the tensor cores' left operand, so the sums are
// transposed, and a tile can have the number of rows that deals the tiles out evenly.
//
// A block stays on its multiprocessor. Two groups of warps multiply, one more warp feeds them through a ring of slots,
// and one stores their results. Each step of a tile's depth takes two slots, for w and for x. The results leave in
// panels of 64 columns, from the slots of the last two steps, or from four more that have brought the addend.

#include "kernels/cuda/hopper.cuh"
#include "kernels/cuda/resident.h"

namespace floe::cuda {
namespace {

using DeepTile = ops::Matmul::DeepTile;
constexpr int kColumns = DeepTile::kColumns, kMostRows = DeepTile::kMostRows, kStep = 64;
constexpr int kPanel = 64, kPanels = kColumns / kPanel;
constexpr int kGroups = 2, kThreads = 128 * (kGroups + 1), kOwnPanels = kPanels / kGroups;
constexpr int kSlots = 7, kSlotBytes = kColumns * kStep * 2;
constexpr int kSharedBytes = kSlots * kSlotBytes + (2 * kSlots + kOwnPanels) * sizeof(uint64_t);

struct Problem {
  CUtensorMap x, w, out, addend;
  int rows, cols, depth;
  bool adds;
};

#if FLOE_ARCHITECTURE == 90

__device__ __forceinline__ Barrier& barrier(int index) {
  return reinterpret_cast<Barrier*>(shared_memory + kSlots * kSlotBytes)[index];
}
// Each group has put its panel of that number into its slot.
__device__ __forceinline__ Barrier& panels_done(int number) { return barrier(2 * kSlots + number); }

// A place in the ring. It counts rather than divides, since the tensor cores would wait for a division.
struct Slot {
  __device__ __forceinline__ uint32_t address() const { return shared_base() + index * kSlotBytes; }
  __device__ __forceinline__ Barrier& full() const { return barrier(index); }
  __device__ __forceinline__ Barrier& free() const { return barrier(kSlots + index); }
  // Returns this slot, and moves on.
  __device__ __forceinline__ Slot take() {
    const Slot taken = *this;
    if (++index == kSlots) index = 0, ++lap;
    return taken;
  }

  int index = 0;
  unsigned lap = 0;
};

// The groups take slots two at a time.
struct SlotPair {
  static __device__ __forceinline__ SlotPair await(Slot& next) {
    const SlotPair pair{next.take(), next.take()};
    pair.first.full().wait(pair.first.lap);
    pair.second.full().wait(pair.second.lap);
    return pair;
  }
  __device__ __forceinline__ void release() const {
    first.free().arrive();
    second.free().arrive();
  }

  Slot first, second;
};

template <class T, bool kBackward, int kRows>
struct Block {
  static constexpr int kPanelBytes = kRows * kPanel * 2;
  using Sums = float[kOwnPanels][kMostRows / 2];

  // Calls body(turn, first row, first column).
  template <class Body>
  static __device__ __forceinline__ void for_each_tile(const Problem& problem, const Body& body) {
    for_each_in_bands((problem.cols + kColumns - 1) / kColumns, (problem.rows + kRows - 1) / kRows, 1,
                      [&](unsigned turn, int across, int down) { body(turn, down * kRows, across * kColumns); });
  }

  static __device__ __forceinline__ void feed(const Problem& problem) {
    Slot next;
    const auto claim = [&](int bytes) {
      next.free().wait(next.lap - 1);
      next.full().arrive_expecting(bytes);
      return next.take();
    };
    for_each_tile(problem, [&](unsigned, int row, int column) {
#pragma unroll 1
      for (int k = 0; k < problem.depth; k += kStep) {
        const Slot w = claim(kSlotBytes);
        if (!kBackward) load_box(problem.w, column, k, w.address(), w.full());
        for (int panel = 0; kBackward && panel < kColumns; panel += kPanel)
          load_box(problem.w, k, column + panel, Tile<kStep>{w.address()}.at(0, panel), w.full());
        const Slot x = claim(kPanelBytes);
        load_box(problem.x, row, k, x.address(), x.full());
      }
#pragma unroll 1
      for (int panel = 0; problem.adds && panel < kColumns; panel += kPanel) {
        const Slot addend = claim(kPanelBytes);
        load_box(problem.addend, row, column + panel, addend.address(), addend.full());
      }
    });
  }

  static __device__ __forceinline__ void store(const Problem& problem) {
    const int slots_between = (problem.depth + kStep - 1) / kStep * 2 - (problem.adds ? 0 : kPanels);
    Slot next;
    for_each_tile(problem, [&](unsigned turn, int row, int column) {
      next.index = (next.index + slots_between) % kSlots;
#pragma unroll 1
      for (int panel = 0; panel < kPanels; ++panel) {
        const Slot results = next.take();
        panels_done(panel / kGroups).wait(turn);
        store_box(problem.out, row, column + panel * kPanel, results.address());
        await_stores();
        results.free().arrive_for(128 * kGroups);
      }
    });
  }

  // Sixteen of a step's depth, from `k` on, for one of the group's panels. The groups' panels alternate.
  static __device__ __forceinline__ void multiply_part(Sums& sums, const SlotPair& step, int own_group, int number,
                                                       int k, int add) {
    constexpr int kWeightBytes = kPanel * kStep * 2;
    const uint64_t w = describe_tile(step.first.address() + own_group * kWeightBytes, kBackward ? kWeightBytes : 16);
    const uint64_t x = describe_tile(step.second.address(), 16);
    wgmma_rows<T, kRows, kBackward>(
        sums[number], w + (number * kGroups * kWeightBytes + k * (kBackward ? 128 : 2)) / 16, x + k * 2 / 16, add);
  }

  template <bool kAdds>
  static __device__ __forceinline__ void put_panel(const Sums& sums, const SlotPair& slots, int own_group, int number) {
    const Tile<kMostRows> results{own_group == 0 ? slots.first.address() : slots.second.address()};
#pragma unroll
    for (int row = 0; row < kRows; row += 16) {
      Eight eight = kAdds ? unpack<T>(results.left_turned(row, warp() % 4 * 16)) : Eight{};
      const float* own = sums[number] + row / 2;
      for (int i = 0; i < 8; ++i) eight[i] = kAdds ? eight[i] + own[i] : own[i];
      results.put_left_turned(row, warp() % 4 * 16, pack<T>(eight));
    }
    publish_shared();
    panels_done(number).arrive();
  }

  static __device__ __forceinline__ void multiply(const Problem& problem, int own_group) {
    Slot next;
    Sums sums = {};
    for_each_tile(problem, [&](unsigned, int, int) {
      SlotPair earlier;
      int done = 0;
#pragma unroll 1
      for (; done + kStep < problem.depth; done += kStep) {
        const SlotPair step = SlotPair::await(next);
        start_products();
#pragma unroll
        for (int part = 0; part < kOwnPanels * kStep; part += 16) {
          multiply_part(sums, step, own_group, part / kStep, part % kStep, part % kStep == 0 ? done : 1);
          if (part != 16) continue;
          // Starting a product waits for those before it, so the earlier slots are freed now, not at the step's end.
          commit_products();
          await_products<1>();
          if (done > 0) earlier.release();
        }
        commit_products();
        earlier = step;
      }
      const SlotPair last = SlotPair::await(next);  // often just the adapters' columns
#pragma unroll 1
      for (int k = 0; done + k < problem.depth; k += 16) {
        start_products();
        for (int number = 0; number < kOwnPanels; ++number) multiply_part(sums, last, own_group, number, k, 1);
        commit_products();
      }
      await_products<0>();
      pin(sums);
      if (problem.adds) {
        earlier.release();
        last.release();
        put_panel<true>(sums, SlotPair::await(next), own_group, 0);
        put_panel<true>(sums, SlotPair::await(next), own_group, 1);
      } else {
        asm volatile("bar.sync 1, %0;" ::"n"(128 * kGroups) : "memory");  // both groups read those slots
        put_panel<false>(sums, earlier, own_group, 0);
        put_panel<false>(sums, last, own_group, 1);
      }
    });
  }

  static __device__ __forceinline__ void run(const Problem& problem) {
    if (threadIdx.x == 0) {
      for (Slot slot; slot.lap == 0; slot.take()) {
        slot.full().init(1);
        slot.free().init(128 * kGroups);
      }
      for (int number = 0; number < kOwnPanels; ++number) panels_done(number).init(128 * kGroups);
      publish_shared();
    }
    __syncthreads();
    await_previous_kernel();
    if (group() == kGroups) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
      if (threadIdx.x == 128 * kGroups) feed(problem);
      if (threadIdx.x == 128 * kGroups + 32) store(problem);
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
      multiply(problem, group());
    }
  }
};

#endif

template <class T, bool kBackward, int kRows>
__global__ void __launch_bounds__(kThreads, 1) deep_product_kernel(const __grid_constant__ Problem problem) {
#if FLOE_ARCHITECTURE == 90
  Block<T, kBackward, kRows>::run(problem);
#endif
}

template <class T, int kRows = kMostRows>
void launch_tiles(const ops::Matmul& op, int64_t rows, int blocks) {
  if constexpr (kRows > DeepTile::kFewestRows) {
    if (rows < kRows) return launch_tiles<T, kRows - DeepTile::kRowStep>(op, rows, blocks);
  }
  const Problem problem{.x = tensor_map(op.x, kRows),
                        .w = tensor_map(op.w, op.backward ? kStep : kColumns),
                        .out = tensor_map(op.out, kRows),
                        .addend = op.addend ? tensor_map(op.addend, kRows) : CUtensorMap{},
                        .rows = static_cast<int>(op.out.rows),
                        .cols = static_cast<int>(op.out.cols),
                        .depth = static_cast<int>(op.x.cols),
                        .adds = static_cast<bool>(op.addend)};
  launch(op.backward ? deep_product_kernel<T, true, kRows> : deep_product_kernel<T, false, kRows>, blocks, kThreads,
         kSharedBytes, problem);
}

}  // namespace

bool multiply_deep(const ops::Matmul& op) {
  if (kernel_architecture() != 90) return false;
  const int blocks = multiprocessor_count() - multiprocessors_for_transfers;
  const int64_t rows = op.deep_tile_rows(blocks);
  if (rows > 0) with_type(op.out.dtype, [&]<class T>(T) { launch_tiles<T>(op, rows, blocks); });
  return rows > 0;
}

}  // namespace floe::cuda

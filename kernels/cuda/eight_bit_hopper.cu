// An 8-bit product on Hopper, with its scales, adapters, bias and addend, in one kernel.
//
// A block stays on its multiprocessor and takes tile after tile of the output. Two groups of warps multiply, 64 rows
// each. One more warp feeds them through the copy engine, and one for each group moves its results. Blocks work in
// pairs, one tile below the other, and each fetches half of the weights for both.
//
// An adapter's coefficients and basis fill a stage just as the codes do, so they follow a tile's last codes.

#include "kernels/cuda/eight_bit.h"
#include "kernels/cuda/hopper.cuh"
#include "kernels/cuda/low_rank.cuh"
#include "kernels/cuda/resident.h"

namespace floe::cuda {
namespace {

constexpr int kRows = 128, kDepth = 128, kRankStep = 64;
constexpr int kGroupRows = 64, kGroups = kRows / kGroupRows, kThreads = 128 * (kGroups + 1);

template <int kColumns>
struct Shared {
  static constexpr int kStages = kColumns == 256 ? 3 : kColumns == 192 ? 4 : 8;
  struct Stage {
    uint8_t left[kRows * kDepth], right[kColumns * kDepth];
  } stages[kStages];
  uint16_t results[kGroups][kGroupRows * kColumns];  // the addend first
  struct Factors {
    float rows[kGroupRows], columns[kColumns], bias[kColumns];
  } factors[kGroups];
  uint64_t barriers[2 * (kStages + kGroups)];
};

template <class T>
struct Problem {
  CUtensorMap x, w, out, addend, coefficients, bases[ops::kMaxStacked];
  Adapters<T> adapters;
  const float *row_scales, *column_scales;
  const T* bias;
  float* largest;
  int rows, cols, depth;
  bool adds;
};

#if FLOE_ARCHITECTURE == 90

constexpr int kPanel = 64;  // 16-bit columns in a box of the copy engine

// The work of a block whose tiles are kColumns wide.
template <class T, int kColumns>
struct Block {
  static constexpr int kStages = Shared<kColumns>::kStages;
  using Factors = typename Shared<kColumns>::Factors;

  static __device__ __forceinline__ Shared<kColumns>& shared() {
    return *reinterpret_cast<Shared<kColumns>*>(shared_memory);
  }
  static __device__ __forceinline__ Barrier& barrier(int index) {
    return reinterpret_cast<Barrier&>(shared().barriers[index]);
  }
  static __device__ __forceinline__ Barrier& stage_full(unsigned step) { return barrier(step % kStages); }
  static __device__ __forceinline__ Barrier& stage_free(unsigned step) { return barrier(kStages + step % kStages); }
  static __device__ __forceinline__ Barrier& results_ready(int group) { return barrier(2 * kStages + group); }
  static __device__ __forceinline__ Barrier& results_done(int group) { return barrier(2 * kStages + kGroups + group); }
  static __device__ __forceinline__ uint32_t left_of(unsigned step) {
    return shared_address(shared().stages[step % kStages].left);
  }
  static __device__ __forceinline__ uint32_t right_of(unsigned step) { return left_of(step) + kRows * kDepth; }
  static __device__ __forceinline__ Tile<kGroupRows> results_of(int group) {
    return {shared_address(shared().results[group])};
  }

  // Calls body(turn, first row, first column).
  template <class Body>
  static __device__ __forceinline__ void for_each_tile(const Problem<T>& problem, const Body& body) {
    for_each_in_bands((problem.rows + 2 * kRows - 1) / (2 * kRows), (problem.cols + kColumns - 1) / kColumns, 2,
                      [&](unsigned turn, int down, int across) {
                        body(turn, (2 * down + static_cast<int>(blockIdx.x % 2)) * kRows, across * kColumns);
                      });
  }

  // Calls body(adapter, first rank) for each stage of adapters that a tile takes.
  template <class Body>
  static __device__ __forceinline__ void for_each_update(const Adapters<T>& adapters, int column, const Body& body) {
#pragma unroll 1
    for (int adapter = 0; adapter < adapters.count; ++adapter) {
      const auto& part = adapters.parts[adapter];
      if (column + kColumns <= part.column || column >= part.column + part.basis.cols) continue;
#pragma unroll 1
      for (int first_rank = 0; first_rank < adapters.rank; first_rank += kRankStep) body(adapter, first_rank);
    }
  }

  static __device__ __forceinline__ void feed(const Problem<T>& problem) {
    unsigned step = 0;
    const auto claim = [&] {
      stage_free(step).wait(step / kStages - 1);
      stage_full(step).arrive_expecting(sizeof(shared().stages[0]));
    };
    for_each_tile(problem, [&](unsigned, int row, int column) {
      const int own = blockIdx.x % 2 * (kColumns / 2);
#pragma unroll 1
      for (int k = 0; k < problem.depth; k += kDepth, ++step) {
        claim();
        load_box(problem.x, row, k, left_of(step), stage_full(step));
        load_box_in_pair(problem.w, column + own, k, right_of(step) + own * kDepth, stage_full(step));
      }
      for_each_update(problem.adapters, column, [&](int adapter, int first_rank) {
        const auto& part = problem.adapters.parts[adapter];
        claim();
        load_box(problem.coefficients, row, part.slot + first_rank, left_of(step), stage_full(step));
        for (int panel = 0; panel < kColumns; panel += kPanel) {
          load_box(problem.bases[adapter], first_rank, column - part.column + panel,
                   Tile<kRankStep>{right_of(step)}.at(0, panel), stage_full(step));
        }
        ++step;
      });
    });
    // The block must outlive its partner's last arrivals.
    for (int i = 0; i < kStages; ++i, ++step) stage_free(step).wait(step / kStages - 1);
  }

  // Brings a group all that it needs to finish a tile, while it multiplies, and then takes the results away.
  static __device__ __forceinline__ void serve(const Problem<T>& problem, int group) {
    Factors& factors = shared().factors[group];
    const Tile<kGroupRows> results = results_of(group);
    for_each_tile(problem, [&](unsigned turn, int first_row, int column) {
      const int row = first_row + group * kGroupRows;
      for (int i = lane(); i < kGroupRows; i += 32)
        factors.rows[i] = problem.row_scales[min(row + i, problem.rows - 1)];
#pragma unroll 4
      for (int i = lane(); i < kColumns; i += 32) {
        const int at = min(column + i, problem.cols - 1);
        factors.columns[i] = problem.column_scales[at];
        factors.bias[i] = problem.bias != nullptr && at == column + i ? static_cast<float>(problem.bias[at]) : 0;
      }
      results_ready(group).arrive_expecting(problem.adds ? sizeof(shared().results[0]) / 32 : 0);
      if (problem.adds && lane() == 0) {
        for (int panel = 0; panel < kColumns; panel += kPanel)
          load_box(problem.addend, row, column + panel, results.at(0, panel), results_ready(group));
      }
      results_done(group).wait(turn);
      if (lane() == 0) {
        for (int panel = 0; panel < kColumns; panel += kPanel)
          store_box(problem.out, row, column + panel, results.at(0, panel));
        await_stores();
      }
      __syncwarp();
    });
  }

  // A lane's share of its warp's 16 rows.
  using Values = float[kColumns / 2];

  template <bool kAdd, int kCount>
  static __device__ __forceinline__ void multiply_sixteen_ranks(float (&sum)[kCount], unsigned step, int rank,
                                                                int column) {
    const Tile<kRankStep> basis{right_of(step)};
    const uint4 coefficients = Tile<kRows>{left_of(step)}.left(16 * warp(), rank);
    pin(sum);
    start_products();
    wgmma<T, kAdd, true>(sum, coefficients, describe_tile(basis.at(0, column), basis.kPanelBytes) + rank * 128 / 16);
    commit_products();
    await_products<0>();
    pin(sum);
  }

  // The rest of a stage's ranks are zeros in the basis.
  static __device__ __forceinline__ void add_update(Values& values, unsigned step, int ranks) {
#pragma unroll 1
    for (int rank = 0; rank < ranks; rank += 16) multiply_sixteen_ranks<true>(values, step, rank, 0);
  }

  // `column` is the tile's first within the adapter.
  static __device__ __forceinline__ void add_masked_update(Values& values, unsigned step, int ranks, int column,
                                                           const uint32_t (&keys)[2], uint32_t threshold) {
    float update[kPanel / 2] = {};
#pragma unroll
    for (int panel = 0; panel < kColumns; panel += kPanel) {
      multiply_sixteen_ranks<false>(update, step, 0, panel);
#pragma unroll 1
      for (int rank = 16; rank < ranks; rank += 16) multiply_sixteen_ranks<true>(update, step, rank, panel);
      add_masked(values + panel / 2, update, keys, column + panel, threshold);
    }
  }

  template <class Sum>
  static __device__ __forceinline__ void scale_sums(const Sum (&sums)[kColumns / 2], const Factors& factors,
                                                    Values& values) {
    const float* own_rows = factors.rows + warp() % 4 * 16 + lane() / 4;
    const float rows[2] = {own_rows[0], own_rows[8]};
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      const int column = i / 4 * 8 + lane() % 4 * 2;
      const float2 scale = reinterpret_cast<const float2&>(factors.columns[column]);
      const float2 bias = reinterpret_cast<const float2&>(factors.bias[column]);
      const float sum = std::is_same_v<Sum, float> ? sums[i] : static_cast<float>(static_cast<int32_t>(sums[i]));
      values[i] = fmaf(sum * rows[i / 2 % 2], i % 2 == 0 ? scale.x : scale.y, i % 2 == 0 ? bias.x : bias.y);
    }
  }

  template <bool kAdds>
  static __device__ __forceinline__ void put_results(const Values& values, Tile<kGroupRows> results) {
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      Eight eight = kAdds ? unpack<T>(results.left(warp() % 4 * 16, column)) : Eight{};
      const float* own = values + column / 2;
      for (int i = 0; i < 8; ++i) eight[i] = kAdds ? eight[i] + own[i] : own[i];
      results.put_left(warp() % 4 * 16, column, pack<T>(eight));
    }
    publish_shared();
  }

  // From the results as they are rounded, which are zeros beyond the last column.
  static __device__ __forceinline__ void raise_largest(Tile<kGroupRows> results, float* largest, int first_row,
                                                       int rows) {
    using Pair = std::conditional_t<std::is_same_v<T, half>, half2, __nv_bfloat162>;
    Pair own[2] = {};
#pragma unroll 4
    for (int column = 0; column < kColumns; column += 16) {
      const uint4 pairs = results.left(warp() % 4 * 16, column);
      for (int i = 0; i < 4; ++i) own[i % 2] = __hmax2(own[i % 2], __habs2(reinterpret_cast<const Pair*>(&pairs)[i]));
    }
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int row = first_row + 16 * warp() + lane() / 4 + 8 * lower;
      const float of_row = reduce<4>(fmaxf(own[lower].x, own[lower].y), Max{});
      if (lane() % 4 == 0 && row < rows) raise_to(largest + row, of_row);
    }
  }

  template <bool kIntegers>
  static __device__ __forceinline__ void multiply(const Problem<T>& problem, int group) {
    const Adapters<T>& adapters = problem.adapters;
    unsigned step = 0;
    for_each_tile(problem, [&](unsigned turn, int row, int column) {
      uint32_t token_keys[2] = {};
      for (int lower = 0; lower < 2 && adapters.token_keys != nullptr; ++lower)
        token_keys[lower] = adapters.token_keys[min(row + 16 * warp() + lane() / 4 + 8 * lower, problem.rows - 1)];
      std::conditional_t<kIntegers, uint32_t, float> sums[kColumns / 2] = {};
#pragma unroll 1
      for (int k = 0; k < problem.depth; k += kDepth, ++step) {
        const uint64_t x = describe_tile(left_of(step) + group * kGroupRows * kDepth, 16);
        const uint64_t w = describe_tile(right_of(step), 16);
        stage_full(step).wait(step / kStages);
        start_products();
#pragma unroll
        for (int i = 0; i < kDepth; i += 32) wgmma_codes(sums, x + i / 16, w + i / 16, k + i);
        commit_products();
        await_products<1>();
        if (k > 0) stage_free(step - 1).arrive_as_warp_in_pair();
      }
      await_products<0>();
      pin(sums);
      stage_free(step - 1).arrive_as_warp_in_pair();
      Values values;
      results_ready(group).wait(turn);
      scale_sums(sums, shared().factors[group], values);
      for_each_update(adapters, column, [&](int adapter, int first_rank) {
        const auto& part = adapters.parts[adapter];
        const int ranks = min(adapters.rank - first_rank, kRankStep);
        stage_full(step).wait(step / kStages);
        if (adapters.token_keys == nullptr) {
          add_update(values, step, ranks);
        } else {
          const uint32_t keys[2] = {token_keys[0] ^ part.dropout_key, token_keys[1] ^ part.dropout_key};
          add_masked_update(values, step, ranks, column - part.column, keys, adapters.threshold);
        }
        stage_free(step++).arrive_as_warp_in_pair();
      });
      problem.adds ? put_results<true>(values, results_of(group)) : put_results<false>(values, results_of(group));
      __syncwarp();
      if (problem.largest != nullptr) raise_largest(results_of(group), problem.largest, row, problem.rows);
      results_done(group).arrive();
    });
  }

  template <bool kIntegers>
  static __device__ __forceinline__ void run(const Problem<T>& problem) {
    if (threadIdx.x == 0) {
      for (int stage = 0; stage < kStages; ++stage) {
        stage_full(stage).init(1);
        stage_free(stage).init(2 * 4 * kGroups);
      }
      for (int group = 0; group < kGroups; ++group) {
        results_ready(group).init(32);
        results_done(group).init(128);
      }
      publish_shared();
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
    await_previous_kernel();
    if (group() == kGroups) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
      const int helper = uniform(warp() % 4);
      if (helper < kGroups) serve(problem, helper);
      if (helper == kGroups && lane() == 0) feed(problem);
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
      multiply<kIntegers>(problem, group());
    }
  }
};

#endif

template <class T, bool kIntegers, int kColumns>
__global__ void __launch_bounds__(kThreads, 1) product_kernel(const __grid_constant__ Problem<T> problem) {
#if FLOE_ARCHITECTURE == 90
  Block<T, kColumns>::template run<kIntegers>(problem);
#endif
}

// Each multiprocessor that is left for transfers may break up a pair.
int64_t most_pairs() { return std::max(1, multiprocessor_count() / 2 - multiprocessors_for_transfers); }
int64_t tile_pairs(const Tensor& out, int columns) {
  return ceil_div(out.rows, 2 * kRows) * ceil_div(out.cols, columns);
}

template <class T, bool kIntegers, int kColumns>
void launch_tiles(const ops::CodedMatmul& op) {
  const ops::Expand& update = op.update;
  const Tensor& out = update.out;
  Problem<T> problem{.x = tensor_map(op.x.codes, kRows),
                     .w = tensor_map(op.w.codes, kColumns / 2),
                     .out = tensor_map(out, kGroupRows),
                     .adapters = {update.adapters, update.dropout},
                     .row_scales = op.x.scales.row<float>(),
                     .column_scales = op.w.scales.row<float>(),
                     .bias = op.bias.row<T>(),
                     .largest = op.largest.row<float>(),
                     .rows = static_cast<int>(out.rows),
                     .cols = static_cast<int>(out.cols),
                     .depth = static_cast<int>(op.x.codes.cols),
                     .adds = static_cast<bool>(update.addend)};
  if (update.addend) problem.addend = tensor_map(update.addend, kGroupRows);
  if (!update.adapters.empty()) problem.coefficients = tensor_map(update.coefficients, kRows);
  for (int i = 0; i < update.adapters.size(); ++i) problem.bases[i] = tensor_map(update.adapters[i].basis, kRankStep);
  launch_clusters(product_kernel<T, kIntegers, kColumns>, 2 * std::min(tile_pairs(out, kColumns), most_pairs()), 2,
                  kThreads, sizeof(Shared<kColumns>), problem);
}

// Narrow tiles multiply less for each byte that they fetch, but leave fewer multiprocessors idle.
template <class T, bool kIntegers>
void launch_product(const ops::CodedMatmul& op) {
  constexpr int kTileCost = 20;  // in columns
  const auto turns = [&](int columns) { return ceil_div(tile_pairs(op.update.out, columns), most_pairs()); };
  if (turns(64) == 1) return launch_tiles<T, kIntegers, 64>(op);
  if (turns(192) * (192 + kTileCost) < turns(256) * (256 + kTileCost)) return launch_tiles<T, kIntegers, 192>(op);
  launch_tiles<T, kIntegers, 256>(op);
}

}  // namespace

void multiply_on_hopper(const ops::CodedMatmul& op, DType dtype) {
  if (op.x.codes.dtype == DType::I8) return with_type(dtype, [&]<class T>(T) { launch_product<T, true>(op); });
  FLOE_CHECK(dtype == DType::BF16);
  launch_product<bfloat, false>(op);
}

}  // namespace floe::cuda

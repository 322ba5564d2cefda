// A norm, the adapters' projection and FP8 codes, from one read of the rows. On Hopper.
//
// Each warp takes steps of its own through shared memory, and waits only for the same warp of the other strips.

#include "kernels/cuda/norm_weights.cuh"
#include "kernels/cuda/step_rows.cuh"

namespace floe::cuda {
namespace {

constexpr int kMostWarps = 16, kMostUnits = ops::ClusterTiling::kMostUnits, kSharedBytes = 227 << 10;

// What a lane needs for its two pairs of 16 columns.
struct LaneColumns {
  float4 gains, shifts;
  uint2 dropout_terms;
};

struct WarpPlace {
  float4 by_strip[2][kMostStrips][8];  // used in turn
  uint64_t barriers[4];                // for those two, its rows, and with the first warp, the bases
};

template <class T>
struct Problem {
  CUtensorMap x, normed, bases[ops::kMaxStacked];
  Strips strips;
  Adapters<T> adapters;
  Partials partials;
  NormWeights<T> norm;  // with no weight for none
  Matrix<uint8_t> codes;
  float* scales;
  struct {
    int adapter, first_rank;
  } units[kMostUnits];
};

// Shared memory holds the units' bases, each warp's step, the columns, and the warps' places.
int shared_bytes(const Strips& strips, int units, int warps) {
  return (units + warps) * strips.step_bytes() + strips.width() / 4 * sizeof(LaneColumns) + warps * sizeof(WarpPlace);
}

#if FLOE_ARCHITECTURE == 90

template <class T, int kUnits>
class Warp {
 public:
  __device__ __forceinline__ explicit Warp(const Problem<T>& problem)
      : problem_(problem),
        strips_(problem.strips),
        own_(uniform(warp())),
        rows_(tile(kUnits + own_)),
        columns_(reinterpret_cast<LaneColumns*>(shared_memory + (kUnits + warps()) * strips_.step_bytes())),
        place_(reinterpret_cast<WarpPlace*>(columns_ + strips_.width() / 4) + own_) {
    if (lane() < 4) barrier(lane()).init(1);
    list_columns();  // first, or its loads wait behind all the rows
    join_cluster(has_norm() || problem.codes);
    Barrier& bases_full = reinterpret_cast<Barrier&>((place_ - own_)->barriers[3]);
    if (threadIdx.x == 0) {
      bases_full.arrive_expecting(kUnits * strips_.step_bytes());
      for (int i = 0; i < kUnits; ++i) {
        load_panels(problem.bases[problem.units[i].adapter], problem.units[i].first_rank, strips_.first_panel(),
                    tile(i).address, bases_full);
      }
    }
    __syncthreads();
    request(strips_.first_row(own_));
    bases_full.wait(0);
  }

  __device__ __forceinline__ void run() {
    for (int turn = 0, row = 0; (row = strips_.first_row(turn * warps() + own_)) >= 0; ++turn) {
      const uint2 keys = keys_of_step(problem_.adapters.token_keys, row, strips_.rows);
      const int next_row = strips_.first_row((turn + 1) * warps() + own_);
      barrier(2).wait(turn);
      if (next_row >= 0 && lane() == 0) prefetch_panels(problem_.x, next_row, strips_.first_panel());
      RowScaling scalings[2] = {};
      if (has_norm()) measure(scalings);
      RowLargest largest;
      float sums[kUnits][8] = {};
#pragma unroll 1
      for (int panel = 0; panel < strips_.panels; ++panel) {
        const StepTile values{rows_.at(0, 0) + panel * StepTile::kPanelBytes};
        uint4 x[4];
        for (int k = 0; k < 4; ++k) x[k] = values.left(0, 16 * k);
        if (has_norm()) {
#pragma unroll
          for (int k = 0; k < 4; ++k) x[k] = normalised(x[k], scalings, columns(panel, k));
          for (int k = 0; k < 4; ++k) values.put_left(0, 16 * k, x[k]);
        }
        if (problem_.codes) {
          for (int k = 0; k < 4; ++k) largest.add(x[k]);
        }
        project(x, panel, keys, sums);
      }
      publish_shared();
      __syncwarp();
      if (has_norm() && !problem_.codes && lane() == 0)
        store_panels(problem_.normed, row, strips_.first_panel(), rows_.address);
      write_projection(sums, row);
      if (problem_.codes) write_codes(largest, row);
      await_stores();
      __syncwarp();
      request(next_row);
    }
  }

 private:
  static __device__ __forceinline__ int warps() { return blockDim.x / 32; }
  __device__ __forceinline__ bool has_norm() const { return problem_.norm.weight != nullptr; }
  __device__ __forceinline__ StepTile tile(int index) const { return {shared_base() + index * strips_.step_bytes()}; }
  __device__ __forceinline__ Barrier& barrier(int index) const {
    return reinterpret_cast<Barrier&>(place_->barriers[index]);
  }
  __device__ __forceinline__ const LaneColumns& columns(int panel, int k) const {
    return columns_[16 * panel + 4 * k + lane() % 4];
  }

  __device__ __forceinline__ void request(int row) const {
    if (row < 0 || lane() != 0) return;
    barrier(2).arrive_expecting(strips_.step_bytes());
    load_panels(problem_.x, row, strips_.first_panel(), rows_.address, barrier(2));
  }

  __device__ __forceinline__ void list_columns() const {
    const NormWeights<T>& norm = problem_.norm;
    for (int i = threadIdx.x; i < strips_.width(); i += blockDim.x) {
      const int column = strips_.first_column() + i, pair = i / 8 % 2;
      const bool inside = has_norm() && column < strips_.cols;
      LaneColumns& own = columns_[i / 16 * 4 + i % 8 / 2];
      (&own.gains.x)[2 * pair + i % 2] = inside ? static_cast<float>(norm.weight[column]) + norm.offset : 0;
      (&own.shifts.x)[2 * pair + i % 2] = inside && norm.bias != nullptr ? static_cast<float>(norm.bias[column]) : 0;
      if (i % 2 == 0) (&own.dropout_terms.x)[pair] = dropout_column_term(column / 2);
    }
  }

  // Every lane brings, and gets, values of its two rows.
  template <class Combine>
  __device__ __forceinline__ float4 across_strips(float4 values, Combine combine) {
    const int turn = exchanges_ % 2;
    if (lane() == 0) barrier(turn).arrive_expecting(gridDim.x * sizeof(place_->by_strip[0][0]));
    for (int strip = lane() % 4; strip < gridDim.x; strip += 4)
      send_to_block(strip, &place_->by_strip[turn][blockIdx.x][lane() / 4], values, barrier(turn));
    __syncwarp();
    barrier(turn).wait(exchanges_++ / 2);
    values = {};
    for (int strip = lane() % 4; strip < gridDim.x; strip += 4)
      values = combine_each(values, place_->by_strip[turn][strip][lane() / 4], combine);
    __syncwarp();
    return {reduce<4>(values.x, combine), reduce<4>(values.y, combine), reduce<4>(values.z, combine),
            reduce<4>(values.w, combine)};
  }

  __device__ __forceinline__ void measure(RowScaling (&scalings)[2]) {
    RowMoments<T> moments;
#pragma unroll 1
    for (int panel = 0; panel < strips_.panels; ++panel) {
      for (int k = 0; k < kPanelColumns; k += 16)
        moments.add(StepTile{rows_.address + panel * StepTile::kPanelBytes}.left(0, k));
    }
    const float4 totals = across_strips(from_lane(moments.held(), moments.holder()), Add{});
    scalings[0] = problem_.norm.scaling(totals.x, totals.y);
    scalings[1] = problem_.norm.scaling(totals.z, totals.w);
  }

  static __device__ __forceinline__ uint4 normalised(uint4 x, const RowScaling (&rows)[2], const LaneColumns& columns) {
    const float4 gains = columns.gains, shifts = columns.shifts;
    Eight values = unpack<T>(x);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int column = i / 4 * 2 + i % 2;
      values[i] = rows[i / 2 % 2].normalised(values[i]) * (&gains.x)[column] + (&shifts.x)[column];
    }
    return pack<T>(values);
  }

  __device__ __forceinline__ void project(const uint4 (&x)[4], int panel, uint2 keys, float (&sums)[kUnits][8]) const {
    const auto multiply = [&](int unit, const uint4(&kept)[4]) {
      const StepTile basis{tile(unit).address + panel * StepTile::kPanelBytes};
      for (int k = 0; k < 4; ++k) mma<T>(sums[unit], kept[k], basis.right(0, 16 * k));
    };
    const Adapters<T>& adapters = problem_.adapters;
    if (adapters.token_keys == nullptr) {
#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit) multiply(unit, x);
      return;
    }
    uint4 kept[4];
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      if (unit == 0 || problem_.units[unit].first_rank == 0) {
        const uint32_t key = adapters.parts[problem_.units[unit].adapter].dropout_key;
        uint32_t upper = dropout_row_term(keys.x ^ key), lower = dropout_row_term(keys.y ^ key);
        pin(upper), pin(lower);
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          const uint2 terms = columns(panel, k).dropout_terms;
          const auto mask = [&](uint32_t both) { return dropout_mask_of(both, adapters.threshold); };
          kept[k] =
              x[k] & uint4{mask(upper ^ terms.x), mask(lower ^ terms.x), mask(upper ^ terms.y), mask(lower ^ terms.y)};
        }
      }
      multiply(unit, kept);
    }
  }

  __device__ __forceinline__ void write_projection(const float (&sums)[kUnits][8], int first_row) const {
    if (strips_.first_column() >= strips_.cols) return;
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      const auto [adapter, first_rank] = problem_.units[unit];
      const Partials& partials = problem_.partials;
      const int row = first_row + lane() / 4;
      float* first =
          partials.projected_at(partials.first_blocks[adapter] + blockIdx.x, row, first_rank + lane() % 4 * 2);
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        if (row + (i & 2) * 4 < strips_.rows && first_rank + (i & 4) * 2 < partials.rank)
          *reinterpret_cast<float2*>(first + (i & 2) * 4 * partials.rank + (i & 4) * 2) = {sums[unit][i],
                                                                                           sums[unit][i + 1]};
      }
    }
  }

  __device__ __forceinline__ void write_codes(const RowLargest& own, int first_row) {
    const float4 largest = across_strips({own.of_warp(0), own.of_warp(1)}, Max{});
    const StepCodes codes(problem_.codes, blockIdx.x == 0 ? problem_.scales : nullptr, first_row,
                          {largest.x, largest.y});
    const int panels = min(strips_.panels, strips_.cols / kPanelColumns - strips_.first_panel());
#pragma unroll 2
    for (int panel = 0; panel < panels; ++panel)
      codes.write({rows_.address + panel * StepTile::kPanelBytes}, strips_.first_column() + panel * kPanelColumns);
  }

  const Problem<T>& problem_;
  const Strips& strips_;
  int own_;
  StepTile rows_;
  LaneColumns* columns_;
  WarpPlace* place_;
  unsigned exchanges_ = 0;
};

#endif

template <class T, int kUnits>
__global__ void __launch_bounds__(32 * kMostWarps, 1) ready_input_kernel(const __grid_constant__ Problem<T> problem) {
#if FLOE_ARCHITECTURE == 90
  Warp<T, kUnits>(problem).run();
#endif
}

}  // namespace

void ready_input(const ops::ReadyOperand& op, ops::ClusterTiling& tiling, DType dtype) {
  const ops::Project& project = op.project;
  const Strips strips(project.x, tiling);
  const int units = tiling.units * project.adapters.size();
  int warps = kMostWarps;
  while (shared_bytes(strips, units, warps) > kSharedBytes) --warps;
  with_type(dtype, [&]<class T>(T) {
    constexpr std::array kKernels{ready_input_kernel<T, 1>, ready_input_kernel<T, 2>, ready_input_kernel<T, 3>,
                                  ready_input_kernel<T, 4>};
    launch_over_rows(kKernels.at(units - 1), tiling, op.coded || op.norm.x, warps, shared_bytes(strips, units, warps),
                     [&] {
                       Problem<T> problem{.x = strips.map_of(op.norm.x ? op.norm.x : project.x),
                                          .normed = strips.map_of(op.norm.out),
                                          .strips = strips,
                                          .adapters = {project.adapters, project.dropout},
                                          .partials = {project, tiling},
                                          .norm = op.norm.weights,
                                          .codes = op.coded.codes,
                                          .scales = op.coded.scales.row<float>()};
                       for (int i = 0; i < project.adapters.size(); ++i)
                         problem.bases[i] = strips.map_of(project.adapters[i].basis);
                       for (int i = 0, of_one = tiling.units; i < units; ++i)
                         problem.units[i] = {i / of_one, i % of_one * kUnitRanks};
                       return problem;
                     });
  });
}

}  // namespace floe::cuda

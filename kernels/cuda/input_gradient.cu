// The adapters' masked update, a norm's backward pass and the gradient of A, from one read of the rows. On Hopper.

#include "kernels/cuda/norm_weights.cuh"
#include "kernels/cuda/step_queue.cuh"
#include "kernels/cuda/step_rows.cuh"
#include "kernels/cuda/strips.cuh"

namespace floe::cuda {
namespace {

using Queue = StepQueue<float4>;

// What a warp keeps in shared memory, for want of registers.
struct WarpTables {
  Eight gains[4], shifts[4];  // for each of four lanes
  uint4 turned_bases[8][32];  // two for each unit; only with an update
};

template <class T>
struct Problem {
  StepSources sources;  // x, d_out and d_x
  Adapters<T> adapters;
  Partials partials;
  NormWeights<T> norm;  // with no weight for none
  Matrix<T> d_x;
  int table_bytes;
  bool updates;
};

#if FLOE_ARCHITECTURE == 90

// A warp has a Patch of each step, and kUnits of each of kAdapters' ranks.
template <class T, bool kMasked, int kAdapters, int kUnits>
class Warp {
 public:
  __device__ __forceinline__ explicit Warp(const Problem<T>& problem)
      : problem_(problem),
        strips_(problem.sources),
        queue_(problem.sources, has_norm()),
        tables_(
            *reinterpret_cast<WarpTables*>(shared_memory + Queue::end(problem.sources) + warp() * problem.table_bytes)),
        inside_(column() < strips_.cols) {
    if (has_norm() && lane() < 4) {
      tables_.gains[lane()] = inside_ ? problem.norm.gains(column()) : Eight{};
      tables_.shifts[lane()] = inside_ ? problem.norm.shifts(column()) : Eight{};
    }
    if (kMasked && problem.updates) load_bases();
    __syncwarp();
  }

  __device__ __forceinline__ void run() {
    const Adapters<T>& adapters = problem_.adapters;
    uint32_t column_terms[4];
    for (int i = 0; i < 4; ++i) column_terms[i] = dropout_column_term(column() / 2 + i);
    uint32_t place = StepTile{0}.at(lane() / 4, own_column());
    pin(column_terms), pin(place);  // or they are worked out again in each step
    uint2 keys = keys_of_step(adapters.token_keys, strips_.first_row(0), strips_.rows);
    for (int step = 0, row = 0; (row = strips_.first_row(step)) >= 0; ++step) {
      if constexpr (kMasked) {
#pragma unroll
        for (int i = 0; i < 2 * kAdapters; ++i) {
          uint32_t row_term = dropout_row_term((i % 2 == 0 ? keys.x : keys.y) ^ adapters.parts[i / 2].dropout_key);
          pin(row_term);
          for (int pair = 0; pair < 4; ++pair)
            (&masks_[i / 2].rows[i % 2].x)[pair] = dropout_mask_of(row_term ^ column_terms[pair], adapters.threshold);
        }
        keys = keys_of_step(adapters.token_keys, strips_.first_row(step + 1), strips_.rows);
      }
      queue_.await(step);
      const auto patch = [&](int matrix) {
        const uint32_t first = queue_.wide(step, matrix).address + place;
        return Patch{get_shared(first), get_shared(first + 8 * 128)};
      };
      Patch x = patch(0);
      const Patch d_out = patch(1);
      Eight gradient[2] = {unpack<T>(d_out.rows[0]), unpack<T>(d_out.rows[1])};
      if (kMasked && problem_.updates) add_update(step, gradient);
      if (has_norm()) offer_sums(x, gradient);
      __syncthreads();
      if (has_norm()) queue_.send(step, Add{});
      queue_.replace(step - 1);
      if (has_norm()) undo_norm(step, x, gradient);
      add_to_d_x(patch(2), row, gradient);
      accumulate(step, x);
    }
#pragma unroll
    for (int i = 0; i < kAdapters * kUnits; ++i) {
      if (inside_)
        sums_[i / kUnits][i % kUnits].write(problem_.partials, i / kUnits, i % kUnits * kUnitRanks, column());
    }
  }

 private:
  static __device__ __forceinline__ int own_column() { return 32 * warp() + lane() % 4 * 8; }
  __device__ __forceinline__ int column() const { return strips_.first_column() + own_column(); }
  __device__ __forceinline__ bool has_norm() const { return !kMasked || problem_.norm.weight != nullptr; }
  __device__ __forceinline__ int slot_of(int adapter, int unit) const {
    return problem_.adapters.parts[adapter].slot + unit * kUnitRanks;
  }

  __device__ __forceinline__ void load_bases() const {
    uint4 raw[kAdapters * kUnits * 2];
#pragma unroll
    for (int i = 0; i < kAdapters * kUnits * 2; ++i) {
      const int rank = i % (2 * kUnits) * 8 + lane() / 4;
      const Matrix<T>& basis = problem_.adapters.parts[i / (2 * kUnits)].basis;
      raw[i] = inside_ && rank < basis.rows ? load_raw(basis.at(rank, column())) : uint4{};
    }
    // Each unit's two halves side by side, as a product takes them.
#pragma unroll
    for (int i = 0; i < kAdapters * kUnits * 2; ++i) {
      const uint32_t *low = &raw[i / 2 * 2].x + i % 2 * 2, *high = &raw[i / 2 * 2 + 1].x + i % 2 * 2;
      tables_.turned_bases[i][lane()] = {transposed(low[0]), transposed(high[0]), transposed(low[1]),
                                         transposed(high[1])};
    }
  }

  __device__ __forceinline__ void add_update(int step, Eight (&gradient)[2]) const {
#pragma unroll
    for (int adapter = 0; adapter < kAdapters; ++adapter) {
      float update[16] = {};  // four for each pair of a lane's columns
#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit) {
        const uint4 coefficients = queue_.template coefficients<false>(step, slot_of(adapter, unit));
        for (int half = 0; half < 2; ++half)
          mma<T>(update + 8 * half, coefficients, tables_.turned_bases[2 * (adapter * kUnits + unit) + half][lane()]);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int pair = i / 2, lower = i % 2;
        add_kept(gradient[lower].values + 2 * pair, update + 2 * i, (&masks_[adapter].rows[lower].x)[pair]);
      }
    }
  }

  // Makes the gradient g, which is times the gains, and offers each row's sums of x, x * x, g and g * x.
  __device__ __forceinline__ void offer_sums(const Patch& x, Eight (&gradient)[2]) const {
    RowMoments<T> moments;
    moments.add({x.rows[0].x, x.rows[1].x, x.rows[0].y, x.rows[1].y});
    moments.add({x.rows[0].z, x.rows[1].z, x.rows[0].w, x.rows[1].w});
    const Eight gains = load(tables_.gains[lane() % 4].values);
    float sums[2] = {}, along[2] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float g = gradient[i % 2][i / 2] *= gains[i / 2];
      sums[i % 2] += g;
      along[i % 2] += g * unpack<T>(x.rows[i % 2])[i / 2];
    }
    const float4 held = moments.held();
    const float4 upper{held.x, held.y, reduce<4>(sums[0], Add{}), reduce<4>(along[0], Add{})},
        lower{held.z, held.w, reduce<4>(sums[1], Add{}), reduce<4>(along[1], Add{})};
    if (lane() != moments.holder()) return;
    queue_.offer(lane() / 4, upper);
    queue_.offer(lane() / 4 + 8, lower);
  }

  // Turns x into the norm's output, and g into x's gradient, as norm.cu does.
  __device__ __forceinline__ void undo_norm(int step, Patch& x, Eight (&gradient)[2]) const {
    const NormWeights<T>& norm = problem_.norm;
    const Eight gains = load(tables_.gains[lane() % 4].values), shifts = load(tables_.shifts[lane() % 4].values);
    const float4 sums = queue_.collect(step, Add{});
    const RowScaling own = norm.scaling(sums.x, sums.y);
    const float factor = own.inverse_deviation * norm.inverse_width;
    const float4 terms{own.inverse_deviation, own.shift, norm.bias != nullptr ? sums.z * factor : 0,
                       (sums.w * own.inverse_deviation + sums.z * own.shift) * factor};
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const auto [inverse_deviation, shift, mean, along] = from_lane(terms, lane() / 4 + 8 * lower);
      Eight values = unpack<T>(x.rows[lower]);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float normalised = values[i] * inverse_deviation + shift;
        gradient[lower][i] = gradient[lower][i] * inverse_deviation - mean - normalised * along;
        values[i] = normalised * gains[i] + shifts[i];
      }
      x.rows[lower] = pack<T>(values);
    }
  }

  __device__ __forceinline__ void add_to_d_x(const Patch& earlier, int first_row, const Eight (&gradient)[2]) const {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      Eight total = unpack<T>(earlier.rows[lower]);
      for (int i = 0; i < 8; ++i) total[i] += gradient[lower][i];
      const int row = first_row + lane() / 4 + 8 * lower;
      if (row < strips_.rows && inside_) store(problem_.d_x.at(row, column()), total);
    }
  }

  __device__ __forceinline__ void accumulate(int step, const Patch& x) {
#pragma unroll
    for (int adapter = 0; adapter < kAdapters; ++adapter) {
      const Patch& mask = masks_[adapter];
      const Patch kept = kMasked ? Patch{x.rows[0] & mask.rows[0], x.rows[1] & mask.rows[1]} : x;
#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit)
        sums_[adapter][unit].add(queue_.template coefficients<true>(step, slot_of(adapter, unit)), kept);
    }
  }

  const Problem<T>& problem_;
  const Strips& strips_;
  Queue queue_;
  WarpTables& tables_;
  bool inside_;
  Patch masks_[kAdapters];
  GradientSums<T> sums_[kAdapters][kUnits];
};

#endif

// Without a mask there is always a norm.
template <class T, bool kMasked, int kAdapters, int kUnits>
__global__ void __launch_bounds__(32 * ops::InputGradient::most_warps(kMasked), 1)
    input_gradient_kernel(const __grid_constant__ Problem<T> problem) {
#if FLOE_ARCHITECTURE == 90
  Warp<T, kMasked, kAdapters, kUnits>(problem).run();
#endif
}

template <class T>
auto kernel_for(const ops::Project& op, int64_t units) {
  constexpr std::array kPlain{input_gradient_kernel<T, false, 1, 1>, input_gradient_kernel<T, false, 1, 2>,
                              input_gradient_kernel<T, false, 1, 3>, input_gradient_kernel<T, false, 1, 4>};
  constexpr std::array kMasked{input_gradient_kernel<T, true, 1, 1>, input_gradient_kernel<T, true, 1, 2>,
                               input_gradient_kernel<T, true, 2, 1>, input_gradient_kernel<T, true, 2, 2>,
                               input_gradient_kernel<T, true, 3, 1>};
  return op.dropout.token_keys ? kMasked.at(2 * (op.adapters.size() - 1) + units - 1) : kPlain.at(units - 1);
}

}  // namespace

void run(const ops::InputGradient& op, DType dtype) {
  const ops::Project& project = op.project;
  const bool has_norm = static_cast<bool>(op.norm.x), updates = static_cast<bool>(op.update.out);
  const Tensor& d_x = has_norm ? op.norm.d_x : op.update.out;
  ops::ClusterTiling tiling = op.tiling();
  const StepSources sources(project, tiling,
                            {has_norm ? op.norm.x : project.x, has_norm ? op.norm.d_out : op.update.frozen, d_x});
  const int warps = tiling.strip_columns / ops::InputGradient::kWarpColumns;
  const int table_bytes = updates ? sizeof(WarpTables) : offsetof(WarpTables, turned_bases);
  with_type(dtype, [&]<class T>(T) {
    launch_over_rows(
        kernel_for<T>(project, tiling.units), tiling, has_norm, warps, Queue::end(sources) + warps * table_bytes, [&] {
          return Problem<T>{
              sources, {project.adapters, project.dropout}, {project, tiling}, op.norm.weights, d_x, table_bytes,
              updates};
        });
  });
  finish_projection(project, tiling, dtype);
}

}  // namespace floe::cuda

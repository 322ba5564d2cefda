// SwiGLU, or GeGLU, and the adapters' products on both sides of it, in one pass.

#include <algorithm>

#include "kernels/cuda/codes.cuh"
#include "kernels/cuda/strips.cuh"

namespace floe::cuda {
namespace {

constexpr ops::Activation kSwiGlu = ops::Activation::SwiGlu, kGeGlu = ops::Activation::GeGlu;

// Where results go: to a matrix of T, or as FP8 to `codes`.
template <class T, bool kCoded>
struct Results {
  // The bounds of a lane's two rows in a step. They are fetched a step ahead.
  struct Bounds {
    float x[2], d_out[2];
  };
  __device__ __forceinline__ Bounds fetch_bounds(int row) const {
    Bounds bounds{};
    for (int lower = 0; lower < (kCoded ? 2 : 0); ++lower) {
      const int own = min(row + lane() / 4 + 8 * lower, plain.rows - 1);
      bounds.x[lower] = x_largest[own];
      if (d_out_largest != nullptr) bounds.d_out[lower] = d_out_largest[own];
    }
    return bounds;
  }

  __device__ __forceinline__ void put(const Strip& strip, int row, int lower, int offset, const Eight& v,
                                      const Bounds& bounds) const {
    const int own = row + lane() / 4 + 8 * lower, column = offset + strip.column;
    if (!strip.inside || own >= strip.end_row) return;
    if constexpr (kCoded) {
      const float scale = d_out_largest != nullptr ? swiglu_gradient_scale(bounds.x[lower], bounds.d_out[lower])
                                                   : swiglu_scale(bounds.x[lower]);
      *reinterpret_cast<uint2*>(codes.at(own, column)) = eight_fp8(v, fast_inverse(fmaxf(scale, 1e-36F)));
      if (column == 0) scales[own] = scale;
    } else {
      store(plain.at(own, column), v);
    }
  }

  Matrix<T> plain;
  Matrix<uint8_t> codes;
  float* scales;
  const float *x_largest, *d_out_largest;
};

template <class T, bool kCoded, ops::Activation kKind>
__global__ void __launch_bounds__(kStripThreads, 2)
    forward_kernel(Matrix<T> x, const __grid_constant__ Results<T, kCoded> results,
                   const __grid_constant__ Side<T> down) {
  const Matrix<T>& out = results.plain;
  follow_previous_kernel();
  __shared__ WarpSums<1> sums[2];  // used in turn, so that one barrier a step is enough
  const Strip strip(x.rows, out.cols);
  Patch next_gate = strip.fetch(x, strip.first_row, strip.end_row),
        next_up = strip.fetch(x, strip.first_row, strip.end_row, out.cols);
  const Patch basis = strip.basis(down, 0);
  auto next_bounds = results.fetch_bounds(strip.first_row);
  for (int row = strip.first_row; row < strip.end_row; row += 16) {
    const Patch gate = next_gate, up = next_up;
    const auto bounds = next_bounds;
    next_bounds = results.fetch_bounds(row + 16);
    next_gate = strip.fetch(x, row + 16, strip.end_row);
    next_up = strip.fetch(x, row + 16, strip.end_row, out.cols);
    Patch activated;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      Eight values = unpack<T>(gate.rows[lower]);
      for (int i = 0; i < 8; ++i) values[i] = floe::activated<kKind>(values[i]).value * unpack<T>(up.rows[lower])[i];
      activated.rows[lower] = pack<T>(values);
      results.put(strip, row, lower, 0, values, bounds);
    }
    project<T, 1>(&activated, &basis, sums[row / 16 % 2]);
    __syncthreads();
    write_projection<T, 1>(down, strip, row, sums[row / 16 % 2]);
  }
}

// What the backward kernel reads in a step, on its way through shared memory. The block copies whole rows of the strip,
// which memory serves faster than patches, and in the background; before Ampere they wait in registers.
struct Inputs {
  static constexpr __host__ __device__ int stages(int architecture) { return architecture == 90 ? 3 : 1; }
  // Before Volta a block has only 48 KiB, so the warps' sums take turns with the inputs in one place.
  static constexpr __host__ __device__ bool shares_room(int architecture) { return architecture < 70; }

  // Odd rows swap the halves of each 128 bytes, against bank conflicts.
  __device__ __forceinline__ uint4& eight(int matrix, int row, int index) {
    return wide[matrix][row][index ^ row % 2 * 4];
  }

  uint4 wide[3][16][kStripThreads / 8];  // gate, up and d_out
  uint4 coefficients[3][32];             // of the same three, in the order that load_operand reads
};

constexpr __host__ __device__ size_t sums_offset(int architecture) {
  return Inputs::shares_room(architecture) ? 0 : Inputs::stages(architecture) * sizeof(Inputs);
}

template <class T>
class InputQueue {
 public:
  static constexpr int kStages = Inputs::stages(kArchitecture);

  __device__ __forceinline__ InputQueue(const Strip& strip, Matrix<T> x, Matrix<T> d_out, const Side<T>& down,
                                        const Side<T>& up)
      : end_row_(strip.end_row), x_(x), d_out_(d_out), narrow_(warp() < 2 ? up.coefficients : down.coefficients) {
    const int slot = lane() & 8;
    narrow_.data += (warp() < 2 ? up.adapters.parts[warp() % 2] : down.adapters.parts[0]).slot + slot;
    narrow_.rows = slot < up.adapters.rank ? end_row_ : 0;
    for (int stage = 0; stage < kStages; ++stage) request(strip.first_row + 16 * stage);
  }

  // Gives a step's inputs, and passes two barriers with between() between them.
  template <class Between>
  __device__ __forceinline__ void take(int row, Patch (&patches)[3], uint4 (&turned_coefficients)[3],
                                       const Between& between) {
    Inputs& inputs = stage_of(row);
    if constexpr (Inputs::shares_room(kArchitecture)) {
      __syncthreads();
      between();
      __syncthreads();
    }
#if FLOE_ARCHITECTURE >= 80
    await_copies<kStages - 1>();
#else
    each_copy(row, [&](int i, uint4& to, const T*, bool) { to = held_[i]; });
#endif
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      for (int lower = 0; lower < 2; ++lower)
        patches[i].rows[lower] = inputs.eight(i, lane() / 4 + 8 * lower, 4 * warp() + lane() % 4);
      turned_coefficients[i] = load_operand<true>(shared_address(&inputs.coefficients[i][lane()]));
    }
    if constexpr (!Inputs::shares_room(kArchitecture)) between();
    __syncthreads();
    request(row + 16 * kStages);
  }

 private:
  static __device__ __forceinline__ Inputs& stage_of(unsigned row) {
    return reinterpret_cast<Inputs*>(shared_memory)[row / 16 % kStages];
  }

  // Calls copy(number, to, from, inside) for each of this thread's shares of a step.
  template <class Copy>
  __device__ __forceinline__ void each_copy(int first_row, const Copy& copy) const {
    Inputs& inputs = stage_of(first_row);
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

template <class T, bool kCoded, ops::Activation kKind>
__global__ void __launch_bounds__(kStripThreads, 1)
    backward_kernel(const __grid_constant__ Results<T, kCoded> results, Matrix<T> d_out,
                    const __grid_constant__ Side<T> down, const __grid_constant__ Side<T> up) {
  const Matrix<T>& x = results.plain;
  follow_previous_kernel();
  auto& sums = *reinterpret_cast<WarpSums<2>*>(shared_memory + sums_offset(kArchitecture));
  const Strip strip(x.rows, d_out.cols);
  GradientSums<T> d_a, d_b[2];
  InputQueue<T> queue(strip, x, d_out, down, up);
  const Patch bases[2] = {strip.basis(up, 0), strip.basis(up, 1)};
  int row = strip.first_row;
  auto next_bounds = results.fetch_bounds(row);
  const auto finish_previous_step = [&] {
    if (row > strip.first_row) write_projection<T, 2>(up, strip, row - 16, sums);
  };
  for (; row < strip.end_row; row += 16) {
    Patch patches[3];  // gate, up and d_out, then d_gate, d_up and the activation
    uint4 coefficients[3];
    const auto bounds = next_bounds;
    next_bounds = results.fetch_bounds(row + 16);
    queue.take(row, patches, coefficients, finish_previous_step);
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      Eight gate = unpack<T>(patches[0].rows[lower]), factor = unpack<T>(patches[1].rows[lower]);
      Eight gradient = unpack<T>(patches[2].rows[lower]);
      for (int i = 0; i < 8; ++i) {
        const Activated gated = floe::activated<kKind>(gate[i]);
        const float activated = gated.value * factor[i];
        gate[i] = gradient[i] * factor[i] * gated.slope;
        factor[i] = gradient[i] * gated.value;
        gradient[i] = activated;
      }
      patches[0].rows[lower] = pack<T>(gate);
      patches[1].rows[lower] = pack<T>(factor);
      patches[2].rows[lower] = pack<T>(gradient);
      results.put(strip, row, lower, 0, gate, bounds);
      results.put(strip, row, lower, d_out.cols, factor, bounds);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) d_b[i].add(coefficients[i], patches[i]);
    d_a.add(coefficients[2], patches[2]);
    project<T, 2>(patches, bases, sums);
  }
  __syncthreads();
  finish_previous_step();
  if (!strip.inside) return;
  d_a.write(down.partials, 0, 0, strip.column);
  for (int i = 0; i < 2; ++i) d_b[i].write(up.partials, i, 0, strip.column);
}

// Calls body(results) with the kind that is asked for.
template <class Body>
void with_results(DType dtype, const Tensor& plain, const ops::AlsoCoded& coded, const Tensor& x_largest,
                  const Tensor& d_out_largest, const Body& body) {
  if (!coded) return with_type(dtype, [&]<class T>(T) { body(Results<T, false>{plain}); });
  FLOE_CHECK(dtype == DType::BF16);
  body(Results<bfloat, true>{plain, coded.codes, coded.scales.row<float>(), x_largest.row<float>(),
                             d_out_largest.row<float>()});
}

}  // namespace

void run(const ops::AdaptedSwiGlu& op, DType dtype) {
  const ops::Project::Tiling tiling = op.down.strip_tiling();
  // With no sums over rows to keep, any number of row blocks will do.
  const dim3 blocks(tiling.first_blocks[1], ceil_div(op.down.x.rows, 128));
  with_results(
      dtype, op.activate.out, op.activate.coded, op.x_largest, {},
      [&]<class T, bool kCoded>(const Results<T, kCoded>& results) {
        launch(op.activate.kind == kSwiGlu ? forward_kernel<T, kCoded, kSwiGlu> : forward_kernel<T, kCoded, kGeGlu>,
               blocks, kStripThreads, 0, op.activate.x, results, op.down);
      });
  finish_projection(op.down, tiling, dtype);
}

void run(const ops::AdaptedSwiGluBackward& op, DType dtype) {
  const ops::Project::Tiling tiling = op.up.strip_tiling();
  with_results(
      dtype, op.activate.x, op.activate.coded, op.x_largest, op.d_out_largest,
      [&]<class T, bool kCoded>(const Results<T, kCoded>& results) {
        launch(op.activate.kind == kSwiGlu ? backward_kernel<T, kCoded, kSwiGlu> : backward_kernel<T, kCoded, kGeGlu>,
               dim3(tiling.first_blocks[1], tiling.row_blocks), kStripThreads,
               std::max(sizeof(Inputs), sums_offset(kernel_architecture()) + sizeof(WarpSums<2>)), results,
               op.activate.d_out, op.down, op.up);
      });
  finish_projection(op.down, op.down.strip_tiling(), dtype);
  finish_projection(op.up, tiling, dtype);
}

}  // namespace floe::cuda

// SwiGLU, or GeGLU, and the adapters' products on both sides of it, in one pass.

#include "kernels/cuda/codes.cuh"
#include "kernels/cuda/swiglu_inputs.cuh"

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

template <class T, bool kCoded, ops::Activation kKind>
__global__ void __launch_bounds__(kStripThreads, 1) backward_kernel(const __grid_constant__ Results<T, kCoded> results,
                                                                    const __grid_constant__ SwiGluInputs<T> inputs) {
  const Matrix<T>&x = inputs.x, &d_out = inputs.d_out;
  const Side<T>&down = inputs.down, &up = inputs.up;
  follow_previous_kernel();
  const Strip strip(x.rows, d_out.cols);
  GradientSums<T> d_a, d_b[2];
  InputQueue<T> queue(strip, inputs);
  const Patch bases[2] = {strip.basis(up, 0), strip.basis(up, 1)};
  int row = strip.first_row;
  auto next_bounds = results.fetch_bounds(row);
  const auto finish_previous_step = [&] {
    if (row > strip.first_row) write_projection<T, 2>(up, strip, row - 16, sums_of_step(row - 16));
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
    project<T, 2>(patches, bases, sums_of_step(row));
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
               SwiGluRoom{kernel_architecture()}.bytes(), results, op);
      });
  finish_projection(op.down, op.down.strip_tiling(), dtype);
  finish_projection(op.up, tiling, dtype);
}

}  // namespace floe::cuda

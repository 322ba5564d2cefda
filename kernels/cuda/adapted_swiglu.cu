// SwiGLU with the adapters' products taken from its values while they are still in registers.
//
// A warp owns 32 columns and walks down the rows, 16 at a time. A lane holds 8 neighbouring columns of rows lane / 4
// and lane / 4 + 8. Products over the columns take those as they are, since the order of a sum does not matter;
// products over the rows transpose them first.

#include "kernels/cuda/low_rank.cuh"
#include "kernels/cuda/mma.cuh"
#include "kernels/formulas.h"

namespace floe::cuda {
namespace {

constexpr int kThreads = ops::Project::kStripColumns, kWarps = kThreads / 32;

// A lane's share of 16 x 32 values.
struct Patch {
  uint4 rows[2];
};

// One ops::Project.
template <class T>
struct Side {
  Side(const ops::Project& op)
      : adapters(op.adapters),
        coefficients(op.coefficients),
        partials(op, op.strip_tiling()),
        largest(op.largest.row<float>()) {}
  Adapters<T> adapters;
  Matrix<T> coefficients;
  Partials partials;
  float* largest;
};

struct Strip {
  __device__ Strip(int rows, int width)
      : column(blockIdx.x * kThreads + 32 * warp() + lane() % 4 * 8), inside(column < width) {
    const int share = (rows + 16 * gridDim.y - 1) / (16 * gridDim.y) * 16;
    first_row = blockIdx.y * share;
    end_row = min(rows, first_row + share);
  }

  template <class T>
  __device__ __forceinline__ Patch fetch(Matrix<T> from, int row, int end, int offset = 0) const {
    Patch patch;
    for (int lower = 0; lower < 2; ++lower) {
      const int own = row + lane() / 4 + 8 * lower;
      patch.rows[lower] = inside && own < end ? load_raw(from.at(own, offset + column)) : uint4{};
    }
    return patch;
  }

  template <class T>
  __device__ __forceinline__ Patch basis(const Side<T>& side, int adapter) const {
    return fetch(side.adapters.parts[adapter].basis, 0, side.adapters.rank);
  }

  template <class T>
  __device__ __forceinline__ void put(const Patch& patch, Matrix<T> to, int row, int offset = 0) const {
    for (int lower = 0; lower < 2; ++lower) {
      const int own = row + lane() / 4 + 8 * lower;
      if (inside && own < end_row) store_raw(to.at(own, offset + column), patch.rows[lower]);
    }
  }

  int column;
  bool inside;
  int first_row, end_row;
};

__device__ __forceinline__ uint32_t transposed(uint32_t eight_by_eight) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(eight_by_eight));
  return eight_by_eight;
}

// Two magnitudes at once; they order as 16-bit integers do.
__device__ __forceinline__ uint32_t larger_magnitudes(uint32_t most, const Patch& patch) {
  for (const uint4& row : patch.rows) {
    for (const uint32_t pair : {row.x, row.y, row.z, row.w}) most = __vmaxu2(most, pair & 0x7fff7fff);
  }
  return most;
}

// The warps' shares of patch basis', for each adapter. Two sets, so that one barrier a step is enough.
template <int kAdapters>
using WarpSums = float2[2][kWarps][kAdapters * 4][32];

template <class T, int kAdapters>
__device__ __forceinline__ void project(const Side<T>& side, const Strip& strip, int row, const Patch* patches,
                                        const Patch* bases, WarpSums<kAdapters>& all_sums) {
  auto& sums = all_sums[row / 16 % 2];
#pragma unroll
  for (int adapter = 0; adapter < kAdapters; ++adapter) {
    const Patch& basis = bases[adapter];
    const uint4 &upper = patches[adapter].rows[0], &lower = patches[adapter].rows[1];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum[4] = {};
      mma<T>(sum, {upper.x, lower.x, upper.y, lower.y}, basis.rows[half].x, basis.rows[half].y);
      mma<T>(sum, {upper.z, lower.z, upper.w, lower.w}, basis.rows[half].z, basis.rows[half].w);
      sums[warp()][4 * adapter + 2 * half][lane()] = {sum[0], sum[1]};
      sums[warp()][4 * adapter + 2 * half + 1][lane()] = {sum[2], sum[3]};
    }
  }
  __syncthreads();
  const int own = row + lane() / 4 + warp() % 2 * 8, slot = warp() / 2 % 2 * 8 + lane() % 4 * 2;
  if (warp() >= 4 * kAdapters || own >= strip.end_row || slot >= side.adapters.rank) return;
  float2 total{};
  for (const auto& share : sums) total = {total.x + share[warp()][lane()].x, total.y + share[warp()][lane()].y};
  *reinterpret_cast<float2*>(side.partials.projected_at(warp() / 4, blockIdx.x, own, slot)) = total;
}

// coefficients' patch, over all of a strip's rows. A lane reads ranks 4 * (lane % 4)... of the coefficients, so after
// transposing, its sums are those of ranks lane / 8 * 4 + lane / 4 % 2 and two more, in its own 8 columns.
template <class T>
struct GradientSums {
  __device__ __forceinline__ void fetch(const Side<T>& side, int adapter, const Strip& strip, int row) {
    for (int lower = 0; lower < 2; ++lower) {
      const int own = row + lane() / 4 + 8 * lower, slot = lane() % 4 * 4;
      const T* from = side.coefficients.at(own, side.adapters.parts[adapter].slot + slot);
      coefficients[lower] =
          own < strip.end_row && slot < side.adapters.rank ? *reinterpret_cast<const uint2*>(from) : uint2{};
    }
  }

  __device__ __forceinline__ void add(const Patch& patch) {
    const uint4 left{transposed(coefficients[0].x), transposed(coefficients[0].y), transposed(coefficients[1].x),
                     transposed(coefficients[1].y)};
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      mma<T>(sums[pair], left, transposed((&patch.rows[0].x)[pair]), transposed((&patch.rows[1].x)[pair]));
    }
  }

  __device__ __forceinline__ void write(const Side<T>& side, int adapter, const Strip& strip) const {
#pragma unroll
    for (int later = 0; later < 2; ++later) {
      const int slot = lane() / 8 * 4 + lane() / 4 % 2 + 2 * later;
      Eight values;
      for (int i = 0; i < 8; ++i) values[i] = sums[i / 2][2 * later + i % 2];
      if (strip.inside && slot < side.adapters.rank)
        store(side.partials.gradient_at(adapter, blockIdx.y, slot, strip.column), values);
    }
  }

  uint2 coefficients[2];
  float sums[4][4] = {};
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    forward_kernel(Matrix<T> x, Matrix<T> out, const __grid_constant__ Side<T> down) {
  follow_previous_kernel();
  __shared__ WarpSums<1> sums;
  const Strip strip(x.rows, out.cols);
  Patch next_gate = strip.fetch(x, strip.first_row, strip.end_row),
        next_up = strip.fetch(x, strip.first_row, strip.end_row, out.cols);
  const Patch basis = strip.basis(down, 0);
  uint32_t most = 0;
  for (int row = strip.first_row; row < strip.end_row; row += 16) {
    const Patch gate = next_gate, up = next_up;
    next_gate = strip.fetch(x, row + 16, strip.end_row);
    next_up = strip.fetch(x, row + 16, strip.end_row, out.cols);
    Patch activated;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      Eight values = unpack<T>(gate.rows[lower]);
      for (int i = 0; i < 8; ++i) values[i] = silu(values[i]).value * unpack<T>(up.rows[lower])[i];
      activated.rows[lower] = pack<T>(values);
    }
    strip.put(activated, out, row);
    if (down.largest != nullptr) most = larger_magnitudes(most, activated);
    project<T, 1>(down, strip, row, &activated, &basis, sums);
  }
  if (down.largest != nullptr) raise_largest(down.largest, fmaxf(unpack<T>(most).x, unpack<T>(most).y));
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    backward_kernel(Matrix<T> x, Matrix<T> d_out, const __grid_constant__ Side<T> down,
                    const __grid_constant__ Side<T> up) {
  follow_previous_kernel();
  __shared__ WarpSums<2> sums;
  const Strip strip(x.rows, d_out.cols);
  GradientSums<T> d_a, d_b[2];
  Patch next[3];
  const auto fetch = [&](int row) {
    for (int i = 0; i < 3; ++i) next[i] = strip.fetch(i < 2 ? x : d_out, row, strip.end_row, i == 1 ? d_out.cols : 0);
  };
  const auto fetch_coefficients = [&](int row) {
    d_a.fetch(down, 0, strip, row);
    for (int i = 0; i < 2; ++i) d_b[i].fetch(up, i, strip, row);
  };
  const Patch bases[2] = {strip.basis(up, 0), strip.basis(up, 1)};
  fetch(strip.first_row);
  fetch_coefficients(strip.first_row);
  uint32_t most = 0;
  for (int row = strip.first_row; row < strip.end_row; row += 16) {
    Patch patches[3] = {next[0], next[1], next[2]};  // gate, up and d_out, then d_gate, d_up and the activation
    fetch(row + 16);
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      Eight gate = unpack<T>(patches[0].rows[lower]), factor = unpack<T>(patches[1].rows[lower]);
      Eight gradient = unpack<T>(patches[2].rows[lower]);
      for (int i = 0; i < 8; ++i) {
        const Activated gated = silu(gate[i]);
        const float activated = gated.value * factor[i];
        gate[i] = gradient[i] * factor[i] * gated.slope;
        factor[i] = gradient[i] * gated.value;
        gradient[i] = activated;
      }
      patches[0].rows[lower] = pack<T>(gate);
      patches[1].rows[lower] = pack<T>(factor);
      patches[2].rows[lower] = pack<T>(gradient);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      strip.put(patches[i], x, row, i * d_out.cols);
      if (up.largest != nullptr) most = larger_magnitudes(most, patches[i]);
      d_b[i].add(patches[i]);
    }
    d_a.add(patches[2]);
    fetch_coefficients(row + 16);
    project<T, 2>(up, strip, row, patches, bases, sums);
  }
  d_a.write(down, 0, strip);
  for (int i = 0; i < 2; ++i) d_b[i].write(up, i, strip);
  if (up.largest != nullptr) raise_largest(up.largest, fmaxf(unpack<T>(most).x, unpack<T>(most).y));
}

}  // namespace

void run(const ops::AdaptedSwiGlu& op, DType dtype) {
  const ops::Project::Tiling tiling = op.down.strip_tiling();
  // With no sums over rows to keep, any number of row blocks will do.
  const dim3 blocks(tiling.column_blocks, ceil_div(op.down.x.rows, 128));
  with_type(dtype, [&]<class T>(T) {
    launch(forward_kernel<T>, blocks, kThreads, 0, op.activate.x, op.activate.out, op.down);
  });
  finish_projection(op.down, tiling, dtype);
}

void run(const ops::AdaptedSwiGluBackward& op, DType dtype) {
  const ops::Project::Tiling tiling = op.up.strip_tiling();
  with_type(dtype, [&]<class T>(T) {
    launch(backward_kernel<T>, dim3(tiling.column_blocks, tiling.row_blocks), kThreads, 0, op.activate.x,
           op.activate.d_out, op.down, op.up);
  });
  finish_projection(op.down, op.down.strip_tiling(), dtype);
  finish_projection(op.up, tiling, dtype);
}

}  // namespace floe::cuda

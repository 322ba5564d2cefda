// Adds up a quantised product's partial sums, with its adapters, bias and addend.

#include "kernels/cuda/low_rank.cuh"
#include "kernels/cuda/mma.cuh"

namespace floe::cuda {
namespace {

constexpr int kColumnThreads = 128;

__device__ __forceinline__ void add_scaled(float2& sum, float2 term, float factor = 1) {
  sum = {sum.x + factor * term.x, sum.y + factor * term.y};
}

template <class Pair, int kCount>
struct alignas(sizeof(Pair) * kCount < 16 ? sizeof(Pair) * kCount : 16) Run {
  template <class T>
  static __device__ __forceinline__ Run at(const T* from, bool present = true) {
    return present ? *reinterpret_cast<const Run*>(from) : Run{};
  }
  Pair pairs[kCount];
};

// On a multiprocessor. A T4's has too few threads for as many as the others take.
constexpr int blocks_at_once(int pairs) {
  if (kArchitecture < 80 || pairs == 2) return 4;
  return pairs == 1 ? 8 : 6;
}

// A block takes one token, and a thread kPairs pairs of its columns, kTerms chunks at a time. One more warp adds up the
// adapters' low-rank values.
template <class T, int kPairs, int kTerms>
__global__ void __launch_bounds__(kColumnThreads + 32, blocks_at_once(kPairs))
    add_partials_kernel(Matrix<T> partials, const __grid_constant__ Adapters<T> b, float scale, const T* bias,
                        Matrix<T> addend, Matrix<T> out) {
  using Packed = Run<uint32_t, kPairs>;
  using Sums = Run<float2, kPairs>;
  constexpr int kHeldRanks = kPairs == 1 ? 16 : 8;
  release_next_kernel();
  const int token = blockIdx.y, column = 2 * kPairs * (blockIdx.x * kColumnThreads + threadIdx.x);
  const bool inside = threadIdx.x < kColumnThreads && column < out.cols;
  int own = inside ? b.count - 1 : -1;
  while (own >= 0 && (column < b.parts[own].column || column >= b.parts[own].column + b.parts[own].basis.cols)) --own;
  const int ranks = own >= 0 ? b.rank : 0;
  Packed basis[kHeldRanks];
  const auto fetch_basis = [&](int first) {
#pragma unroll
    for (int i = 0; i < kHeldRanks; ++i) {
      if (first + i < ranks) basis[i] = Packed::at(b.parts[own].basis.at(first + i, column - b.parts[own].column));
    }
  };
  if (kPairs == 1) fetch_basis(0);
  const Packed shift = Packed::at(bias + column, inside && bias != nullptr);
  await_previous_kernel();

  const auto total_of = [&](int first_column) {
    Sums sum{};
    for (int first = token; first < partials.rows; first += kTerms * out.rows) {
      Packed terms[kTerms];
#pragma unroll
      for (int i = 0; i < kTerms; ++i) {
        const int row = first + i * out.rows;
        terms[i] = Packed::at(partials.at(row, first_column), row < partials.rows);
      }
#pragma unroll
      for (int i = 0; i < kTerms * kPairs; ++i)
        add_scaled(sum.pairs[i % kPairs], unpack<T>(terms[i / kPairs].pairs[i % kPairs]));
    }
    return sum;
  };
  Packed result = Packed::at(addend.at(token, column), inside && addend);
  Sums sum = inside ? total_of(column) : Sums{};
  auto* low_rank = reinterpret_cast<float*>(shared_memory);
  for (int slot = 2 * kPairs * lane(); slot < partials.cols - out.cols && threadIdx.x >= kColumnThreads;
       slot += 64 * kPairs)
    *reinterpret_cast<Sums*>(low_rank + slot) = total_of(out.cols + slot);
  if (kPairs > 1) fetch_basis(0);
  __syncthreads();
  for (int first = 0; first < ranks; fetch_basis(first += kHeldRanks)) {
#pragma unroll
    for (int i = 0; i < kHeldRanks; ++i) {
      if (first + i >= ranks) continue;
      const float coefficient = scale * low_rank[b.parts[own].slot + first + i];
      for (int j = 0; j < kPairs; ++j) add_scaled(sum.pairs[j], unpack<T>(basis[i].pairs[j]), coefficient);
    }
  }
#pragma unroll
  for (int j = 0; j < kPairs; ++j) {
    add_scaled(sum.pairs[j], unpack<T>(shift.pairs[j]));
    add_scaled(sum.pairs[j], unpack<T>(result.pairs[j]));
    result.pairs[j] = pack<T>(sum.pairs[j].x, sum.pairs[j].y);
  }
  if (inside) *reinterpret_cast<Packed*>(out.at(token, column)) = result;
}

}  // namespace

void add_partial_sums(const ops::QuantMatmul& op, DType dtype) {
  constexpr int kFewChunks = 5;
  // With many rows, narrow blocks would take several waves.
  const int pairs = op.x.rows <= 8 ? 1 : op.tiling().chunks <= kFewChunks ? 4 : 2;
  with_type(dtype, [&]<class T>(T) {
    const auto kernel = pairs == 1   ? add_partials_kernel<T, 1, 16>
                        : pairs == 2 ? add_partials_kernel<T, 2, 16>
                                     : add_partials_kernel<T, 4, kFewChunks>;
    launch(beside_decoding(kernel), dim3(ceil_div(op.out.cols, 2 * pairs * kColumnThreads), op.x.rows),
           kColumnThreads + 32, op.a.rows * sizeof(float), op.workspace, op.b, op.scale, op.bias.row<T>(), op.addend,
           op.out);
  });
}

}  // namespace floe::cuda

// The product of a few rows with quantised matrices. It is bound by memory, and so short that it must get ready while
// the kernels before it still run. This makes partial sums, of the adapters' A as of any other matrix, and
// quant_sums.cu adds them up.

#include "kernels/cuda/frozen.cuh"
#include "kernels/cuda/mma.cuh"

namespace floe::cuda {
namespace {

using Tiling = ops::QuantMatmul::Tiling;
constexpr int kStep = ops::QuantMatmul::kDepthStep, kThreads = 32 * Tiling::kWarps;

// A block goes through its chunk in stretches, each with as much of x and of the scales as shared memory holds:
//   pairs     [256, 32] a byte's two 4-bit values; each lane has a copy in its own bank
//   weights   [4, thread] the next step's, from Ampere on, in pieces of 16 bytes that only their thread touches
//   x         [token, x_pitch()]
//   scales    [warp, scale, kScalePitch] at 16 bits
struct Layout {
  static constexpr int kPairBytes = 256 * 32 * 4, kWeightBytes = 4 * kThreads * 16;
  static constexpr int kScalePitch = Tiling::kFourBitRows + 4, kMostScales = 24;

  // With 16 spare bytes after each 128, and tokens 32 bytes apart among the banks, lanes meet in none.
  static __host__ __device__ int x_offset(int column) { return 2 * column + column / 64 * 16; }
  __host__ __device__ int x_pitch() const { return (x_offset(stretch) + 95) / 128 * 128 + 32; }
  __host__ __device__ int x_of(int token) const { return x_start + token * x_pitch(); }
  __host__ __device__ int scales_of(int warp) const {
    return x_of(tokens) + warp * (stretch >> scale_shift) * kScalePitch * 2;
  }
  int bytes() const { return scales_of(Tiling::kWarps); }

  int chunk = 0, stretch = 0;  // columns
  int tokens = 0, x_start = 0, scale_shift = 6;
  const QuantTables* tables = nullptr;  // of the 4-bit matrices, which share their values
};

// Memory serves runs of a row far faster than the pieces that a step takes, so these bring the next steps' into the
// cache as well: more of them where the cache is large.
#if FLOE_ARCHITECTURE >= 89
#define FLOE_AHEAD ".L2::256B"
#elif FLOE_ARCHITECTURE >= 75
#define FLOE_AHEAD ".L2::128B"
#else
#define FLOE_AHEAD ""
#endif
__device__ __forceinline__ uint4 load_reading_ahead(const void* at) {
  uint4 v;
  asm volatile("ld.global" FLOE_AHEAD ".v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(at));
  return v;
}
[[maybe_unused]] __device__ __forceinline__ void copy_reading_ahead(uint32_t to, const void* from) {
#if FLOE_ARCHITECTURE >= 80
  asm volatile("cp.async.cg.shared.global" FLOE_AHEAD " [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
#endif
}
#undef FLOE_AHEAD

// Unlike __syncthreads(), for warps that come by different instructions, as those of different formats do.
__device__ __forceinline__ void meet_other_warps() { asm volatile("barrier.sync 0;" ::: "memory"); }

// Weights are the left operand, a band of 16 or 32 rows to a warp, and up to 8 * kGroups tokens the right one. A
// product does not care in which order the depth comes, so in each step a lane takes 32 neighbouring values of both.
template <class T, int kBits, int kGroups>
class BandProduct {
 public:
  __device__ __forceinline__ BandProduct(const Frozen& matrix, int band, const Layout& layout)
      : matrix_(matrix), layout_(layout), top_(band * kRows) {}

  // A warp whose band is beyond the matrix only helps to stage.
  __device__ __forceinline__ void run(Matrix<T> x, Matrix<float> partials) {
    const int first = blockIdx.x * layout_.chunk, end = min(x.cols, first + layout_.chunk);
    const int row = min(top_ + lane() / 4 * kOwnRows, matrix_.rows - kOwnRows);
    const bool works = top_ < matrix_.rows;
    codes_ = Weights::codes_at(matrix_, row, first + lane() % 4 * 32);
    steps_ = works ? (end - first) / kStep : 0;
#pragma unroll
    for (int i = 0; i < (kBits == 8 ? kOwnRows : 0); ++i) weights_[i].fetch_scale(matrix_, row + i, first);
    const uint32_t pair = pair_of_thread();
    int step = 0;
#pragma unroll 1
    for (int start = first; start < end; start += layout_.stretch) {
      const int stop = min(end, start + layout_.stretch);
      if (start > first) meet_other_warps();
      if constexpr (kBits == 4) stage_scales(start, stop);
      // Only now, and only one step's: whatever else needs memory waits behind them, the kernels before included.
      if (start == first) {
        copy_weights(0);
        put_pair(pair);
      }
      await_previous_kernel();
      release_next_kernel();
      stage_x(x, start, stop);
#pragma unroll 1
      for (int column = start; column < stop && works; column += kStep) {
        take_weights(step++);
        multiply_step(column - start);
      }
    }
    if (top_ + lane() / 4 * kOwnRows < matrix_.rows) write_sums(partials, row, x.rows);
  }

 private:
  using Weights = Coded<T, kBits, 4>;
  static constexpr int kRows = kBits == 4 ? Tiling::kFourBitRows : Tiling::kOtherRows;
  static constexpr int kOwnRows = kRows / 8;  // a lane's, which are neighbours
  static constexpr int kRowPieces = Weights::kWords / 4, kPieces = kOwnRows * kRowPieces;
  static constexpr bool kCopiesAhead = kArchitecture >= 80 && kBits < 16;

  __device__ __forceinline__ uint16_t* scales_at(int index) const {
    return reinterpret_cast<uint16_t*>(shared_memory + layout_.scales_of(warp())) + index * Layout::kScalePitch;
  }
  __device__ __forceinline__ const uint8_t* source_of(int step, int piece) const {
    return codes_ + piece / kRowPieces * (matrix_.cols / 8 * kBits) + step * (kStep / 8 * kBits) +
           piece % kRowPieces * 16;
  }
  static __device__ __forceinline__ uint32_t place_of(int piece) {
    return shared_base() + Layout::kPairBytes + (piece * kThreads + threadIdx.x) * 16;
  }

  __device__ __forceinline__ void copy_weights(int step) const {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      if (kCopiesAhead && step < steps_) copy_reading_ahead(place_of(piece), source_of(step, piece));
    }
    commit_copies();
  }

  __device__ __forceinline__ void take_weights(int step) {
    await_copies<0>();
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const uint4 raw = kCopiesAhead ? get_shared(place_of(piece)) : load_reading_ahead(source_of(step, piece));
      for (int i = 0; i < 4; ++i) weights_[piece / kRowPieces].words.at[piece % kRowPieces * 4 + i] = (&raw.x)[i];
    }
    copy_weights(step + 1);
  }

  // 4-bit codes are looked up a byte at a time and scaled at 16 bits, as in bitsandbytes' own kernel for one row.
  __device__ __forceinline__ uint32_t pair_of_thread() const {
    const QuantTables* tables = layout_.tables;
    return tables == nullptr ? 0 : pack<T>(tables->values[threadIdx.x / 32], tables->values[threadIdx.x / 2 % 16]);
  }
  static __device__ __forceinline__ void put_pair(uint32_t pair) {
    for (int i = 0; i < 4; ++i)
      put_shared(shared_base() + threadIdx.x * 64 + (i + lane() / 2) % 4 * 16, {pair, pair, pair, pair});
  }

  // A lane takes every eighth scale of eight rows, and asks for all before it decodes any.
  __device__ __forceinline__ void stage_scales(int start, int stop) const {
    constexpr int kBatches = Layout::kMostScales / 8;
    const int row = min(top_ + lane() / 8 * 8, matrix_.rows - 8);
    const auto column_of = [&](int batch) { return start + ((8 * batch + lane() % 8) << layout_.scale_shift); };
    prefetch(matrix_.tables->scales + 8 * lane());
    Weights scales[kBatches][8];
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      if (column_of(batch) >= stop) continue;
#pragma unroll
      for (int i = 0; i < 8; ++i) scales[batch][i].fetch_scale(matrix_, row + i, column_of(batch));
    }
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      if (column_of(batch) >= stop) continue;
      Eight values;
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = scales[batch][i].block_scale(*matrix_.tables);
      const uint4 packed = pack<T>(values);
      auto* to = reinterpret_cast<uint2*>(scales_at(8 * batch + lane() % 8) + lane() / 8 * 8);
      to[0] = {packed.x, packed.y};
      to[1] = {packed.z, packed.w};
    }
  }

  __device__ __forceinline__ void stage_x(Matrix<T> x, int start, int stop) const {
    constexpr int kRowThreads = kGroups == 1 ? 256 : 32;
#pragma unroll 1
    for (int token = threadIdx.x / kRowThreads; token < x.rows; token += kThreads / kRowThreads) {
#pragma unroll 1
      for (int column = threadIdx.x % kRowThreads * 8; start + column < stop; column += 8 * kRowThreads)
        copy_to_shared(shared_base() + layout_.x_of(token) + Layout::x_offset(column), x.at(token, start + column));
    }
    commit_copies();
    await_copies<0>();
    meet_other_warps();
  }

  __device__ __forceinline__ uint4 operand(const Weights& coded, uint32_t scale, int eight) const {
    if constexpr (kBits == 16) {
      const uint32_t* at = coded.words.at + 4 * eight;
      return {at[0], at[1], at[2], at[3]};
    } else if constexpr (kBits == 8) {
      return pack<T>(coded.decode(*matrix_.tables, eight));
    } else {
      const auto scaled = [&](int byte) {
        using Pair = std::conditional_t<std::is_same_v<T, half>, half2, __nv_bfloat162>;
        uint32_t pair;  // the compiler would take one more instruction over the address
        asm volatile("{ .reg .b32 at; mad.lo.u32 at, %1, 128, %2; ld.shared.b32 %0, [at]; }"
                     : "=r"(pair)
                     : "r"(__byte_perm(coded.words.at[eight], 0, 0x4440 + byte)), "r"(own_pairs_));
        const Pair product = __hmul2(reinterpret_cast<const Pair&>(pair), reinterpret_cast<const Pair&>(scale));
        return reinterpret_cast<const uint32_t&>(product);
      };
      return {scaled(0), scaled(1), scaled(2), scaled(3)};
    }
  }

  // `column` is within the stretch.
  __device__ __forceinline__ void multiply_step(int column) {
    uint32_t scales[kOwnRows] = {};
    const int own = column + lane() % 4 * 32;
    const uint2 four =
        kBits == 4 ? reinterpret_cast<const uint2*>(scales_at(own >> layout_.scale_shift))[lane() / 4] : uint2{};
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      scales[i] = __byte_perm(i < 2 ? four.x : four.y, 0, i % 2 == 0 ? 0x1010 : 0x3232);
    }
#pragma unroll
    for (int eight = 0; eight < 4; ++eight) {
      uint4 w[kOwnRows];
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) w[i] = operand(weights_[i], scales[i], eight);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const int token = min(8 * group + lane() / 4, layout_.tokens - 1);
        const uint4 tokens = load_raw(shared_memory + layout_.x_of(token) + Layout::x_offset(own) + 16 * eight);
#pragma unroll
        for (int tile = 0; tile < kOwnRows / 2; ++tile) {
          const uint4 &upper = w[2 * tile], &lower = w[2 * tile + 1];
          mma<T>(sums_[tile][group], {upper.x, lower.x, upper.y, lower.y}, tokens.x, tokens.y);
          mma<T>(sums_[tile][group], {upper.z, lower.z, upper.w, lower.w}, tokens.z, tokens.w);
        }
      }
    }
  }

  __device__ __forceinline__ void write_sums(Matrix<float> partials, int row, int tokens) const {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int token = i / 2 * 8 + lane() % 4 * 2 + i % 2;
      if (token >= tokens) continue;
      const float *first = sums_[0][i / 2] + i % 2, *last = sums_[kOwnRows / 2 - 1][i / 2] + i % 2;
      float* to = partials.at(blockIdx.x * tokens + token, matrix_.first_row + row);
      if constexpr (kOwnRows == 4) {
        *reinterpret_cast<float4*>(to) = {first[0], first[2], last[0], last[2]};
      } else {
        *reinterpret_cast<float2*>(to) = {first[0], first[2]};
      }
    }
  }

  const Frozen& matrix_;
  const Layout& layout_;
  int top_, steps_;
  uint32_t own_pairs_ = __shfl_sync(kWholeWarp, shared_base() + 4 * lane(), lane());
  const uint8_t* codes_;
  Weights weights_[kOwnRows];
  float sums_[kOwnRows / 2][kGroups][4] = {};
};

__device__ __forceinline__ int bands_of(const Frozen& matrix) {
  return matrix.bits == 4 ? (matrix.rows + Tiling::kFourBitRows - 1) / Tiling::kFourBitRows
                          : (matrix.rows + Tiling::kOtherRows - 1) / Tiling::kOtherRows;
}

// The registers allow one block on a multiprocessor, and beside it the small kernels that run while it gets ready.
template <class T, int kGroups>
__global__ void __maxnreg__(kGroups == 1 ? 88 : 112)
    partial_sums_kernel(const __grid_constant__ FrozenStack stack, const __grid_constant__ Layout layout, Matrix<T> x,
                        Matrix<float> partials) {
  int part = 0, band = blockIdx.y * Tiling::kWarps + __shfl_sync(kWholeWarp, warp(), 0);
  while (part + 1 < stack.count && band >= bands_of(stack.parts[part])) band -= bands_of(stack.parts[part++]);
  with_bits(stack.parts[part],
            [&](auto bits) { BandProduct<T, bits.value, kGroups>(stack.parts[part], band, layout).run(x, partials); });
}

Layout layout_of(const ops::QuantMatmul& op, const FrozenStack& stack) {
  const int architecture = kernel_architecture();
  const int most_bytes = (architecture == 90 ? 226 : architecture >= 80 ? 99 : architecture >= 70 ? 64 : 48) * 1024;
  Layout layout{.chunk = static_cast<int>(op.tiling().chunk_columns),
                .tokens = static_cast<int>(op.x.rows),
                .x_start = Layout::kPairBytes + (architecture >= 80 ? Layout::kWeightBytes : 0)};
  const QuantMatrix* four_bit = nullptr;
  for (const QuantMatrix& matrix : op.matrices) {
    if (!matrix.format.four_bit()) continue;
    FLOE_CHECK(matrix.format.block >= 32 && (four_bit == nullptr || four_bit->format.quant == matrix.format.quant));
    four_bit = &matrix;
    const Frozen& part = stack.parts[&matrix - op.matrices.data()];
    layout.tables = part.tables;
    layout.scale_shift = std::min(layout.scale_shift, part.block_shift);
  }
  for (int stretches = 1;; ++stretches) {
    layout.stretch = round_up(ceil_div(layout.chunk, stretches), kStep);
    if (layout.bytes() <= most_bytes && layout.stretch >> layout.scale_shift <= Layout::kMostScales) return layout;
  }
}

}  // namespace

void run(const ops::QuantMatmul& op, DType dtype) {
  FrozenStack stack(op.matrices);
  if (op.a.rows > 0) stack.add({{}, op.a.rows, op.a.cols, op.a});
  const Tiling tiling = op.tiling();
  const Layout layout = layout_of(op, stack);
  with_type(dtype, [&]<class T>(T) {
    constexpr int kMostGroups = ops::QuantMatmul::kMaxRows / 8;
    launch(beside_decoding(op.x.rows <= 8 ? partial_sums_kernel<T, 1> : partial_sums_kernel<T, kMostGroups>),
           dim3(tiling.chunks, tiling.row_blocks), kThreads, layout.bytes(), stack, layout, op.x, op.workspace);
  });
  add_partial_sums(op, dtype);
}

}  // namespace floe::cuda

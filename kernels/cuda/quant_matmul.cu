// The product of a few rows with quantised matrices. It is bound by memory, and so short that it must get ready while
// the kernels before it still run. This makes partial sums, of the adapters' A as of any other matrix, and
// quant_sums.cu adds them up. quant_rows.cu takes the products that need none.

#include "kernels/cuda/band_scales.cuh"
#include "kernels/cuda/hopper.cuh"
#include "kernels/cuda/quant_operands.cuh"

namespace floe::cuda {
namespace {

using Tiling = ops::QuantMatmul::Tiling;
constexpr int kStep = ops::QuantMatmul::kDepthStep, kThreads = 32 * Tiling::kWarps;

// A block goes through its chunk in stretches, each with as much of x and of the scales as shared memory holds:
//   pairs     the PairTable
//   weights   [warp, 4, lane] the next step's, from Ampere on, in pieces of 16 bytes that only their thread touches
//   x         [token, x_pitch], or a Tile for more than 8 tokens on Hopper
//   scales    [warp, scale, kScalePitch] at 16 bits
struct Layout {
  static constexpr int kPairBytes = PairTable<half>::kBytes, kWarpWeightBytes = 4 * 32 * 16;
  static constexpr int kScalePitch = BandScales<half>::kPitch, kMostScales = BandScales<half>::kMost;

  __host__ __device__ int x_of(int token) const { return x_start + token * x_pitch; }
  __host__ __device__ int scales_of(int warp) const {
    return x_of(tokens) + warp * (stretch >> scale_shift) * kScalePitch * 2;
  }
  int bytes() const { return scales_of(Tiling::kWarps); }

  int chunk = 0, stretch = 0;  // columns
  int tokens = 0, x_start = 0, x_pitch = 0, scale_shift = 6;
  int first_bands[ops::kMaxStacked + 2] = {};  // of each matrix, then their count
  const QuantTables* tables = nullptr;         // of the 4-bit matrices, which share their values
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

// Weights are the left operand, a band of 16 or 32 rows to a warp, and up to 8 * kGroups tokens the right one.
template <class T, int kBits, int kGroups>
class BandProduct {
 public:
  __device__ __forceinline__ BandProduct(const Frozen& matrix, int band, const Layout& layout)
      : matrix_(matrix), layout_(layout), top_(band * kRows) {}

  // Four warps whose bands are beyond the matrix only help to stage.
  __device__ __forceinline__ void run(Matrix<T> x, Matrix<T> partials) {
    const int first = blockIdx.x * layout_.chunk, end = min(x.cols, first + layout_.chunk);
    const int row = min(top_ + lane() / 4 * kOwnRows, matrix_.rows - kOwnRows);
    const bool works = top_ / (4 * kRows) * (4 * kRows) < matrix_.rows;
    codes_ = Weights::codes_at(matrix_, row, first + lane() % 4 * 32);
#pragma unroll
    for (int i = 0; i < (kBits == 8 ? kOwnRows : 0); ++i) weights_[i].fetch_scale(matrix_, row + i, first);
    const uint32_t pair = table_.pair_of_thread(layout_.tables);
    int step = 0;
#pragma unroll 1
    for (int start = first; start < end; start += layout_.stretch) {
      const int stop = min(end, start + layout_.stretch);
      if (start > first) meet_other_warps();
      if constexpr (kBits == 4) stage_scales(start, stop);
      steps_ = works ? (stop - first) / kStep : 0;
      // Only now, and only one step's: whatever else needs memory waits behind them, the kernels before included.
      copy_weights(step);
      if (start == first) table_.put(pair);
      await_previous_kernel();
      release_next_kernel();
      kTiled ? stage_tile(x, start, stop) : stage_x(x, start, stop);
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
  static constexpr bool kTiled = kArchitecture == 90 && kGroups > 1;

  __device__ __forceinline__ uint16_t* scales_at(int index) const {
    return reinterpret_cast<uint16_t*>(shared_memory + layout_.scales_of(warp())) + index * Layout::kScalePitch;
  }
  __device__ __forceinline__ const uint8_t* source_of(int step, int piece) const {
    return codes_ + piece / kRowPieces * (matrix_.cols / 8 * kBits) + step * (kStep / 8 * kBits) +
           piece % kRowPieces * 16;
  }
  static __device__ __forceinline__ int weights_start() {
    return Layout::kPairBytes + warp() * Layout::kWarpWeightBytes;
  }
  static __device__ __forceinline__ uint32_t place_of(int piece) {
    return shared_base() + weights_start() + (32 * piece + lane()) * 16;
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

  // Between stretches, the warp's place for weights is free.
  __device__ __forceinline__ void stage_scales(int start, int stop) const {
    float* room = reinterpret_cast<float*>(shared_memory + weights_start());
    const int shift = layout_.scale_shift;
    const BandScales<T> scales{matrix_, top_, start, (stop - start) >> shift, shift, scales_at(0)};
    scales.stage(kCopiesAhead ? room : nullptr);
  }

  __device__ __forceinline__ void stage_x(Matrix<T> x, int start, int stop) const {
    constexpr int kRowThreads = kGroups == 1 ? 256 : 32;
#pragma unroll 1
    for (int token = threadIdx.x / kRowThreads; token < x.rows; token += kThreads / kRowThreads) {
#pragma unroll 1
      for (int column = threadIdx.x % kRowThreads * 8; start + column < stop; column += 8 * kRowThreads)
        copy_to_shared(shared_base() + layout_.x_of(token) + token_offset(column), x.at(token, start + column));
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
      return table_.decode(coded.words.at[eight], scale);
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
      kTiled ? multiply_tile(w, column, eight) : multiply(w, column, eight);
    }
  }

  // The tensor cores read x themselves, so it is stored in the order that the lanes take the depth: a thread turns
  // 4 x 4 pairs.
  __device__ __forceinline__ void stage_tile(Matrix<T> x, int start, int stop) const {
    const int token = warp() % 4 * 8 + lane() / 16 * 4 + lane() / 2 % 4;
    const int eight = lane() / 8 % 2 * 2 + lane() % 2;  // so that each eight lanes write to all the banks
#pragma unroll 1
    for (int column = warp() / 4 * kStep; start + column < stop && token < x.rows; column += 4 * kStep) {
      uint4 of_lane[4];
      for (int i = 0; i < 4; ++i) of_lane[i] = load_raw(x.at(token, start + column + 32 * i + 8 * eight));
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const auto word = [&](int i) { return (&of_lane[i].x)[pair]; };
        x_tile().put(token, column + 32 * eight + 8 * pair, {word(0), word(1), word(2), word(3)});
      }
    }
#if FLOE_ARCHITECTURE == 90
    publish_shared();
#endif
    meet_other_warps();
  }

  __device__ __forceinline__ void multiply_tile(const uint4 (&w)[kOwnRows], int column, int eight) {
#if FLOE_ARCHITECTURE == 90
    const uint64_t step = describe_tile(x_tile().address + column * (x_tile().kPanelBytes / 64), 16);
    pin(sums_);
    start_products();
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int side = i / (kOwnRows / 2), tile = i % (kOwnRows / 2);
      const uint32_t *upper = &w[2 * tile].x + 2 * side, *lower = &w[2 * tile + 1].x + 2 * side;
      if constexpr (kTiled)
        wgmma<T, true, false>(sums_[tile], uint4{upper[0], lower[0], upper[1], lower[1]},
                              step + ((eight / 2 * x_tile().kPanelBytes + eight % 2 * 64 + side * 32) >> 4));
    }
    commit_products();
    await_products<0>();
    pin(sums_);
#endif
  }

  __device__ __forceinline__ Tile<8 * kGroups> x_tile() const { return {shared_base() + layout_.x_start}; }

  __device__ __forceinline__ void multiply(const uint4 (&w)[kOwnRows], int column, int eight) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int token = min(8 * group + lane() / 4, layout_.tokens - 1);
      const uint4 x =
          load_raw(shared_memory + layout_.x_of(token) + token_offset(column + lane() % 4 * 32) + 16 * eight);
#pragma unroll
      for (int tile = 0; tile < kOwnRows / 2; ++tile)
        multiply_eights<T>(sums_[tile] + 4 * group, w[2 * tile], w[2 * tile + 1], x);
    }
  }

  __device__ __forceinline__ void write_sums(Matrix<T> partials, int row, int tokens) const {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int token = i / 2 * 8 + lane() % 4 * 2 + i % 2;
      if (token >= tokens) continue;
      const float *first = sums_[0] + i / 2 * 4 + i % 2, *last = sums_[kOwnRows / 2 - 1] + i / 2 * 4 + i % 2;
      T* to = partials.at(blockIdx.x * tokens + token, matrix_.first_row + row);
      if constexpr (kOwnRows == 4) {
        *reinterpret_cast<uint2*>(to) = {pack<T>(first[0], first[2]), pack<T>(last[0], last[2])};
      } else {
        *reinterpret_cast<uint32_t*>(to) = pack<T>(first[0], first[2]);
      }
    }
  }

  const Frozen& matrix_;
  const Layout& layout_;
  int top_, steps_;  // the steps until the stretch ends
  const PairTable<T> table_;
  const uint8_t* codes_;
  Weights weights_[kOwnRows];
  float sums_[kOwnRows / 2][4 * kGroups] = {};
};

// The registers allow one block on a multiprocessor, and beside it the small kernels that run while it gets ready.
template <class T, int kGroups>
__global__ void __maxnreg__(kGroups == 1 ? 88 : 112)
    partial_sums_kernel(const __grid_constant__ FrozenStack stack, const __grid_constant__ Layout layout, Matrix<T> x,
                        Matrix<T> partials) {
  int part = 0, band = blockIdx.y * Tiling::kWarps + __shfl_sync(kWholeWarp, warp(), 0);
  while (part + 1 < stack.count && band >= layout.first_bands[part + 1]) ++part;
  band -= layout.first_bands[part];
  with_bits(stack.parts[part],
            [&](auto bits) { BandProduct<T, bits.value, kGroups>(stack.parts[part], band, layout).run(x, partials); });
}

Layout layout_of(const ops::QuantMatmul& op, const FrozenStack& stack) {
  const int architecture = kernel_architecture();
  const int most_bytes = (architecture == 90 ? 226 : architecture >= 80 ? 99 : architecture >= 70 ? 64 : 48) * 1024;
  const bool tiled = architecture == 90 && op.x.rows > 8;
  Layout layout{.chunk = static_cast<int>(op.tiling().chunk_columns),
                .tokens = static_cast<int>(tiled ? ops::QuantMatmul::kRowsAtOnce : op.x.rows),
                .x_start = Layout::kPairBytes + (architecture >= 80 ? Tiling::kWarps * Layout::kWarpWeightBytes : 0)};
  for (int i = 0; i < stack.count; ++i)
    layout.first_bands[i + 1] = layout.first_bands[i] + Tiling::bands(stack.parts[i].rows, stack.parts[i].bits == 4);
  const QuantMatrix* four_bit = nullptr;
  for (const QuantMatrix& matrix : op.matrices) {
    if (!matrix.format.four_bit()) continue;
    FLOE_CHECK(matrix.format.block >= 32 && matrix.format.scale_group >= Layout::kMostScales);
    FLOE_CHECK(four_bit == nullptr || four_bit->format.quant == matrix.format.quant);
    four_bit = &matrix;
    const Frozen& part = stack.parts[&matrix - op.matrices.data()];
    layout.tables = part.tables;
    layout.scale_shift = std::min(layout.scale_shift, part.block_shift);
  }
  for (int stretches = 1;; ++stretches) {
    layout.stretch = round_up(ceil_div(layout.chunk, stretches), kStep);
    layout.x_pitch = tiled ? 2 * layout.stretch : token_pitch(layout.stretch);
    if (layout.bytes() <= most_bytes && layout.stretch >> layout.scale_shift <= Layout::kMostScales) return layout;
  }
}

void multiply_at_once(const ops::QuantMatmul& op, DType dtype) {
  if (multiply_whole_rows(op, dtype)) return;
  FrozenStack stack(op.matrices);
  if (op.a.rows > 0) stack.add({{}, op.a.rows, op.a.cols, op.a});
  const Tiling tiling = op.tiling();
  const Layout layout = layout_of(op, stack);
  with_type(dtype, [&]<class T>(T) {
    constexpr int kMostGroups = ops::QuantMatmul::kRowsAtOnce / 8;
    launch(beside_decoding(op.x.rows <= 8 ? partial_sums_kernel<T, 1> : partial_sums_kernel<T, kMostGroups>),
           dim3(tiling.chunks, tiling.row_blocks), kThreads, layout.bytes(), stack, layout, op.x, op.workspace);
  });
  add_partial_sums(op, dtype);
}

}  // namespace

void run(const ops::QuantMatmul& op, DType dtype) {
  for (int64_t first = 0; first < op.x.rows; first += ops::QuantMatmul::kRowsAtOnce) {
    const int64_t count = std::min(op.x.rows - first, ops::QuantMatmul::kRowsAtOnce);
    ops::QuantMatmul part = op;
    for (Tensor* rows : {&part.x, &part.out, &part.addend}) {
      if (*rows) *rows = rows->row_range(first, count);
    }
    part.workspace.rows = op.tiling().chunks * count;
    multiply_at_once(part, dtype);
  }
}

}  // namespace floe::cuda

#pragma once

// The pieces of a linear layer over frozen weights, with low-rank adapters.

#include <algorithm>
#include <array>
#include <span>

#include "kernels/ops/rows.h"
#include "kernels/quant.h"

namespace floe::ops {

// Projections that read the same input are stacked and multiplied at once: q, k and v at most.
constexpr int kMaxStacked = 3;

// Quantises `source`, of any floating-point type, into rows first_row... of `matrix`. 4-bit scales go unpacked to
// `scales`, which covers the whole matrix.
struct Quantize {
  Tensor source;
  QuantMatrix matrix;
  int64_t first_row = 0;
  Tensor scales;
};

// Double quantisation: fills the matrix's scales, group scales and scale offset.
struct PackScales {
  Tensor scales;  // F32 [1, blocks]
  QuantMatrix matrix;
};

// One adapter's place in a wide matrix (columns column...column + basis.cols) and in a narrow, low-rank one (columns
// slot...slot + basis.rows). The basis is A, or B transposed. The adapters of one op have the same rank.
struct LowRank {
  Tensor basis;     // [rank, width]
  Tensor gradient;  // F32, like the basis
  int64_t column = 0, slot = 0;
  uint32_t dropout_key = 0;
};

class LowRanks {
 public:
  void add(const LowRank& adapter) { items_.at(count_++) = adapter; }
  int64_t size() const { return count_; }
  bool empty() const { return count_ == 0; }
  int64_t rank() const { return items_[0].basis.rows; }
  int64_t slots() const { return size() * rank(); }
  const LowRank& operator[](int64_t index) const { return items_.at(index); }
  const LowRank* begin() const { return items_.data(); }
  const LowRank* end() const { return items_.data() + count_; }

 private:
  std::array<LowRank, kMaxStacked> items_;
  int64_t count_ = 0;
};

// Masks the wide matrix, without rescaling it.
struct Dropout {
  Tensor token_keys;  // I32 [1, tokens]; absent for no dropout
  uint32_t threshold = 0;
};

// Writes adapters beside the stacked matrices W [n, k], so that one product does both:
//   forward   out = [W | B]   [n, k + slots]
//   backward  out = [W ; A]   [n + slots, k]
struct Fold {
  Tensor out;
  LowRanks adapters;
  bool backward = false;

  int64_t rows() const { return out.rows - (backward ? adapters.slots() : 0); }
  int64_t depth() const { return out.cols - (backward ? 0 : adapters.slots()); }
};

// Writes W too, at the compute type.
struct Dequantize {
  std::span<const QuantMatrix> matrices;
  Fold fold;
};

// out = x w' + bias + addend, or with w as it is if `backward`.
struct Matmul {
  Tensor x, w;
  Tensor out;  // the compute type or F32
  bool backward = false;
  Tensor bias;    // [1, out.cols], optional
  Tensor addend;  // optional; may be out

  // On Hopper, Floe's own kernel takes a deep product whose tiles keep all its blocks busy.
  struct DeepTile {
    static constexpr int kColumns = 256, kFewestRows = 184, kMostRows = 208, kRowStep = 8;
  };
  int64_t deep_tile_rows(int64_t blocks) const;  // 0 if cuBLASLt is as fast
};

// out = x W' + (scale * x a') B' + bias + addend, straight from the quantised matrices, for the few rows of a
// generation step. A GPU reads all but x and the addend while earlier ops still run, so an upload must come between
// this op and one that writes those.
struct QuantMatmul {
  static constexpr int64_t kRowsAtOnce = 32;  // for one read of the matrices
  static constexpr int64_t kDepthStep = 128;  // must divide x.cols
  Tensor x;
  std::span<const QuantMatrix> matrices;
  Tensor out, bias, addend;
  Tensor a;  // [slots, x.cols]: every adapter's A
  LowRanks b;
  float scale = 1;
  Tensor workspace;  // [chunks * rows at once, out.cols + slots], of the compute type

  // Each warp of a GPU block takes a band of a matrix's rows over a chunk of the depth, and writes partial sums.
  struct Tiling {
    static constexpr int kWarps = 16, kFourBitRows = 32, kOtherRows = 16;
    // Four warps multiply together, so they share a matrix.
    static int64_t bands(int64_t rows, bool four_bit) {
      return round_up(ceil_div(rows, four_bit ? kFourBitRows : kOtherRows), 4);
    }
    int64_t chunks, chunk_columns, row_blocks;
  };
  Tiling tiling() const;
  Tensor take_workspace(Arena& arena) const {
    return arena.take(x.dtype, tiling().chunks * std::min(x.rows, kRowsAtOnce), out.cols + a.rows);
  }
};

// Both low-rank products of a wide matrix, from one read of it. For each adapter, with x its masked columns:
//   projected[:, slots] = scale * x basis'       if `projected` is given, and the same into `kept` if that is
//   gradient += coefficients[:, slots]' x        if `coefficients` is given
struct Project {
  Tensor x;
  LowRanks adapters;
  Dropout dropout;
  float scale = 1;
  Tensor projected, kept, coefficients;  // [tokens, slots]
  Tensor workspace;                      // F32 [1, tiling().workspace]
  Fold fold;  // optional: readies expanded weights for the product, with no launch of its own

  // A GPU block covers row_tiles x column_tiles square tiles and writes partial sums, added later in a fixed order.
  struct Tiling {
    static constexpr int kTile = 128;
    static constexpr int kRankStep = 64;
    int64_t row_tiles, column_tiles, row_blocks, widest, projected_floats, workspace;
    std::array<int64_t, kMaxStacked + 1> first_blocks;  // where each adapter's column blocks start, then their count
  };
  static constexpr int joint_row_tiles(int64_t rank) { return rank <= 16 ? 4 : 2; }  // bounded by registers
  Tiling tiling() const;

  // Within a fused SwiGLU, a block covers a strip of columns and many rows instead.
  static constexpr int kStripColumns = 384, kStripRank = 16;
  bool suits_strips() const { return !adapters.empty() && adapters.rank() <= kStripRank && !dropout.token_keys; }
  Tiling strip_tiling() const;
};

// SwiGLU, or GeGLU, and the adapters' products on both sides of it, in one pass over the MLP's widest tensors. The same
// as its parts in order, but that the rebuilt activation is not stored. Each Project must suit strips, and has the
// workspace of its strip_tiling().
//
// A strip does not see a whole row, so codes are scaled by a bound, from the largest magnitude in each row of the
// inputs. They must be FP8, whose range can spare that, and are then all that is written.
struct AdaptedSwiGlu {
  Activate activate;
  Project down;      // projects activate.out
  Tensor x_largest;  // F32 [1, rows], with codes
};
struct AdaptedSwiGluBackward {
  ActivateBackward activate;
  Project down;  // A's gradient, from the rebuilt activation
  Project up;    // the gate's and the up projection's, from their gradient
  Tensor x_largest, d_out_largest;
};

// out = addend + frozen + the sum over adapters of mask * (coefficients[:, slots] basis), each in its own columns,
// rounded once.
struct Expand {
  Tensor coefficients;
  LowRanks adapters;
  Dropout dropout;
  Tensor out;
  Tensor addend, frozen;  // optional, and `frozen` only with an addend, which may be out
};

}  // namespace floe::ops

// The product of very few tokens with 4-bit matrices, on Hopper. A block takes whole rows, which lie together in memory
// and leave no partial sums for another kernel to add.

#include "kernels/cuda/low_rank.cuh"
#include "kernels/cuda/quant_operands.cuh"
#include "kernels/cuda/resident.h"

namespace floe::cuda {
namespace {

constexpr int kWarps = 16, kThreads = 32 * kWarps, kMostTokens = 8, kMostBlocks = 160;
constexpr int kScaleBatches = 10;  // of one load for each thread, all in flight at once
constexpr int kBandRows = 16, kPieceColumns = 256, kScaleColumns = 64;  // a warp takes a piece of a band at a time

// Block i finds the low-rank value of slot i for all the others. A value is ready once it bears their launch's number.
[[maybe_unused]] __device__ uint64_t published[kMostTokens * kMostBlocks];
[[maybe_unused]] __device__ uint32_t launches[kMostBlocks];

// Shared memory has the pair table, then
//   scale table  [256] for packed scales
//   x            [token, pitch], and then the block's row of A
//   scales       [row, scale_pitch] at 16 bits
//   low rank     [token, slot]
//   sums         [piece, token, kBandRows]
template <class T>
struct Problem {
  static constexpr int kXStart = PairTable<T>::kBytes + sizeof(QuantTables::scales);

  FrozenStack stack;
  Matrix<T> x, a, addend, out;
  Adapters<T> b;
  const T* bias;
  float scale;
  Eights pieces;                           // [band, 8 for each piece], of the largest block
  int first_blocks[ops::kMaxStacked + 1];  // of each matrix, then their count
  int x_pitch, scale_pitch, scales_start, low_rank_start, sums_start;
};

template <class T>
class RowProduct {
 public:
  __device__ __forceinline__ RowProduct(const Problem<T>& problem, int part)
      : op_(problem), matrix_(problem.stack.parts[part]) {
    const int block = blockIdx.x - op_.first_blocks[part], blocks = op_.first_blocks[part + 1] - op_.first_blocks[part];
    const auto top_of = [&](unsigned index) { return index * (matrix_.rows / kBandRows) / blocks * kBandRows; };
    top_ = top_of(block);
    rows_ = top_of(block + 1) - top_;
    pieces_ = rows_ / kBandRows * op_.pieces.per_row;
    codes_ = Coded<T, 4>::codes_at(matrix_, top_, 0);
  }

  __device__ __forceinline__ void run() {
    Piece next;
    stage_tables(next);
    get_ready_to_finish();
    await_previous_kernel();
    release_next_kernel();

    const uint32_t launch = op_.a.rows > 0 ? launches[blockIdx.x] + 1 : 0;
#pragma unroll 1
    for (int token = 0; token < op_.x.rows; ++token) stage(op_.x.at(token), token);
    commit_copies();
    await_copies<0>();
    __syncthreads();
    if (blockIdx.x < op_.a.rows) publish_low_rank(launch);
#pragma unroll 1
    for (int piece = __shfl_sync(kWholeWarp, warp(), 0); piece < pieces_; piece += kWarps) {
      const Piece own = next;
      fetch(next, piece + kWarps);
      multiply(own, piece);
    }
    collect_low_rank(launch);
    __syncthreads();
    if (threadIdx.x == 0 && op_.a.rows > 0) launches[blockIdx.x] = launch;
#pragma unroll 1
    for (int index = threadIdx.x; index < rows_ * op_.x.rows; index += kThreads)
      finish(index % op_.x.rows, index / op_.x.rows);
  }

 private:
  struct Piece {
    uint4 codes[2][2];
  };  // a lane has two rows, and 32 codes in each side of them

  __device__ __forceinline__ void fetch(Piece& to, int piece) const {
    if (piece >= pieces_) return;
    const auto [band, eights] = op_.pieces.place(piece);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint8_t* from =
          codes_ + (band * kBandRows + lane() / 4 + 8 * i) * (op_.x.cols >> 1) + eights * 16 + lane() % 4 * 16;
      for (int side = 0; side < 2; ++side) to.codes[i][side] = __ldcg(reinterpret_cast<const uint4*>(from + 64 * side));
    }
  }

  // A thread takes the four scales of a piece's row, several times over. It asks for them ahead of the weights.
  __device__ __forceinline__ void stage_tables(Piece& first_piece) const {
    const QuantTables& tables = *matrix_.tables;
    const uint32_t pair = table_.pair_of_thread(&tables);
    const float entry = tables.scales[threadIdx.x % 256], offset = tables.scale_offset;
    const bool packed = matrix_.group_scales != nullptr;
    const auto four_of = [&](int batch) { return top_ * op_.pieces.per_row + batch * kThreads + threadIdx.x; };
    const auto exists = [&](int batch) { return batch * kThreads + threadIdx.x < pieces_ * kBandRows; };
    uint32_t codes[kScaleBatches];
    float factors[kScaleBatches];
#pragma unroll
    for (int batch = 0; batch < kScaleBatches; ++batch) {
      if (!packed || !exists(batch)) break;
      codes[batch] = static_cast<const uint32_t*>(matrix_.scales)[four_of(batch)];
      factors[batch] = matrix_.group_scales[4 * four_of(batch) >> matrix_.group_shift];
    }
    fetch(first_piece, warp());
    table_.put(pair);
    float* entries = floats_at(PairTable<T>::kBytes);
    if (threadIdx.x < 256) entries[threadIdx.x] = entry;
    __syncthreads();
#pragma unroll
    for (int batch = 0; batch < kScaleBatches; ++batch) {
      if (!exists(batch)) break;
      const auto decoded = [&](int byte) {
        return unpacked_scale(entries[codes[batch] >> 8 * byte & 255], factors[batch], offset);
      };
      const float4 four = packed ? float4{decoded(0), decoded(1), decoded(2), decoded(3)}
                                 : static_cast<const float4*>(matrix_.scales)[four_of(batch)];
      const auto [row, eights] = op_.pieces.place(batch * kThreads + threadIdx.x);
      scales_at(row, eights) = {pack<T>(four.x, four.y), pack<T>(four.z, four.w)};
    }
  }

  __device__ __forceinline__ void stage(const T* from, int token) const {
#pragma unroll 1
    for (unsigned column = 8 * threadIdx.x; column < op_.x.cols; column += 8 * kThreads)
      copy_to_shared(x_at(token, column), from + column);
  }

  __device__ __forceinline__ void multiply(const Piece& own, int piece) const {
    const auto [band, eights] = op_.pieces.place(piece);
    const int token = lane() / 4, row = band * kBandRows + lane() / 4;
    const uint2 scales[2] = {scales_at(row, eights), scales_at(row + 8, eights)};
    const uint32_t x = x_at(token, lane() % 4 * 32) + eights * (token_offset(kPieceColumns) / 8);
    float sums[4] = {};
    uint4 eight_of_x = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int side = i / 4, eight = i % 4;
      const auto weights = [&](int lower) {
        const uint32_t scale = __byte_perm((&scales[lower].x)[side], 0, lane() % 4 < 2 ? 0x1010 : 0x3232);
        return table_.decode((&own.codes[lower][side].x)[eight], scale);
      };
      if (token < op_.x.rows) eight_of_x = get_shared(x + token_offset(128 * side) + 16 * eight);
      multiply_eights<T>(sums, weights(0), weights(1), eight_of_x);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int summed = lane() % 4 * 2 + i % 2;
      if (summed < op_.x.rows) sums_at(piece, summed)[lane() / 4 + i / 2 * 8] = sums[i];
    }
  }

  __device__ __forceinline__ void publish_low_rank(uint32_t launch) const {
#pragma unroll 1
    for (int token = 0; token < op_.x.rows; ++token) {
      float dot = 0;
#pragma unroll 1
      for (unsigned column = 8 * threadIdx.x; column < op_.x.cols; column += 8 * kThreads) {
        const Eight x = unpack<T>(get_shared(x_at(token, column))), a = unpack<T>(get_shared(x_at(op_.x.rows, column)));
        for (int i = 0; i < 8; ++i) dot += x[i] * a[i];
      }
      const uint64_t stamped = uint64_t{launch} << 32 | __float_as_uint(op_.scale * reduce<kThreads>(dot, Add{}));
      if (threadIdx.x == 0) static_cast<volatile uint64_t*>(published)[token * op_.a.rows + blockIdx.x] = stamped;
    }
  }

  // By the last threads, whose warps have the fewest pieces.
  __device__ __forceinline__ void collect_low_rank(uint32_t launch) const {
#pragma unroll 1
    for (int index = kThreads - 1 - threadIdx.x; index < op_.x.rows * op_.a.rows; index += kThreads) {
      uint64_t stamped;
      do stamped = static_cast<volatile uint64_t*>(published)[index];
      while (stamped >> 32 != launch);
      floats_at(op_.low_rank_start)[index] = __uint_as_float(static_cast<uint32_t>(stamped));
    }
  }

  // Calls body(adapter, its column) if one covers this row of the block.
  template <class Body>
  __device__ __forceinline__ void with_adapter(int row, const Body& body) const {
#pragma unroll 1
    for (int i = 0; i < op_.b.count; ++i) {
      const int column = matrix_.first_row + top_ + row - op_.b.parts[i].column;
      if (column >= 0 && column < op_.b.parts[i].basis.cols) body(op_.b.parts[i], column);
    }
  }

  __device__ __forceinline__ void get_ready_to_finish() const {
    if (blockIdx.x < op_.a.rows) stage(op_.a.at(blockIdx.x), op_.x.rows);
    const int row = warp() * kBandRows;
    if (row >= rows_) return;
    if (op_.bias != nullptr) prefetch(op_.bias + matrix_.first_row + top_ + row);
    with_adapter(row, [&](const auto& part, int column) {
      if (lane() < op_.b.rank) prefetch(part.basis.at(lane(), column));
    });
  }

  __device__ __forceinline__ void finish(int token, int row) const {
    const int column = matrix_.first_row + top_ + row, count = op_.pieces.per_row;
    const T shift = op_.bias != nullptr ? op_.bias[column] : T{},
            onto = op_.addend ? *op_.addend.at(token, column) : T{};
    float total = 0;
#pragma unroll 8
    for (int piece = 0; piece < count; ++piece)
      total += sums_at(row / kBandRows * count + piece, token)[row % kBandRows];
    with_adapter(row, [&](const auto& part, int own) {
      constexpr int kAtOnce = 16;
      const float* low_rank = floats_at(op_.low_rank_start) + token * op_.a.rows + part.slot;
#pragma unroll 1
      for (int first = 0; first < op_.b.rank; first += kAtOnce) {
        T basis[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) basis[i] = *part.basis.at(min(first + i, op_.b.rank - 1), own);
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          total += first + i < op_.b.rank ? low_rank[first + i] * static_cast<float>(basis[i]) : 0;
      }
    });
    *op_.out.at(token, column) = static_cast<T>(total + static_cast<float>(shift) + static_cast<float>(onto));
  }

  static __device__ __forceinline__ float* floats_at(int byte) {
    return reinterpret_cast<float*>(shared_memory + byte);
  }
  __device__ __forceinline__ uint32_t x_at(int token, int column) const {
    return shared_base() + op_.kXStart + token * op_.x_pitch + token_offset(column);
  }
  __device__ __forceinline__ uint2& scales_at(int row, int eights) const {
    return *reinterpret_cast<uint2*>(shared_memory + op_.scales_start + row * op_.scale_pitch + eights);
  }
  __device__ __forceinline__ float* sums_at(int piece, int token) const {
    return floats_at(op_.sums_start) + (piece * op_.x.rows + token) * kBandRows;
  }

  const Problem<T>& op_;
  const Frozen& matrix_;
  const PairTable<T> table_;
  int top_, rows_, pieces_;
  const uint8_t* codes_;
};

// The registers allow one block on a multiprocessor, and beside it the small kernels that run while it gets ready.
template <class T>
__global__ void __maxnreg__(88) whole_rows_kernel(const __grid_constant__ Problem<T> problem) {
  int part = 0;
  for (int i = 1; i < ops::kMaxStacked; ++i) part += blockIdx.x >= problem.first_blocks[i];
  if constexpr (kArchitecture == 90) RowProduct<T>(problem, part).run();
}

// Gives each matrix its share of the blocks. Returns the bytes of shared memory.
template <class T>
int lay_out(Problem<T>& problem, int blocks) {
  const FrozenStack& stack = problem.stack;
  std::fill_n(problem.first_blocks + 1, ops::kMaxStacked, blocks);
  int bands = 0;
  for (int i = stack.count - 1; i >= 0; --i) {
    problem.first_blocks[i] = std::min<int>(ceil_div(int64_t{blocks} * stack.parts[i].first_row, stack.rows),
                                            problem.first_blocks[i + 1] - 1);
    bands = std::max<int>(
        bands, ceil_div(stack.parts[i].rows / kBandRows, problem.first_blocks[i + 1] - problem.first_blocks[i]));
  }
  const int tokens = problem.x.rows, across = problem.x.cols / kPieceColumns;
  problem.pieces = {bands, 8 * across};
  problem.x_pitch = token_pitch(problem.x.cols);
  problem.scale_pitch = 8 * (across | 1);  // so that rows start in different banks
  problem.scales_start = problem.kXStart + (tokens + (problem.a.rows > 0)) * problem.x_pitch;
  problem.low_rank_start = problem.scales_start + bands * kBandRows * problem.scale_pitch;
  problem.sums_start = problem.low_rank_start + 4 * tokens * problem.a.rows;
  return problem.sums_start + 4 * tokens * kBandRows * problem.pieces.count;
}

}  // namespace

bool multiply_whole_rows(const ops::QuantMatmul& op, DType dtype) {
  // launch() makes room from 48 KiB on, not counting what reduce() takes.
  constexpr int kLeastBytes = 64 * 1024, kMostBytes = 128 * 1024;
  const int blocks = std::min(multiprocessor_count(), kMostBlocks);
  const auto suits = [](const QuantMatrix& matrix) {
    return matrix.format.four_bit() && matrix.format.block == kScaleColumns && matrix.rows % kBandRows == 0;
  };
  // Blocks wait for those that have a slot, so all of these must run at once.
  if (kernel_architecture() != 90 || op.x.rows > kMostTokens || op.x.cols % kPieceColumns != 0 ||
      op.a.rows > blocks - multiprocessors_for_transfers || !std::ranges::all_of(op.matrices, suits))
    return false;
  bool fits = false;
  with_type(dtype, [&]<class T>(T) {
    Problem<T> problem{op.matrices, op.x, op.a, op.addend, op.out, op.b, op.bias.row<T>(), op.scale};
    const int bytes = lay_out(problem, blocks);
    fits = bytes <= kMostBytes && problem.pieces.count * kBandRows <= kScaleBatches * kThreads;
    if (fits) launch(beside_decoding(whole_rows_kernel<T>), blocks, kThreads, std::max(bytes, kLeastBytes), problem);
  });
  return fits;
}

}  // namespace floe::cuda

#pragma once

// An op's adapters and partial sums as a kernel sees them.

#include <algorithm>

#include "kernels/cuda/common.cuh"
#include "kernels/random.h"

namespace floe::cuda {

template <class T>
struct Adapters {
  struct Part {
    Matrix<T> basis;
    float* gradient;
    int column, slot;
    uint32_t dropout_key;
  };

  Adapters(const ops::LowRanks& adapters, const ops::Dropout& dropout = {})
      : token_keys(dropout.token_keys.row<uint32_t>()), threshold(dropout.threshold) {
    for (const ops::LowRank& adapter : adapters) {
      parts[count++] = {adapter.basis, adapter.gradient.row<float>(), static_cast<int>(adapter.column),
                        static_cast<int>(adapter.slot), adapter.dropout_key};
      rank = adapter.basis.rows;
    }
  }

  Part parts[ops::kMaxStacked]{};
  int count = 0, rank = 0;
  const uint32_t* token_keys;  // null for no dropout
  uint32_t threshold;
};

// An ops::Fold.
template <class T>
struct Folding {
  Folding(const ops::Fold& op)
      : adapters(op.adapters), out(op.out), rows(op.rows()), depth(op.depth()), backward(op.backward) {}

  __host__ __device__ int eights() const { return adapters.rank * (backward ? depth : rows) / 8; }  // of one adapter

  // The blocks along x share it. B has zeros in the rows of other projections.
  __device__ void write(int adapter) const {
    const auto& part = adapters.parts[adapter];
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < eights(); i += gridDim.x * blockDim.x) {
      if (backward) {
        store_raw(out.at(rows + part.slot + i * 8 / depth, i * 8 % depth), load_raw(part.basis.data + i * 8));
        continue;
      }
      const int row = i / (adapters.rank / 8), rank = i % (adapters.rank / 8) * 8, own_row = row - part.column;
      Eight values{};
      if (own_row >= 0 && own_row < part.basis.cols) {
        for (int j = 0; j < 8; ++j) values[j] = static_cast<float>(*part.basis.at(rank + j, own_row));
      }
      store(out.at(row, depth + part.slot + rank), values);
    }
  }

  Adapters<T> adapters;
  Matrix<T> out;
  int rows, depth;
  bool backward;
};

// For the adapter's 8 columns from `column` on.
__device__ __forceinline__ uint4 mask_of_eight(uint32_t row_key, int column, uint32_t threshold) {
  const auto pair = [&](int i) { return dropout_mask(row_key, column / 2 + i, threshold); };
  return {pair(0), pair(1), pair(2), pair(3)};
}

// Adds what a mask keeps of a pair.
__device__ __forceinline__ void add_kept(float* sums, const float* update, uint32_t mask) {
  if ((mask & 1) != 0) sums[0] += update[0];
  if (mask >> 31 != 0) sums[1] += update[1];
}

// Adds what dropout keeps of an update, which a warp has accumulated for the adapter's columns from `column` on. The
// keys are those of a lane's two rows.
template <int kCount>
__device__ __forceinline__ void add_masked(float* sums, const float (&update)[kCount], const uint32_t (&keys)[2],
                                           int column, uint32_t threshold) {
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    add_kept(sums + i, update + i, dropout_mask(keys[i / 2 % 2], column / 2 + i / 4 * 4 + threadIdx.x % 4, threshold));
  }
}

// Partial sums of ops::Project: projected [column block, row, rank], gradients [adapter, row block, rank,
// column].
struct Partials {
  Partials(const ops::Project& op, const ops::Project::Tiling& tiling)
      : projected(op.workspace.row<float>()),
        gradients(projected + tiling.projected_floats),
        row_tiles(tiling.row_tiles),
        column_tiles(tiling.column_tiles),
        row_blocks(tiling.row_blocks),
        rows(op.x.rows),
        rank(op.adapters.rank()),
        widest(tiling.widest) {
    std::copy(tiling.first_blocks.begin(), tiling.first_blocks.end(), first_blocks);
  }

  __device__ float* projected_at(int block, int row, int slot) const {
    return projected + (static_cast<int64_t>(block) * rows + row) * rank + slot;
  }
  __device__ float* gradient_at(int adapter, int block, int slot, int column) const {
    return gradients + (static_cast<int64_t>(adapter * row_blocks + block) * rank + slot) * widest + column;
  }

  float *projected, *gradients;
  int row_tiles, column_tiles, row_blocks, rows, rank, widest;
  int first_blocks[ops::kMaxStacked + 1];
};

// Adds up the partial sums into the op's outputs, and does its fold.
void finish_projection(const ops::Project& op, const ops::Project::Tiling& tiling, DType dtype);

}  // namespace floe::cuda

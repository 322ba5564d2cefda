#pragma once

// A causal sequence's d_scores, on their way from the key sweep to the product that makes d_q.

#include "kernels/cuda/mma.cuh"

namespace floe::cuda {

// They are in tiles, of which those of the same keys follow each other from the diagonal down. A tile holds the key
// sweep's 16 x 16 left operands, lane by lane, so that a warp writes each in one piece.
struct KeptScores : ops::AttentionBackward::KeptTile {
  static constexpr unsigned kOperandsAcross = kKeys / 16, kOperands = kQueries / 16 * kOperandsAcross;

  // Within a sequence of this length.
  static __device__ __forceinline__ unsigned tile(unsigned query, unsigned key, unsigned length) {
    const unsigned column = key / kKeys;
    return column * ((length + kQueries - 1) / kQueries) - column * column / 4 + query / kQueries;
  }
  // Within a tile, and on into those below.
  static __device__ __forceinline__ unsigned operand(unsigned query, unsigned key) {
    return query / 16 * kOperandsAcross + key % kKeys / 16;
  }

  // Writes a warp's d_scores' for up to `queries` queries, from that operand down.
  template <int kCount>
  static __device__ __forceinline__ void put(uint4* kept, unsigned first_operand, int queries,
                                             const uint32_t (&pairs)[kCount]) {
    kept += first_operand * 32 + lane();
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      if (4 * i < queries) __stcs(kept + operand(4 * i, 0) * 32, {pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]});
    }
  }

  // Reads d_scores for a warp's queries, from a tile that was copied as rows of kQueries values.
  static __device__ __forceinline__ void get(Tile<kKeys> from, uint32_t (&pairs)[kKeys / 4]) {
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      const uint4 by_keys = get_shared(from.at(2 * operand(16 * warp(), key) + lane() / 16, lane() % 16 * 8));
      const uint32_t by_queries[] = {by_keys.x, by_keys.z, by_keys.y, by_keys.w};
      for (int i = 0; i < 4; ++i) pairs[key / 4 + i] = transposed(by_queries[i]);
    }
  }
};

}  // namespace floe::cuda

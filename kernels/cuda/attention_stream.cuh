#pragma once

// Flash attention's loop on every GPU but Hopper. A block does one job, and fetches its own tiles: by cp.async from
// Ampere on, and by plain loads on Turing.

#include "kernels/cuda/attention_jobs.cuh"

namespace floe::cuda {

template <Sweep kSweep, int kHead>
class TileStream : public TileSlots<kSweep, kHead> {
  using Slots = TileSlots<kSweep, kHead>;

 public:
  // Calls body(job, stream). Only the query sweep may read its own rows before sweep().
  template <class Body>
  static __device__ __forceinline__ void for_each_job(const AttentionJobs& jobs, const Body& body) {
    follow_previous_kernel();
    const Job job(jobs, Slots::tiling(), blockIdx.x);
    if (job.tiles == 0) return;
    TileStream stream(jobs, job);
    body(job, stream);
  }

  // An own matrix as the left side of score().
  template <int kWhich>
  __device__ __forceinline__ auto left() const {
    return Slots::own(kWhich);
  }

  // For each tile: score(tile); weigh(tile), which turns the scores into weights in place; settle(tile), which packs
  // them; and mix(tile). The last arguments are the registers that the products use, scores first.
  template <class Score, class Weigh, class Settle, class Mix, class... Registers>
  __device__ __forceinline__ void sweep(const Score& score, const Weigh& weigh, const Settle& settle, const Mix& mix,
                                        Registers&...) {
    if (kSweep == Sweep::QueryGradient) __syncthreads();
    for (int tile = 0; tile < Slots::kStages; ++tile) request(tile);
    for (int tile = 0; tile < count_; ++tile) {
      acquire<Slots::kStages - 1>();
      score(tile);
      weigh(tile);
      settle(tile);
      mix(tile);
      __syncthreads();
      request(tile + Slots::kStages);
    }
  }

  // One more round of products within a tile, for settle().
  template <class Score, class Mix, class Weigh, class... Registers>
  __device__ __forceinline__ void multiply(unsigned, const Score& score, const Mix& mix, const Weigh& weigh,
                                           Registers&...) const {
    mix();
    score();
    weigh();
  }

 private:
  __device__ __forceinline__ TileStream(const AttentionJobs& jobs, const Job& job)
      : jobs_(jobs), tiles_(jobs, Slots::tiling(), job), count_(job.tiles) {
    for (int i = 0; i < Slots::tiling().own_matrices(); ++i) copy(jobs.own[i], tiles_.own, Slots::own(i));
    commit_copies();
    if (kSweep == Sweep::QueryGradient) acquire<0>();
  }

  __device__ __forceinline__ void request(int tile) {
    if (tile < count_) {
      for (int i = 0; i < 2; ++i) copy(jobs_.streamed[i], tiles_.next, Slots::streamed(tile, i));
      if (kSweep == Sweep::KeyGradient) Slots::template copy_statistics<128>(jobs_, tiles_, tile);
      tiles_.advance();
    }
    commit_copies();
  }

  template <int kCommitsLeft>
  static __device__ __forceinline__ void acquire() {
    await_copies<kCommitsLeft>();
    __syncthreads();
  }

  template <int kTileRows>
  static __device__ __forceinline__ void copy(const TileSource& source, Corner corner, Tile<kTileRows> to) {
    constexpr int kWidth = Slots::tiling().width(), kRowsAtOnce = 128 * 8 / kWidth;
#pragma unroll
    for (int first = 0; first < kTileRows; first += kRowsAtOnce) {
      const int row = first + threadIdx.x * 8 / kWidth, column = threadIdx.x * 8 % kWidth;
      if (column >= kHead) return;
      const uint16_t* from =
          source.matrix.at(min(corner.row + row, source.matrix.rows - 1), corner.head * kHead + column);
      copy_to_shared(to.at(row, column), from);
    }
  }

  const AttentionJobs& jobs_;
  JobTiles tiles_;
  int count_;
};

}  // namespace floe::cuda

#pragma once

// Flash attention's loop on Hopper, with the interface of attention_stream.cuh. A block stays on its multiprocessor
// and takes job after job. One warp feeds it through the copy engine, so a job's rows arrive during the one before.

#include "kernels/cuda/attention_jobs.cuh"
#include "kernels/cuda/attention_products.cuh"

namespace floe::cuda {

template <Sweep kSweep, int kHead>
class TileStream : public TileSlots<kSweep, kHead> {
  using Slots = TileSlots<kSweep, kHead>;
  using Slots::kStages;
  using Slots::tiling;
  static constexpr int kOwnSlots = attention_tiling(kArchitecture, kSweep, kHead).own_slots();

 public:
  template <class Body>
  static __device__ __forceinline__ void for_each_job(const AttentionJobs& jobs, const Body& body) {
    if (threadIdx.x == 0) shared().init();
    __syncthreads();
    follow_previous_kernel();
    constexpr int kFeederRegisters = tiling().groups == 2 ? 24 : 32, kRegisters = tiling().groups == 2 ? 240 : 160;
    constexpr bool kTrades = tiling().groups * tiling().blocks() > 1;  // or each thread has all that it can
    if (group() == tiling().groups) {
      if constexpr (kTrades) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kFeederRegisters));
      if (warp() % 4 == 0) feed(jobs);
    } else {
      if constexpr (kTrades) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
      TileStream().work(jobs, body);
      if (kSweep == Sweep::AllGradients) await_stores();
    }
  }

  __device__ __forceinline__ auto own(int which) const { return own_of(turn_, which); }

  template <int kWhich>
  __device__ __forceinline__ auto left() const {
    if constexpr (kWhich < tiling().held) {
      Fragments<kHead> rows;
      for (int k = 0; k < kHead; k += 16) rows.parts[k / 16] = own(kWhich).left(16 * warp(), k);
      return rows;
    } else {
      return own(kWhich).below(64 * group_);
    }
  }

  // A tile's mix() is put off, to run beside the next tile's weigh().
  template <class Score, class Weigh, class Settle, class Mix, class... Registers>
  __device__ __forceinline__ void sweep(const Score& score, const Weigh& weigh, const Settle& settle, const Mix& mix,
                                        Registers&... registers) {
    constexpr bool kAllHeld = tiling().held == tiling().scored();
    constexpr bool kSettleReads = owns_keys(kSweep) || kSweep == Sweep::KeptQueryGradient;  // the tile
    const auto take_tile = [&](const auto& mix_previous) {
      acquire(tile_);
      multiply(
          tile_, [&] { score(tile_); }, mix_previous, [&] { weigh(tile_); }, registers...);
      if (!kSettleReads) release(tile_);
      settle(tile_);
      if (kSettleReads) release(tile_);
      ++tile_;
    };
    take_tile([] {});
    // Not before a product has used the held rows: the copy engine would overtake loads still under way.
    if (kAllHeld) own_free(turn_).arrive();
    while (tile_ != end_tile_) take_tile([&] { mix(tile_ - 1); });
    if (!kAllHeld && kSweep != Sweep::AllGradients) own_free(turn_).arrive();
    (pin(registers), ...);
    start_products();
    mix(tile_ - 1);
    commit_products();
    await_products<0>();
    (pin(registers), ...);
  }

  // For AllGradients. Each group passes on its rows of a tile's d_scores'.
  __device__ __forceinline__ void pass_on(unsigned tile, const uint32_t (&d_scores)[Slots::kStep / 4]) const {
    shared().passed_free[tile % 2].wait(tile / 2 - 1);
#pragma unroll
    for (int i = 0; i < Slots::kStep / 4; i += 4)
      passed(tile).put_left(16 * warp(), 4 * i, {d_scores[i], d_scores[i + 1], d_scores[i + 2], d_scores[i + 3]});
    publish_shared();
    shared().passed_full[tile % 2].arrive();
  }

  // The groups take turns to make d_q = d_scores k from all of those. Returns whether it was this one's.
  template <class T>
  __device__ __forceinline__ bool mix_passed(unsigned tile, float (&d_q)[kHead / 2]) const {
    if (tile % tiling().groups != group_) return false;
    shared().passed_full[tile % 2].wait(tile / 2);
    pin(d_q);
    start_products();
    mix_turned<T>(d_q, passed(tile), own(0));
    commit_products();
    await_products<0>();
    pin(d_q);
    shared().passed_free[tile % 2].arrive();
    return true;
  }

  // Adds a warp's 16 rows of that to the sum at `corner`, in the background.
  template <class T>
  static __device__ __forceinline__ void add_to_sum(const float (&d_q)[kHead / 2], const CUtensorMap& sum,
                                                    Corner corner) {
    const Tile<Slots::kRows> place = beside_tiles(2);
    await_stores();
    __syncwarp();
#pragma unroll
    for (int column = 0; column < kHead; column += 16) {
      Eight eight;
      for (int i = 0; i < 8; ++i) eight[i] = d_q[column / 2 + i];
      place.put_left(16 * warp(), column, pack<T>(eight));
    }
    publish_shared();
    __syncwarp();
    if (lane() == 0) add_box(sum, corner.row, corner.head * kHead, place.at(16 * warp(), 0));
    __syncwarp();
  }
  __device__ __forceinline__ unsigned last_tile() const { return end_tile_ - 1; }

  // weigh() overlaps mix(), so it must leave that product's registers as they are.
  template <class Score, class Mix, class Weigh, class Scores, class... Others>
  __device__ __forceinline__ void multiply(unsigned tile, const Score& score, const Mix& mix, const Weigh& weigh,
                                           Scores& scores, Others&... others) const {
    pin(scores), (pin(others), ...);
    start_products();
    score();
    commit_products();
    mix();
    commit_products();
    await_products<1>();
    pin(scores);
    weigh();
    pin(scores);
    // These return at once. Their branches keep the assembler from moving work across the wait.
    acquire(tile);
    await_products<0>();
    if (owns_keys(kSweep)) acquire(tile);
    pin(scores), (pin(others), ...);
  }

 private:
  struct Shared {
    __device__ __forceinline__ void init() {
      for (int slot = 0; slot < kOwnSlots; ++slot) {
        own_full[slot].init(1);
        own_free[slot].init(128 * tiling().groups);
      }
      for (int slot = 0; slot < 2; ++slot) {
        passed_full[slot].init(128 * tiling().groups);
        passed_free[slot].init(128);
      }
      for (int stage = 0; stage < kStages; ++stage) {
        full[stage].init(owns_keys(kSweep) ? 33 : 1);
        free[stage].init(128 * tiling().groups);
      }
      publish_shared();
    }

    Barrier own_full[kOwnSlots], own_free[kOwnSlots], full[kStages], free[kStages], passed_full[2], passed_free[2];
    Job jobs[kOwnSlots + 1];  // the current one and those after; one without tiles ends the block
  };
  static __device__ __forceinline__ Shared& shared() {
    static_assert(sizeof(Shared) <= tiling().shared_bytes() - tiling().tiles_end());
    return *reinterpret_cast<Shared*>(shared_memory + tiling().tiles_end());
  }

  // A block's jobs are numbered by turns.
  static __device__ __forceinline__ auto own_of(unsigned turn, int which) {
    return Slots::own(turn % kOwnSlots * tiling().own_matrices() + which);
  }
  static __device__ __forceinline__ Barrier& own_full(unsigned turn) { return shared().own_full[turn % kOwnSlots]; }
  static __device__ __forceinline__ Barrier& own_free(unsigned turn) { return shared().own_free[turn % kOwnSlots]; }
  static __device__ __forceinline__ Job& job_of(unsigned turn) { return shared().jobs[turn % (kOwnSlots + 1)]; }

  static __device__ __forceinline__ Tile<Slots::kRows> beside_tiles(unsigned index) {
    return {shared_base() + tiling().slots_start(2) + index * Tile<Slots::kRows>::kPanelBytes};
  }
  static __device__ __forceinline__ Tile<Slots::kRows> passed(unsigned tile) { return beside_tiles(tile % 2); }

  static __device__ __forceinline__ void acquire(unsigned tile) { shared().full[tile % kStages].wait(tile / kStages); }
  static __device__ __forceinline__ void release(unsigned tile) { shared().free[tile % kStages].arrive(); }

  // A group passes over the tiles that its own rows do not need.
  template <class Body>
  __device__ __forceinline__ void work(const AttentionJobs& jobs, const Body& body) {
    for (;; ++turn_) {
      own_full(turn_).wait(turn_ / kOwnSlots);
      const Job& job = job_of(turn_);
      if (uniform(job.tiles) == 0) return;
      const int needed = uniform(job.tiles_for(jobs, tiling(), job.first + 64 * group_, 64));
      end_tile_ = tile_ + needed;
      if (needed > 0) {
        body(job, *this);
        __syncwarp();  // or the compiler takes the whole loop for divergent, which costs registers
      }
      if (needed == 0 || kSweep == Sweep::AllGradients) own_free(turn_).arrive();
#pragma unroll 1
      for (end_tile_ += uniform(job.tiles) - needed; tile_ != end_tile_; ++tile_) {
        acquire(tile_);
        release(tile_);
      }
    }
  }

  static __device__ __forceinline__ void feed(const AttentionJobs& jobs) {
    unsigned turn = 0, tile = 0;
    for (unsigned index = blockIdx.x; index < jobs.count; index = next_index(jobs)) {
      const Job job(jobs, tiling(), index);
      JobTiles tiles(jobs, tiling(), job);
      if (job.tiles == 0) continue;
      // With one place for own rows, the first tile's is often free sooner.
      constexpr int kEarlyTiles = kOwnSlots == 1 ? 1 : 0;
      if (kEarlyTiles > 0) feed_tile(jobs, job, tiles, tile++);
      announce(job, turn, tiling().own_matrices() * tiling().own_bytes());
      for (int i = 0; i < tiling().own_matrices(); ++i) copy(jobs.own[i], tiles.own, own_of(turn, i), own_full(turn));
      ++turn;
#pragma unroll 1
      for (int i = kEarlyTiles; i < job.tiles; ++i) feed_tile(jobs, job, tiles, tile++);
    }
    announce(Job{}, turn, 0);
  }

  static __device__ __forceinline__ unsigned next_index(const AttentionJobs& jobs) {
    return gridDim.x + uniform(lane() == 0 ? atomicInc(&jobs_taken, jobs.count - 1) : 0);
  }

  static __device__ __forceinline__ void announce(const Job& job, unsigned turn, int bytes) {
    own_free(turn).wait(turn / kOwnSlots - 1);
    __syncwarp();
    if (lane() != 0) return;
    job_of(turn) = job;
    own_full(turn).arrive_expecting(bytes);
  }

  static __device__ __forceinline__ void feed_tile(const AttentionJobs& jobs, const Job& job, JobTiles& tiles,
                                                   unsigned tile) {
    Barrier& full = shared().full[tile % kStages];
    shared().free[tile % kStages].wait(tile / kStages - 1);
    __syncwarp();
    if (lane() == 0) full.arrive_expecting(2 * tiling().tile_bytes());
    copy(jobs.streamed[0], tiles.next, Slots::streamed(tile, 0), full);
    Corner second = tiles.next;
    if (kSweep == Sweep::KeptQueryGradient) {
      const int kept = job.first_kept + KeptScores::tile(job.first, tiles.next.row - job.keys.x, job.keys.y);
      second = {kept * Slots::kStep, 0};
    }
    copy(jobs.streamed[1], second, Slots::streamed(tile, 1), full);
    if (owns_keys(kSweep)) {
      Slots::template copy_statistics<32>(jobs, tiles, tile);
      full.arrive_after_copies();
    }
    tiles.advance();
  }

  template <int kTileRows>
  static __device__ __forceinline__ void copy(const TileSource& source, Corner corner, Tile<kTileRows> to,
                                              Barrier& full) {
    if (lane() != 0) return;
#pragma unroll
    for (int column = 0; column < kHead; column += 64) {
      load_box(source.map, corner.row, corner.head * kHead + column, to.at(0, column), full);
    }
  }

  const int group_ = group();
  unsigned turn_ = 0, tile_ = 0, end_tile_ = 0;
};

}  // namespace floe::cuda

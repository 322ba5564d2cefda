#pragma once

// How flash attention is cut into jobs. A job keeps some rows of one sequence and head in shared memory, its own, and
// streams tiles of the other side's past them.

#include <cuda.h>

#include "kernels/cuda/attention_kept.cuh"

namespace floe::cuda {

enum class Sweep {
  Forward,        // owns q, and streams k and v
  QueryGradient,  // also owns d_out, and out if there is room
  KeyGradient,    // owns k and v, and streams q, d_out and their statistics
  // The rest are Hopper's.
  ShortForward,        // for up to 64 queries: one group to a block, and two blocks to a multiprocessor
  AllGradients,        // KeyGradient, which adds its keys' share of d_q to a sum
  KeepingKeyGradient,  // KeyGradient, which writes KeptScores
  KeptQueryGradient    // owns nothing, and streams k and KeptScores
};
constexpr __host__ __device__ bool is_forward(Sweep sweep) {
  return sweep == Sweep::Forward || sweep == Sweep::ShortForward;
}
constexpr __host__ __device__ bool owns_keys(Sweep sweep) {
  return sweep == Sweep::KeyGradient || sweep == Sweep::AllGradients || sweep == Sweep::KeepingKeyGradient;
}

constexpr float kLog2E = 1.44269504F;
constexpr float kNoScore = -1e30F;  // the highest before any is seen. A window can hide a row's whole first tile

// A head's result is summed in slabs of columns. A wide head's slab takes a panel from each half, which keeps RoPE's
// pairs together. Columns beyond the head are summed too, and not written.
template <int kHead>
struct Slabs {
  static constexpr int kColumns = kHead <= 64 ? 64 : 128, kCount = (kHead + 127) / 128;
  static constexpr __device__ int column(int slab, int within) {
    return (slab + within / 64 * kCount) * 64 + within % 64;
  }
};

struct AttentionTiling {
  constexpr __host__ __device__ int rows() const { return 64 * groups; }
  constexpr __host__ __device__ int threads() const { return 128 * (groups + hopper); }  // one more feeds the rest
  // That share a multiprocessor.
  constexpr __host__ __device__ int blocks() const { return sweep == Sweep::ShortForward ? 2 : 1; }
  constexpr __host__ __device__ int scored() const {
    return sweep == Sweep::KeptQueryGradient ? 0 : is_forward(sweep) ? 1 : 2;
  }
  constexpr __host__ __device__ int own_matrices() const {
    return scored() + (sweep == Sweep::QueryGradient && head_size <= 128);
  }
  constexpr __host__ __device__ int width() const { return (head_size + 63) / 64 * 64; }  // in shared memory
  // The slabs that a job has registers for. Further jobs, each with a part of its own, repeat the scores for the rest.
  // A wide head's keys and values have parts of their own, since d_v needs only one of the two scores.
  constexpr __host__ __device__ int slabs() const { return head_size > 128 ? 2 : 1; }
  constexpr __host__ __device__ bool splits_results() const { return head_size > 128 && sweep == Sweep::KeyGradient; }
  constexpr __host__ __device__ int parts() const { return (head_size + 127) / 128 / slabs() * (1 + splits_results()); }

  // On Hopper, the matrix that a tile's weights multiply is read while the next tile is scored, so it has a spare slot.
  constexpr __host__ __device__ int slots(int which) const {
    return stages + (hopper && (splits_results() || which == (is_forward(sweep) ? 1 : 0)));
  }

  // Where there is room, the next job's own rows arrive during this one.
  constexpr __host__ __device__ int own_slots() const { return hopper && head_size <= 64 ? 2 : 1; }

  // Shared memory: own matrices, each streamed matrix's slots, two for all groups' d_scores and one for their d_q, the
  // statistics' slots, and Hopper's barriers.
  constexpr __host__ __device__ int own_bytes() const { return rows() * width() * 2; }
  constexpr __host__ __device__ int tile_bytes() const { return step * width() * 2; }
  constexpr __host__ __device__ int slots_start(int which) const {
    const int own =
        hopper ? own_slots() * own_matrices() : scored();  // elsewhere, out borrows the slots until the sweep starts
    return own * own_bytes() + ((which > 0 ? slots(0) : 0) + (which > 1 ? slots(1) : 0)) * tile_bytes();
  }
  constexpr __host__ __device__ int statistics_start() const {
    return slots_start(2) + (sweep == Sweep::AllGradients ? 3 * rows() * step * 2 : 0);
  }
  constexpr __host__ __device__ int tiles_end() const {
    return statistics_start() + (owns_keys(sweep) ? stages * step * 8 : 0);
  }
  constexpr __host__ __device__ int shared_bytes() const { return tiles_end() + (hopper ? 512 : 0); }

  Sweep sweep;
  int head_size;
  bool hopper;
  int groups;  // of four warps and 64 own rows
  int step;    // streamed rows in a tile
  int stages;  // tiles in flight
  int held;    // own matrices kept in registers, from where Hopper multiplies faster
};

// Within 64 KiB of shared memory on sm_75, and 99 KiB on sm_86, sm_89 and sm_120.
constexpr __host__ __device__ AttentionTiling attention_tiling(int architecture, Sweep sweep, int head_size) {
  const bool wide = head_size > 64, forward = is_forward(sweep);
  if (head_size > 128) {
    const bool roomy = architecture == 90 && head_size == 256;
    return {sweep, head_size, architecture == 90, roomy ? 2 : 1, (roomy ? 32 : 16) * (forward ? 2 : 1), 2, 0};
  }
  if (architecture != 90) {
    return {sweep, head_size, false, 1, wide && !forward ? 32 : 64, architecture < 80 ? 1 : 2, 0};
  }
  // A thread's accumulators and held rows must fit 208 registers with two groups, and 128 with three.
  if (sweep == Sweep::ShortForward) return {sweep, head_size, true, 1, 128, 2, 0};
  if (forward) return {sweep, head_size, true, wide ? 2 : 3, 128, wide ? 2 : 3, wide ? 1 : 0};
  if (sweep == Sweep::KeptQueryGradient) return {sweep, head_size, true, 2, KeptScores::kKeys, 6, 0};
  if (sweep == Sweep::QueryGradient) return {sweep, head_size, true, wide ? 2 : 3, 64, wide ? 3 : 4, wide ? 2 : 1};
  if (sweep == Sweep::AllGradients) return {sweep, head_size, true, 3, 64, 3, 1};
  return {sweep, head_size, true, wide ? 2 : 3, wide ? 96 : 64, wide ? 2 : 4, wide ? 0 : 1};
}

// A matrix that tiles are read from. Rows past a sequence's end are read too, and masked later.
struct TileSource {
  CUtensorMap map;  // Hopper only
  Matrix<uint16_t> matrix;
};

// Jobs are numbered a few heads at a time, which keeps the streamed rows in cache, and within those longest first.
struct AttentionJobs {
  TileSource own[3], streamed[2];
  const int2 *queries, *keys;  // first row and length of each sequence
  Matrix<float2> statistics;
  int sequences, heads_at_once, row_tiles, count;
  int group;  // query heads per key head
  int window;
  int kept_tiles;  // of KeptScores, for each query head
  bool causal;
};

// On Hopper, counts the jobs handed out after each block's first. It wraps to zero with a kernel's last.
[[maybe_unused]] static __device__ unsigned jobs_taken;

struct Job {
  Job() = default;
  __device__ __forceinline__ Job(const AttentionJobs& jobs, const AttentionTiling tiling, unsigned index) {
    first_slab = index % tiling.parts() / (1 + tiling.splits_results()) * tiling.slabs();
    takes_values = index % 2 == 1;
    index /= tiling.parts();
    const unsigned side_by_side = jobs.sequences * jobs.heads_at_once, level = index / side_by_side;
    const int sequence = index % side_by_side / jobs.heads_at_once, order = level % jobs.row_tiles;
    const bool of_keys = owns_keys(tiling.sweep);
    queries = jobs.queries[sequence];
    keys = jobs.keys[sequence];
    head = level / jobs.row_tiles * jobs.heads_at_once + index % jobs.heads_at_once;
    lead = jobs.causal ? keys.y - queries.y : keys.y;
    first = (of_keys ? order : jobs.row_tiles - 1 - order) * tiling.rows();
    begin = max(0, of_keys ? first - lead : first + lead + 1 - jobs.window);
    end = of_keys ? min(queries.y, first + tiling.rows() - 1 - lead + jobs.window) : keys.y;
    first_kept = head * (of_keys ? jobs.group : 1) * jobs.kept_tiles +
                 (queries.x / KeptScores::kQueries + sequence) * (jobs.row_tiles + 1);
    tiles = tiles_for(jobs, tiling, first, tiling.rows());
  }

  __device__ __forceinline__ int visible_keys(int query) const { return min(keys.y, query + lead + 1); }

  // How many of the job's tiles these own rows need.
  __device__ __forceinline__ int tiles_for(const AttentionJobs& jobs, const AttentionTiling tiling, int first_row,
                                           int rows) const {
    if (tiling.sweep == Sweep::AllGradients) first_row = first;  // every group has a part in d_q
    if (owns_keys(tiling.sweep)) {
      return first_row < keys.y ? (end - begin + tiling.step - 1) / tiling.step * jobs.group : 0;
    }
    return first_row < queries.y ? (visible_keys(first_row + rows - 1) - begin + tiling.step - 1) / tiling.step : 0;
  }

  int2 queries, keys;
  int head, first;  // of the own rows, within their sequence
  int lead;         // query i sees a window of keys up to i + lead
  int begin, end;   // of the streamed rows, within their sequence
  int first_slab;
  int first_kept;    // tile of KeptScores, for its sequence and first query head
  int takes_values;  // rather than the keys, where the two are split
  int tiles;         // none if the sequence ends before `first`
};

struct Corner {
  int row, head;
};

// A job's own rows, and its tiles in order. The key sweep passes over the queries once for each head in its group.
class JobTiles {
 public:
  __device__ __forceinline__ JobTiles(const AttentionJobs& jobs, const AttentionTiling tiling, const Job& job)
      : step_(tiling.step) {
    const bool of_keys = owns_keys(tiling.sweep);
    own = {(of_keys ? job.keys : job.queries).x + job.first, job.head};
    next = of_keys ? Corner{job.queries.x + job.begin, job.head * jobs.group}
                   : Corner{job.keys.x + job.begin, job.head / jobs.group};
    first_row_ = next.row;
    end_row = (of_keys ? job.queries : job.keys).x + job.end;
  }

  __device__ __forceinline__ void advance() {
    next.row += step_;
    if (next.row >= end_row) next = {first_row_, next.head + 1};
  }

  Corner own, next;
  int end_row;

 private:
  int first_row_, step_;
};

// Where a block's tiles are in shared memory. Tiles are numbered in the order of their arrival.
template <Sweep kSweep, int kHead>
struct TileSlots {
  static constexpr __device__ AttentionTiling tiling() { return attention_tiling(kArchitecture, kSweep, kHead); }
  static constexpr int kRows = attention_tiling(kArchitecture, kSweep, kHead).rows();
  static constexpr int kStep = attention_tiling(kArchitecture, kSweep, kHead).step;
  static constexpr int kSlabs = attention_tiling(kArchitecture, kSweep, kHead).slabs();
  static constexpr int kStages = attention_tiling(kArchitecture, kSweep, kHead).stages;

  static __device__ __forceinline__ Tile<kRows> own(int which) {
    return {shared_base() + which * tiling().own_bytes()};
  }
  static __device__ __forceinline__ Tile<kStep> streamed(unsigned tile, int which) {
    return {shared_base() + tiling().slots_start(which) + tile % tiling().slots(which) * tiling().tile_bytes()};
  }
  // For each of a tile's queries: log2 of its softmax's sum, or if `which` is 1, dot(out, d_out).
  static __device__ __forceinline__ float* statistics(unsigned tile, int which) {
    return reinterpret_cast<float*>(shared_memory + tiling().statistics_start()) + (tile % kStages * 2 + which) * kStep;
  }

  // Run by the first kThreads threads of a group. The sequence's last query stands in for those past its end.
  template <int kThreads>
  static __device__ __forceinline__ void copy_statistics(const AttentionJobs& jobs, const JobTiles& from,
                                                         unsigned tile) {
#pragma unroll 1
    for (int i = threadIdx.x % kThreads; i < 2 * kStep; i += kThreads) {
      const float* value = &jobs.statistics.at(from.next.head, min(from.next.row + i / 2, from.end_row - 1))->x + i % 2;
      float* to = statistics(tile, i % 2) + i / 2;
#if FLOE_ARCHITECTURE >= 80
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(value) : "memory");
#else
      *to = *value;
#endif
    }
  }
};

}  // namespace floe::cuda

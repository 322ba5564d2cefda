#pragma once

// How flash attention's tiles reach shared memory. A block keeps its own rows there and streams the other side's
// past them: by the copy engine on Hopper, by cp.async from Ampere on, and by plain loads on Turing.

#include <cuda.h>

#include "kernels/cuda/mma.cuh"

namespace floe::cuda {

// Forward and QueryGradient own queries and stream keys and values; KeyGradient does the opposite.
enum class Sweep { Forward, QueryGradient, KeyGradient };

struct AttentionTiling {
  int groups;  // of four warps and 64 own rows
  int step;    // streamed rows in a tile
  int stages;  // tiles in flight
  int own_matrices, head_size;

  constexpr __host__ __device__ int threads() const { return 128 * groups; }
  constexpr __host__ __device__ int rows() const { return 64 * groups; }
  constexpr __host__ __device__ int own_bytes() const { return rows() * head_size * 2; }
  constexpr __host__ __device__ int tile_bytes() const { return step * head_size * 2; }
  constexpr __host__ __device__ int tiles_end() const { return own_matrices * own_bytes() + stages * 2 * tile_bytes(); }
  // After the tiles: barriers and counters, then a strip of softmax statistics for each warp.
  constexpr __host__ __device__ int strips_start() const { return tiles_end() + 128; }
  constexpr __host__ __device__ int shared_bytes(Sweep sweep) const {
    return strips_start() + (sweep == Sweep::KeyGradient ? 4 * groups * step * 8 : 0);
  }
};

// Within 64 KiB of shared memory on sm_75, and 99 KiB on sm_86 and sm_89.
constexpr __host__ __device__ AttentionTiling attention_tiling(int architecture, Sweep sweep, int head_size) {
  const int own = sweep == Sweep::Forward ? 1 : 2;
  const bool wide = head_size == 128;
  if (architecture != 90) {
    const int step = wide && sweep != Sweep::Forward ? 32 : 64;
    return {1, step, architecture < 80 ? 1 : 2, own, head_size};
  }
  if (sweep == Sweep::Forward) return {wide ? 2 : 3, 128, 3, own, head_size};
  return {wide || sweep == Sweep::KeyGradient ? 2 : 3, 64, 4, own, head_size};
}

#ifdef __CUDA_ARCH__
constexpr int kArchitecture = __CUDA_ARCH__ / 10;
#else
constexpr int kArchitecture = 0;
#endif

// A matrix that tiles are read from. Rows past a sequence's end are read too, and masked later.
struct TileSource {
  CUtensorMap map;  // Hopper only
  Matrix<uint16_t> matrix;
};

struct Corner {
  int row, column;
};

// `locate(i)` gives the corner of tile i in both streamed matrices.
template <Sweep kSweep, int kHead, class Locate>
class TileStream {
 public:
  static constexpr Sweep kKind = kSweep;
  static constexpr int kRows = attention_tiling(kArchitecture, kSweep, kHead).rows();
  static constexpr int kStep = attention_tiling(kArchitecture, kSweep, kHead).step;
  static constexpr __device__ AttentionTiling tiling() { return attention_tiling(kArchitecture, kSweep, kHead); }

  __device__ __forceinline__ TileStream(const TileSource* own_sources, Corner corner, const TileSource* streamed,
                                        int count, Locate locate)
      : streamed_(streamed), count_(count), locate_(locate) {
#if __CUDA_ARCH__ == 900
    if (threadIdx.x == 0) {
      for (int stage = 0; stage < kStages; ++stage) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier(stage)) : "memory");
        *finished_warps(stage) = 0;
      }
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier(0)),
                   "r"(tiling().own_matrices * tiling().own_bytes())
                   : "memory");
    }
    if (threadIdx.x == 0)
#endif
    {
      for (int i = 0; i < tiling().own_matrices; ++i) copy(own_sources[i], corner, own(i), 0);
      for (int i = 0; i < kStages; ++i) request(i);
    }
    __syncthreads();
  }

  __device__ __forceinline__ int count() const { return count_; }
  __device__ __forceinline__ Tile<kRows> own(int which) const { return {shared_base() + which * tiling().own_bytes()}; }
  __device__ __forceinline__ Tile<kStep> tile(int i, int which) const {
    return {own(tiling().own_matrices).address + (i % kStages * 2 + which) * tiling().tile_bytes()};
  }

  // Waits until tile i has arrived.
  __device__ __forceinline__ void acquire(int i) const {
#if __CUDA_ARCH__ == 900
    asm volatile(
        "{ .reg .pred arrived;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 arrived, [%0], %1;\n"
        "@!arrived bra again; }" ::"r"(barrier(i % kStages)),
        "r"(i / kStages & 1)
        : "memory");
#else
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 1) : "memory");
#endif
    __syncthreads();
#endif
  }

  // Says that this warp is done with tile i. On Hopper the last warp to say so refills its place, and none waits.
  __device__ __forceinline__ void release(int i) const {
#if __CUDA_ARCH__ == 900
    constexpr unsigned kLastWarp = tiling().threads() / 32 - 1;
    if (lane() == 0 && atomicInc(finished_warps(i % kStages), kLastWarp) == kLastWarp) request(i + kStages);
    __syncwarp();
#else
    __syncthreads();
    request(i + kStages);
#endif
  }

 private:
  static constexpr int kStages = attention_tiling(kArchitecture, kSweep, kHead).stages;

  __device__ __forceinline__ uint32_t barrier(int stage) const {
    return shared_base() + tiling().tiles_end() + 8 * stage;
  }
  __device__ __forceinline__ unsigned* finished_warps(int stage) const {
    return reinterpret_cast<unsigned*>(shared_memory + tiling().tiles_end() + 64) + stage;
  }

  __device__ __forceinline__ void request(int i) const {
    if (i < count_) {
#if __CUDA_ARCH__ == 900
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier(i % kStages)),
                   "r"(2 * tiling().tile_bytes())
                   : "memory");
#endif
      for (int which = 0; which < 2; ++which) copy(streamed_[which], locate_(i), tile(i, which), i % kStages);
    }
#if __CUDA_ARCH__ >= 800 && __CUDA_ARCH__ != 900
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
  }

  template <int kTileRows>
  __device__ __forceinline__ void copy(const TileSource& source, Corner corner, Tile<kTileRows> to,
                                       [[maybe_unused]] int stage) const {
#if __CUDA_ARCH__ == 900
#pragma unroll
    for (int column = 0; column < kHead; column += 64) {
      asm volatile(
          "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::
              "r"(to.at(0, column)),
          "l"(&source.map), "r"(corner.column + column), "r"(corner.row), "r"(barrier(stage))
          : "memory");
    }
#else
    constexpr int kRowsAtOnce = tiling().threads() * 8 / kHead;
#pragma unroll
    for (int first = 0; first < kTileRows; first += kRowsAtOnce) {
      const int row = first + threadIdx.x * 8 / kHead, column = threadIdx.x * 8 % kHead;
      const uint16_t* from = source.matrix.at(min(corner.row + row, source.matrix.rows - 1), corner.column + column);
#if __CUDA_ARCH__ >= 800
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to.at(row, column)), "l"(from) : "memory");
#else
      to.put(row, column, load_raw(from));
#endif
    }
#endif
  }

  const TileSource* streamed_;
  int count_;
  Locate locate_;
};

}  // namespace floe::cuda

#pragma once

// Flash attention's two products. On Hopper they are asynchronous products of a group of four warps (wgmma); elsewhere
// each warp does its own. Accumulators are laid out alike (mma.cuh).

#include "kernels/cuda/attention_jobs.cuh"
#include "kernels/cuda/hopper.cuh"

namespace floe::cuda {

// A warp's 16 rows, in registers.
template <int kColumns>
struct Fragments {
  __device__ __forceinline__ uint4 left(int, int column) const { return parts[column / 16]; }
  uint4 parts[kColumns / 16];
};

// scores [own rows, streamed rows] = own streamed'. `own` is a group's tile, or Fragments.
template <class T, int kHead, class Own, int kStep>
__device__ __forceinline__ void score_as_warp(float (&scores)[kStep / 2], const Own& own, Tile<kStep> streamed) {
  for (float& value : scores) value = 0;
#pragma unroll
  for (int k = 0; k < kHead; k += 16) {
    const uint4 rows = own.left(warp() % 4 * 16, k);
#pragma unroll
    for (int n = 0; n < kStep; n += 16) mma<T>(scores + n / 2, rows, streamed.right(n, k));
  }
}

#if FLOE_ARCHITECTURE == 90

template <class T, int kHead, int kStep>
__device__ __forceinline__ void score(float (&scores)[kStep / 2], const Fragments<kHead>& own, Tile<kStep> streamed) {
  const uint64_t b = describe_tile(streamed.address, 16);
  wgmma<T, false, false>(scores, own.parts[0], b);
#pragma unroll
  for (int k = 16; k < kHead; k += 16) {
    wgmma<T, true, false>(scores, own.parts[k / 16], b + (k / 64 * streamed.kPanelBytes + k % 64 * 2) / 16);
  }
}

// sum [64, 64] = a' b
template <class T, int kRows>
__device__ __forceinline__ void mix_turned(float (&sum)[32], Tile<kRows> a, Tile<kRows> b) {
  const uint64_t left = describe_tile(a.address, a.kPanelBytes), right = describe_tile(b.address, b.kPanelBytes);
  wgmma_turned<T, false>(sum, left, right);
#pragma unroll
  for (int k = 16; k < kRows; k += 16) wgmma_turned<T, true>(sum, left + k * 128 / 16, right + k * 128 / 16);
}

#endif

// The same, in the fastest way that the GPU has.
template <class T, int kHead, int kRows, int kStep>
__device__ __forceinline__ void score(float (&scores)[kStep / 2], Tile<kRows> own, Tile<kStep> streamed) {
#if FLOE_ARCHITECTURE == 90
  const uint64_t a = describe_tile(own.address, 16), b = describe_tile(streamed.address, 16);
  wgmma<T, false>(scores, a, b);
#pragma unroll
  for (int k = 16; k < kHead; k += 16) {
    wgmma<T, true>(scores, a + (k / 64 * own.kPanelBytes + k % 64 * 2) / 16,
                   b + (k / 64 * streamed.kPanelBytes + k % 64 * 2) / 16);
  }
#else
  score_as_warp<T, kHead>(scores, own, streamed);
#endif
}

// sum [own rows, some slabs of the head] += weights [own rows, streamed rows] streamed
template <class T, int kHead, int kSlabs, int kStep>
__device__ __forceinline__ void mix(float (&sum)[kSlabs][Slabs<kHead>::kColumns / 2],
                                    const uint32_t (&weights)[kStep / 4], Tile<kStep> streamed, int first_slab) {
  if (kSlabs < Slabs<kHead>::kCount) streamed.address += first_slab * streamed.kPanelBytes;
#pragma unroll
  for (int k = 0; k < kStep; k += 16) {
    const uint4 rows{weights[k / 4], weights[k / 4 + 1], weights[k / 4 + 2], weights[k / 4 + 3]};
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#if FLOE_ARCHITECTURE == 90
      const uint64_t panels = describe_tile(streamed.address, Slabs<kHead>::kCount * streamed.kPanelBytes);
      wgmma<T, true, true>(sum[slab], rows, panels + (slab * streamed.kPanelBytes + k * 128) / 16);
#else
#pragma unroll
      for (int n = 0; n < (kHead < 128 ? kHead : 128); n += 16)
        mma<T>(sum[slab] + n / 2, rows, streamed.right_turned(k, Slabs<kHead>::column(slab, n)));
#endif
    }
  }
}

}  // namespace floe::cuda

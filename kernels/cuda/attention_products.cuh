#pragma once

// Flash attention's two products, and the loop that alternates them. On Hopper they are asynchronous products of a
// group of four warps (wgmma); elsewhere each warp does its own. Accumulators are laid out alike (mma.cuh).

#include "kernels/cuda/attention_tiles.cuh"

namespace floe::cuda {

#if __CUDA_ARCH__ == 900

// Describes swizzled rows at `address` to the tensor cores: 8 rows are 1,024 bytes, and panels are panel_bytes apart.
__device__ __forceinline__ uint64_t describe_tile(uint32_t address, uint32_t panel_bytes) {
  return uint64_t{1} << 62 | uint64_t{1024 >> 4} << 32 | (panel_bytes >> 4 << 16 | address >> 4);
}

// clang-format off
#define FLOE_SUMS_8(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3]), \
                       "+f"(sum[i + 4]), "+f"(sum[i + 5]), "+f"(sum[i + 6]), "+f"(sum[i + 7])
#define FLOE_SUMS_32(i) FLOE_SUMS_8(i), FLOE_SUMS_8(i + 8), FLOE_SUMS_8(i + 16), FLOE_SUMS_8(i + 24)
#define FLOE_LOW_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
                    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FLOE_HIGH_32 "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
                     "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FLOE_WGMMA_AS(type, operands_64, operands_128, ...)                                                \
  if constexpr (kCount == 32) {                                                                            \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {" FLOE_LOW_32 "}, "        \
                 operands_64 ";" : FLOE_SUMS_32(0) : __VA_ARGS__);                                         \
  } else {                                                                                                 \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" FLOE_LOW_32 ", "        \
                 FLOE_HIGH_32 "}, " operands_128 ";" : FLOE_SUMS_32(0), FLOE_SUMS_32(32) : __VA_ARGS__);   \
  }
#define FLOE_WGMMA(...) \
  if constexpr (std::is_same_v<T, half>) { FLOE_WGMMA_AS("f16", __VA_ARGS__) } else { FLOE_WGMMA_AS("bf16", __VA_ARGS__) }

// sum (+)= a b', both in shared memory
template <class T, bool kAdd, int kCount>
__device__ __forceinline__ void wgmma(float (&sum)[kCount], uint64_t a, uint64_t b) {
  FLOE_WGMMA("%32, %33, %34, 1, 1, 0, 0", "%64, %65, %66, 1, 1, 0, 0", "l"(a), "l"(b), "n"(kAdd ? 1 : 0))
}

// sum += a b, with a in registers
template <class T, int kCount>
__device__ __forceinline__ void wgmma(float (&sum)[kCount], const uint32_t* a, uint64_t b) {
  FLOE_WGMMA("{%32, %33, %34, %35}, %36, 1, 1, 1, 1", "{%64, %65, %66, %67}, %68, 1, 1, 1, 1",
             "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
}
// clang-format on

#endif

// scores [own rows, streamed rows] = own streamed'
template <class T, int kHead, int kRows, int kStep>
__device__ __forceinline__ void score(float (&scores)[kStep / 2], Tile<kRows> own, Tile<kStep> streamed) {
#if __CUDA_ARCH__ == 900
  const int group = __shfl_sync(kWholeWarp, threadIdx.x / 128, 0);  // tells the compiler that it is uniform
  const uint64_t a = describe_tile(own.address + group * 64 * 128, 16), b = describe_tile(streamed.address, 16);
  wgmma<T, false>(scores, a, b);
#pragma unroll
  for (int k = 16; k < kHead; k += 16) {
    wgmma<T, true>(scores, a + (k / 64 * own.kPanelBytes + k % 64 * 2) / 16,
                   b + (k / 64 * streamed.kPanelBytes + k % 64 * 2) / 16);
  }
#else
  for (float& value : scores) value = 0;
#pragma unroll
  for (int k = 0; k < kHead; k += 16) {
    const uint4 rows = own.left(16 * warp(), k);
#pragma unroll
    for (int n = 0; n < kStep; n += 16) mma<T>(scores + n / 2, rows, streamed.right(n, k));
  }
#endif
}

// sum [own rows, head] += weights [own rows, streamed rows] streamed
template <class T, int kHead, int kStep>
__device__ __forceinline__ void mix(float (&sum)[kHead / 2], const uint32_t (&weights)[kStep / 4],
                                    Tile<kStep> streamed) {
#pragma unroll
  for (int k = 0; k < kStep; k += 16) {
    const uint32_t* at = weights + k / 4;
#if __CUDA_ARCH__ == 900
    wgmma<T>(sum, at, describe_tile(streamed.address, streamed.kPanelBytes) + k * 128 / 16);
#else
#pragma unroll
    for (int n = 0; n < kHead; n += 16) mma<T>(sum + n / 2, {at[0], at[1], at[2], at[3]}, streamed.right_turned(k, n));
#endif
  }
}

// Keeps the compiler from moving work on these registers across the start or end of asynchronous products.
template <int kCount>
__device__ __forceinline__ void pin(float (&values)[kCount]) {
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}
template <int kCount>
__device__ __forceinline__ void pin(uint32_t (&values)[kCount]) {
  for (uint32_t& value : values) asm volatile("" : "+r"(value)::"memory");
}

// For each tile i: score_tile(i), then weigh(i) turns scores into weights, then mix_tile(i). `registers` are the
// arrays that the products read and write.
template <class Stream, class Score, class Weigh, class Mix, class... Registers>
__device__ __forceinline__ void sweep(const Stream& tiles, const Score& score_tile, const Weigh& weigh,
                                      const Mix& mix_tile, [[maybe_unused]] Registers&... registers) {
#if __CUDA_ARCH__ == 900
  // One group's products should hide another's exponentials. They drift into that by themselves, except in the key
  // sweep, where they take turns.
  constexpr int kGroups = Stream::kKind == Sweep::KeyGradient ? Stream::tiling().groups : 1;
  const int group = threadIdx.x / 128;
  const auto pass_turn = [&] { asm volatile("bar.arrive %0, 256;" ::"r"(1 + (group + 1) % kGroups) : "memory"); };
  const auto multiply = [&](bool last, const auto& products) {
    (pin(registers), ...);
    if (kGroups > 1) asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    products();
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    if (kGroups > 1 && !(last && group == kGroups - 1)) pass_turn();
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    (pin(registers), ...);
  };
  if (kGroups > 1 && group == kGroups - 1) pass_turn();
  const int last = tiles.count() - 1;
  tiles.acquire(0);
  multiply(false, [&] { score_tile(0); });
  for (int i = 0; i < last; ++i) {
    weigh(i);
    tiles.acquire(i + 1);
    multiply(false, [&] {
      mix_tile(i);
      score_tile(i + 1);
    });
    tiles.release(i);
  }
  weigh(last);
  multiply(true, [&] { mix_tile(last); });
#else
  for (int i = 0; i < tiles.count(); ++i) {
    tiles.acquire(i);
    score_tile(i);
    weigh(i);
    mix_tile(i);
    tiles.release(i);
  }
#endif
}

}  // namespace floe::cuda

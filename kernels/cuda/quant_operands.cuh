#pragma once

// The operands of decoding's products, as their 512 threads keep them in shared memory.

#include "kernels/cuda/frozen.cuh"
#include "kernels/cuda/mma.cuh"

namespace floe::cuda {

// The two 4-bit values of each byte, [256, 32] at the start of shared memory: each lane has a copy in its own bank.
// They are scaled at 16 bits, as in bitsandbytes' own kernel for one row.
template <class T>
class PairTable {
 public:
  static constexpr int kBytes = 256 * 32 * 4;

  static __device__ __forceinline__ uint32_t pair_of_thread(const QuantTables* tables) {
    return tables == nullptr ? 0 : pack<T>(tables->values[threadIdx.x / 32], tables->values[threadIdx.x / 2 % 16]);
  }
  static __device__ __forceinline__ void put(uint32_t pair) {
    for (int i = 0; i < 4; ++i)
      put_shared(shared_base() + threadIdx.x * 64 + (i + lane() / 2) % 4 * 16, {pair, pair, pair, pair});
  }

  // `scale` is in both halves.
  __device__ __forceinline__ uint4 decode(uint32_t codes, uint32_t scale) const {
    const auto scaled = [&](int byte) {
      using Pair = std::conditional_t<std::is_same_v<T, half>, half2, __nv_bfloat162>;
      uint32_t pair;  // the compiler would take one more instruction over the address
      asm volatile("{ .reg .b32 at; mad.lo.u32 at, %1, 128, %2; ld.shared.b32 %0, [at]; }"
                   : "=r"(pair)
                   : "r"(__byte_perm(codes, 0, 0x4440 + byte)), "r"(own_));
      const Pair product = __hmul2(reinterpret_cast<const Pair&>(pair), reinterpret_cast<const Pair&>(scale));
      return reinterpret_cast<const uint32_t&>(product);
    };
    return {scaled(0), scaled(1), scaled(2), scaled(3)};
  }

 private:
  uint32_t own_ = __shfl_sync(kWholeWarp, shared_base() + 4 * lane(), lane());
};

// A product does not care in which order the depth comes, so a lane takes 32 neighbouring values of both operands.
// With 16 spare bytes after each 128 of a token, and tokens 32 bytes apart among the banks, lanes then meet in none.
inline __host__ __device__ int token_offset(unsigned column) { return 2 * column + column / 64 * 16; }
inline __host__ __device__ int token_pitch(int columns) { return (token_offset(columns) + 95) / 128 * 128 + 32; }

// Of eight columns in each of two rows, and of a token.
template <class T>
__device__ __forceinline__ void multiply_eights(float* sums, uint4 upper, uint4 lower, uint4 token) {
  mma<T>(sums, {upper.x, lower.x, upper.y, lower.y}, token.x, token.y);
  mma<T>(sums, {upper.z, lower.z, upper.w, lower.w}, token.z, token.w);
}

}  // namespace floe::cuda

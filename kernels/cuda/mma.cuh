#pragma once

// Warp-level tensor-core products on tiles in shared memory. Before Turing, shuffles stand in for the instructions.
//
// A warp accumulates 16 rows. For each 8 columns, lane l holds four floats: columns 2 * (l % 4) and the next, of row
// l / 4 and then of row l / 4 + 8. Packed in pairs, 16 accumulated columns are the left operand of the next product.

#include "kernels/cuda/common.cuh"

namespace floe::cuda {

extern __shared__ __align__(1024) uint8_t shared_memory[];

__device__ __forceinline__ uint32_t shared_address(const void* at) { return __cvta_generic_to_shared(at); }
__device__ __forceinline__ uint32_t shared_base() { return shared_address(shared_memory); }
__device__ __forceinline__ int lane() { return threadIdx.x % 32; }
__device__ __forceinline__ int warp() { return threadIdx.x / 32; }
// The first lane's value. It tells the compiler that the warp stays together, and can keep the value in one register.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

__device__ __forceinline__ void put_shared(uint32_t to, uint4 raw) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(raw.x), "r"(raw.y), "r"(raw.z), "r"(raw.w)
               : "memory");
}

__device__ __forceinline__ uint4 get_shared(uint32_t from) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(from)
               : "memory");
  return v;
}

// Of 16 bytes; in the background from Ampere on.
__device__ __forceinline__ void copy_to_shared(uint32_t to, const void* from) {
#if FLOE_ARCHITECTURE >= 80
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
#else
  put_shared(to, load_raw(from));
#endif
}

// Groups a thread's background copies to shared memory, and waits for all but the latest groups. From Ampere on.
__device__ __forceinline__ void commit_copies() {
#if FLOE_ARCHITECTURE >= 80
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}
template <int kCommitsLeft>
__device__ __forceinline__ void await_copies() {
#if FLOE_ARCHITECTURE >= 80
  asm volatile("cp.async.wait_group %0;" ::"n"(kCommitsLeft) : "memory");
#endif
}

// An 8 x 8 matrix of which lane l holds columns 2 * (l % 4) and the next, of row l / 4.
__device__ __forceinline__ uint32_t transposed(uint32_t pair) {
#if FLOE_ARCHITECTURE >= 75
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
#else
  const int holder = lane() % 4 * 8 + lane() / 8;
  return __byte_perm(__shfl_sync(kWholeWarp, pair, holder), __shfl_sync(kWholeWarp, pair, holder + 4),
                     (lane() & 4) != 0 ? 0x7632 : 0x5410);
#endif
}

// Four 8 x 8 matrices, each row from the address that one lane gives.
template <bool kTurned>
__device__ __forceinline__ uint4 load_operand(uint32_t from) {
  uint4 v;
#if FLOE_ARCHITECTURE < 75
  const auto matrix = [&](int index) {
    const uint32_t at = __shfl_sync(kWholeWarp, from, 8 * index + lane() / 4) + lane() % 4 * 4;
    uint32_t pair;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(pair) : "r"(at) : "memory");
    return kTurned ? transposed(pair) : pair;
  };
  v = {matrix(0), matrix(1), matrix(2), matrix(3)};
#else
  if constexpr (kTurned) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(from)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(from)
                 : "memory");
  }
#endif
  return v;
}

// 16-bit values in panels of 64 columns, each row's 16-byte chunks permuted against bank conflicts. It is the
// 128-byte swizzle that Hopper's copy engine writes and its tensor cores read.
template <int kRows>
struct Tile {
  static constexpr int kPanelBytes = kRows * 128;
  uint32_t address;

  __device__ __forceinline__ uint32_t at(int row, int column) const {
    return address + column / 64 * kPanelBytes + row * 128 + ((column / 8 ^ row) & 7) * 16;
  }

  // The same tile, starting a multiple of 8 rows further down.
  __device__ __forceinline__ Tile below(int rows) const { return {address + rows * 128}; }

  __device__ __forceinline__ void put(int row, int column, uint4 raw) const { put_shared(at(row, column), raw); }

  // 16 x 16 operands from the corner (row, column). A left one is stored [m, k] and a right one [n, k], or the
  // other way round if turned.
  __device__ __forceinline__ uint4 left(int row, int column) const {
    return load_operand<false>(rows_first(row, column));
  }
  __device__ __forceinline__ uint4 right(int row, int column) const {
    return load_operand<false>(columns_first(row, column));
  }
  __device__ __forceinline__ uint4 left_turned(int row, int column) const {
    return load_operand<true>(columns_first(row, column));
  }
  __device__ __forceinline__ uint4 right_turned(int row, int column) const {
    return load_operand<true>(rows_first(row, column));
  }

  // Stores what left() loads. From Hopper on.
  __device__ __forceinline__ void put_left(int row, int column, uint4 v) const {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(rows_first(row, column)),
                 "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
                 : "memory");
  }
  __device__ __forceinline__ void put_left_turned(int row, int column, uint4 v) const {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(columns_first(row, column)),
        "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
        : "memory");
  }

 private:
  __device__ __forceinline__ uint32_t rows_first(int row, int column) const {
    return shifted(row, column, lane() % 16, lane() / 16 * 8);
  }
  __device__ __forceinline__ uint32_t columns_first(int row, int column) const {
    return shifted(row, column, lane() % 8 + lane() / 16 * 8, lane() & 8);
  }
  // at(row + down, column + right) for a corner on multiples of 16, written so that corners share registers.
  __device__ __forceinline__ uint32_t shifted(int row, int column, int down, int right) const {
    return address + column / 64 * kPanelBytes + row * 128 + (Tile{0}.at(down, right) ^ column % 64 * 2);
  }
};

// sum[0..4) += a [16, 8] times b [8, 8], without tensor cores: a lane fetches its two rows and columns from the others.
__device__ __forceinline__ void plain_mma(float* sum, uint32_t upper, uint32_t lower, uint32_t b) {
  const auto pair_of = [](uint32_t pairs, int holder) { return unpack<half>(__shfl_sync(kWholeWarp, pairs, holder)); };
#pragma unroll 1
  for (int k = 0; k < 4; ++k) {
    const int row = lane() / 4 * 4 + k, column = lane() % 4 * 8 + k;
    const float2 rows[2] = {pair_of(upper, row), pair_of(lower, row)};
    const float2 columns[2] = {pair_of(b, column), pair_of(b, column + 4)};
#pragma unroll
    for (int i = 0; i < 4; ++i) sum[i] += rows[i / 2].x * columns[i % 2].x + rows[i / 2].y * columns[i % 2].y;
  }
}

// sum[0..4) += a [16, 16] times b [16, 8]. Before Ampere there is only fp16, in two halves.
template <class T>
__device__ __forceinline__ void mma(float* sum, uint4 a, uint32_t b0, uint32_t b1) {
#define FLOE_SUMS "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
#if FLOE_ARCHITECTURE >= 80
#define FLOE_MMA(type)                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : FLOE_SUMS                                                            \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, half>) {
    FLOE_MMA("f16");
  } else {
    FLOE_MMA("bf16");
  }
#else
#if FLOE_ARCHITECTURE < 75
#define FLOE_MMA(a0, a1, b) plain_mma(sum, a0, a1, b)
#else
#define FLOE_MMA(a0, a1, b)                                                                                  \
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : FLOE_SUMS                                                                                            \
      : "r"(a0), "r"(a1), "r"(b))
#endif
  if constexpr (std::is_same_v<T, half>) {
    FLOE_MMA(a.x, a.y, b0);
    FLOE_MMA(a.z, a.w, b1);
  } else {
    __trap();
  }
#endif
#undef FLOE_MMA
#undef FLOE_SUMS
}

// sum[0..8) += a [16, 16] times b [16, 16]
template <class T>
__device__ __forceinline__ void mma(float* sum, uint4 a, uint4 b) {
  mma<T>(sum, a, b.x, b.y);
  mma<T>(sum + 4, a, b.z, b.w);
}

// Calls write(row within the warp's 16, column, 8 packed values): four lanes trade pairs, so that each has 16 bytes.
template <class T, int kCount, class Write>
__device__ __forceinline__ void write_accumulator(const float (&sum)[kCount], const Write& write) {
  const auto trade = [](uint32_t& low, uint32_t& high, int bit) {
    const bool upper = (lane() & bit) != 0;
    const uint32_t received = __shfl_xor_sync(kWholeWarp, upper ? low : high, bit);
    low = upper ? received : low;
    high = upper ? high : received;
  };
#pragma unroll
  for (int first = 0; first < kCount; first += 16) {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const float* at = sum + first + 2 * lower;
      uint4 v{pack<T>(at[0], at[1]), pack<T>(at[4], at[5]), pack<T>(at[8], at[9]), pack<T>(at[12], at[13])};
      trade(v.x, v.y, 1);
      trade(v.z, v.w, 1);
      trade(v.x, v.z, 2);
      trade(v.y, v.w, 2);
      write(lane() / 4 + 8 * lower, 2 * first + lane() % 4 * 8, v);
    }
  }
}

}  // namespace floe::cuda

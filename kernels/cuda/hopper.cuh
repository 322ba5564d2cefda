#pragma once

// Hopper's barriers, its copy engine, and the asynchronous products of a group of four warps (wgmma).

#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/tensor_map.h"

#if FLOE_ARCHITECTURE == 90
namespace floe::cuda {

// An mbarrier in shared memory. Its uses are numbered from 0. Each thread whose loads or stores it orders arrives
// itself: one lane for a warp is no faster, and racecheck cannot follow that.
struct alignas(8) Barrier {
  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  __device__ __forceinline__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  __device__ __forceinline__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ __forceinline__ void arrive_for(int arrivals) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  // Once for a warp, at this barrier of both blocks of a cluster.
  __device__ __forceinline__ void arrive_as_warp_in_pair() {
    __syncwarp();
    asm volatile(
        "{ .reg .pred chosen; .reg .b32 there;\n"
        "setp.lt.s32 chosen, %1, 2;\n"
        "@chosen mapa.shared::cluster.u32 there, %0, %1;\n"
        "@chosen mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(shared_address(this)),
        "r"(lane())
        : "memory");
  }
  // Returns at once for the use before the first.
  __device__ __forceinline__ void wait(unsigned use) const {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(shared_address(this)),
        "r"(use & 1)
        : "memory");
  }

  uint64_t state;
};

// The address of the same place in another block of this cluster.
__device__ __forceinline__ uint32_t address_in_block(int block, const void* at) {
  uint32_t address = 0;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(at)), "r"(block));
  return address;
}

// The value's bytes count at that block's `arrived`. Needs no fence.
__device__ __forceinline__ void send_to_block(int block, float* to, float value, Barrier& arrived) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(
                   address_in_block(block, to)),
               "f"(value), "r"(address_in_block(block, &arrived))
               : "memory");
}
__device__ __forceinline__ void send_to_block(int block, float4* to, float4 v, Barrier& arrived) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                   address_in_block(block, to)),
               "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(address_in_block(block, &arrived))
               : "memory");
}

// Starts copying the map's box at (row, column) to shared memory. Its bytes count at `full`.
__device__ __forceinline__ void load_box(const CUtensorMap& map, int row, int column, uint32_t to, Barrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          to),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&full))
      : "memory");
}

// The same, to both blocks of a cluster.
__device__ __forceinline__ void load_box_in_pair(const CUtensorMap& map, int row, int column, uint32_t to,
                                                 Barrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&full)), "h"(uint16_t{3})
      : "memory");
}

__device__ __forceinline__ void store_box(const CUtensorMap& map, int row, int column, uint32_t from) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map), "r"(column),
               "r"(row), "r"(from)
               : "memory");
}

__device__ __forceinline__ void add_box(const CUtensorMap& map, int row, int column, uint32_t from) {
  asm volatile("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
               "r"(column), "r"(row), "r"(from)
               : "memory");
}

// Loading and storing for a panels_map().
__device__ __forceinline__ void load_panels(const CUtensorMap& map, int row, int panel, uint32_t to, Barrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {0, %2, %3}], [%4];" ::
          "r"(to),
      "l"(&map), "r"(row), "r"(panel), "r"(shared_address(&full))
      : "memory");
}
__device__ __forceinline__ void store_panels(const CUtensorMap& map, int row, int panel, uint32_t from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {0, %1, %2}], [%3];" ::"l"(&map), "r"(row),
               "r"(panel), "r"(from)
               : "memory");
}
__device__ __forceinline__ void prefetch_panels(const CUtensorMap& map, int row, int panel) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {0, %1, %2}];" ::"l"(&map), "r"(row), "r"(panel));
}

// Until this thread's stores by the copy engine have read their shared memory.
__device__ __forceinline__ void await_stores() {
  asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Shows this thread's writes to shared memory to the copy engine.
__device__ __forceinline__ void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ __forceinline__ int group() { return uniform(threadIdx.x / 128); }

// Deals a product's tiles out to clusters of that many blocks, and calls body(turn, line, place in the line) for this
// one's. They go across a band of lines before they move along it, so that those in work at one time form a square,
// whose operands stay in cache.
template <class Body>
__device__ __forceinline__ void for_each_in_bands(int lines, int length, int cluster, const Body& body) {
  constexpr int kBand = 8;
  unsigned turn = 0;
#pragma unroll 1
  for (int tile = blockIdx.x / cluster; tile < lines * length; tile += gridDim.x / cluster) {
    const int first = tile / (kBand * length) * kBand, width = min(kBand, lines - first),
              within = tile - first * length;
    body(turn++, first + within % width, within / width);
  }
}

__device__ __forceinline__ void start_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kCommitsLeft>
__device__ __forceinline__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kCommitsLeft) : "memory");
}

// Keeps the compiler from moving work on these registers across the start or end of products.
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ __forceinline__ void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
template <class Value, int kCount>
__device__ __forceinline__ void pin(Value (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin(values[i]);
}

// Describes swizzled rows at `address` to the tensor cores: 8 rows are 1,024 bytes, and panels are panel_bytes apart.
// In a cluster, an address's high bits are its block's number.
__device__ __forceinline__ uint64_t describe_tile(uint32_t address, uint32_t panel_bytes) {
  uint64_t description = 0;  // hidden from the compiler, which would make each offset to it two instructions
  asm("mov.b64 %0, {%1, %2};"
      : "=l"(description)
      : "r"(panel_bytes >> 4 << 16 | (address & 0x3ffff) >> 4), "n"(1 << 30 | 1024 >> 4));
  return description;
}

// clang-format off
#define FLOE_SUMS_8(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3]), \
                       "+f"(sum[i + 4]), "+f"(sum[i + 5]), "+f"(sum[i + 6]), "+f"(sum[i + 7])
#define FLOE_SUMS_EIGHT FLOE_SUMS_8(0)
#define FLOE_SUMS_16 FLOE_SUMS_8(0), FLOE_SUMS_8(8)
#define FLOE_SUMS_32 FLOE_SUMS_16, FLOE_SUMS_8(16), FLOE_SUMS_8(24)
#define FLOE_SUMS_48 FLOE_SUMS_32, FLOE_SUMS_8(32), FLOE_SUMS_8(40)
#define FLOE_SUMS_64 FLOE_SUMS_48, FLOE_SUMS_8(48), FLOE_SUMS_8(56)
#define FLOE_SUMS_96 FLOE_SUMS_64, FLOE_SUMS_8(64), FLOE_SUMS_8(72), FLOE_SUMS_8(80), FLOE_SUMS_8(88)
#define FLOE_SUMS_128 FLOE_SUMS_96, FLOE_SUMS_8(96), FLOE_SUMS_8(104), FLOE_SUMS_8(112), FLOE_SUMS_8(120)
#define FLOE_NAMES_EIGHT "%0, %1, %2, %3, %4, %5, %6, %7"
#define FLOE_NAMES_16 FLOE_NAMES_EIGHT ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FLOE_NAMES_32 FLOE_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FLOE_NAMES_48 FLOE_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define FLOE_NAMES_64 FLOE_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FLOE_NAMES_92 FLOE_NAMES_64 ", " \
    "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
    "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91"
#define FLOE_NAMES_96 FLOE_NAMES_92 ", %92, %93, %94, %95"
#define FLOE_NAMES_100 FLOE_NAMES_96 ", %96, %97, %98, %99"
#define FLOE_NAMES_104 FLOE_NAMES_100 ", %100, %101, %102, %103"
#define FLOE_NAMES_128 FLOE_NAMES_104 ", %104, %105, %106, %107, %108, %109, %110, %111, " \
    "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define FLOE_WGMMA_AS(type, columns, count, operands, ...)                                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type         \
               " {" FLOE_NAMES_##count "}, " operands ";" : FLOE_SUMS_##count : __VA_ARGS__)
#define FLOE_WGMMA(columns, ...)                                                             \
  if constexpr (2 * kCount != columns) {}                                                    \
  else if constexpr (std::is_same_v<T, half>) FLOE_WGMMA_AS("f16", columns, __VA_ARGS__);    \
  else FLOE_WGMMA_AS("bf16", columns, __VA_ARGS__)

// sum (+)= a b', or a b if b is turned, both in shared memory
template <class T, bool kAdd, bool kTurned = false, int kCount>
__device__ __forceinline__ void wgmma(float (&sum)[kCount], uint64_t a, uint64_t b) {
  static_assert(kCount == 8 || kCount == 16 || kCount == 32 || kCount == 48 || kCount == 64 || kCount == 128);
  FLOE_WGMMA(16, EIGHT, "%8, %9, %10, 1, 1, 0, %11", "l"(a), "l"(b), "n"(+kAdd), "n"(+kTurned));
  FLOE_WGMMA(32, 16, "%16, %17, %18, 1, 1, 0, %19", "l"(a), "l"(b), "n"(+kAdd), "n"(+kTurned));
  FLOE_WGMMA(64, 32, "%32, %33, %34, 1, 1, 0, %35", "l"(a), "l"(b), "n"(+kAdd), "n"(+kTurned));
  FLOE_WGMMA(96, 48, "%48, %49, %50, 1, 1, 0, %51", "l"(a), "l"(b), "n"(+kAdd), "n"(+kTurned));
  FLOE_WGMMA(128, 64, "%64, %65, %66, 1, 1, 0, %67", "l"(a), "l"(b), "n"(+kAdd), "n"(+kTurned));
  FLOE_WGMMA(256, 128, "%128, %129, %130, 1, 1, 0, %131", "l"(a), "l"(b), "n"(+kAdd), "n"(+kTurned));
}

// sum (+)= a' b, both in shared memory
template <class T, bool kAdd, int kCount>
__device__ __forceinline__ void wgmma_turned(float (&sum)[kCount], uint64_t a, uint64_t b) {
  static_assert(kCount == 32);
  FLOE_WGMMA(64, 32, "%32, %33, %34, 1, 1, 1, 1", "l"(a), "l"(b), "n"(+kAdd));
}

// sum (+)= a b', or a b if b is turned, with a in registers
template <class T, bool kAdd, bool kTurned, int kCount>
__device__ __forceinline__ void wgmma(float (&sum)[kCount], uint4 a, uint64_t b) {
  static_assert(kCount == 16 || kCount == 32 || kCount == 64 || kCount == 96 || kCount == 128);
  FLOE_WGMMA(32, 16, "{%16, %17, %18, %19}, %20, %21, 1, 1, %22",
             "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(+kAdd), "n"(+kTurned));
  FLOE_WGMMA(192, 96, "{%96, %97, %98, %99}, %100, %101, 1, 1, %102",
             "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(+kAdd), "n"(+kTurned));
  FLOE_WGMMA(64, 32, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38",
             "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(+kAdd), "n"(+kTurned));
  FLOE_WGMMA(128, 64, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70",
             "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(+kAdd), "n"(+kTurned));
  FLOE_WGMMA(256, 128, "{%128, %129, %130, %131}, %132, %133, 1, 1, %134",
             "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(+kAdd), "n"(+kTurned));
}

// sum (+)= a b', or a' b' if a is turned, both in shared memory. b has kRows rows, and the sums beyond them stay.
#define FLOE_WGMMA_ROWS_AS(type, rows, count)                                                          \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %106, 0;\n"                                         \
               "wgmma.mma_async.sync.aligned.m64n" #rows "k16.f32." type "." type                      \
               " {" FLOE_NAMES_##count "}, %104, %105, add, 1, 1, %107, 0; }"                          \
               : FLOE_SUMS_96, FLOE_SUMS_8(96) : "l"(a), "l"(b), "r"(add), "n"(+kTurned))
#define FLOE_WGMMA_ROWS(rows, count)                                                                   \
  if constexpr (kRows != rows) {}                                                                      \
  else if constexpr (std::is_same_v<T, half>) FLOE_WGMMA_ROWS_AS("f16", rows, count);                  \
  else FLOE_WGMMA_ROWS_AS("bf16", rows, count)
template <class T, int kRows, bool kTurned>
__device__ __forceinline__ void wgmma_rows(float (&sum)[104], uint64_t a, uint64_t b, int add) {
  static_assert(kRows == 184 || kRows == 192 || kRows == 200 || kRows == 208);
  FLOE_WGMMA_ROWS(184, 92);
  FLOE_WGMMA_ROWS(192, 96);
  FLOE_WGMMA_ROWS(200, 100);
  FLOE_WGMMA_ROWS(208, 104);
}

// sum (+)= a b' for 32 columns of int8 or E4M3 codes in shared memory.
#define FLOE_BITS_4(i) "+r"(sum[i]), "+r"(sum[i + 1]), "+r"(sum[i + 2]), "+r"(sum[i + 3])
#define FLOE_BITS_16(i) FLOE_BITS_4(i), FLOE_BITS_4(i + 4), FLOE_BITS_4(i + 8), FLOE_BITS_4(i + 12)
#define FLOE_BITS_32 FLOE_BITS_16(0), FLOE_BITS_16(16)
#define FLOE_BITS_96 FLOE_BITS_32, FLOE_BITS_16(32), FLOE_BITS_16(48), FLOE_BITS_16(64), FLOE_BITS_16(80)
#define FLOE_BITS_128 FLOE_BITS_96, FLOE_BITS_16(96), FLOE_BITS_16(112)
#define FLOE_WGMMA_CODES_AS(types, signs, columns, count, operands, added, ...)                                  \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " added ", 0;\n"                                              \
               "wgmma.mma_async.sync.aligned.m64n" #columns "k32." types " {" FLOE_NAMES_##count "}, " operands  \
               ", add" signs "; }" : __VA_ARGS__ : "l"(a), "l"(b), "r"(add))
#define FLOE_WGMMA_CODES(columns, count, operands, added)                                                        \
  if constexpr (kCount != count) {}                                                                              \
  else if constexpr (std::is_same_v<Sum, float>)                                                                 \
    FLOE_WGMMA_CODES_AS("f32.e4m3.e4m3", ", 1, 1", columns, count, operands, added, FLOE_SUMS_##count);          \
  else FLOE_WGMMA_CODES_AS("s32.s8.s8", "", columns, count, operands, added, FLOE_BITS_##count)
template <class Sum, int kCount>
__device__ __forceinline__ void wgmma_codes(Sum (&sum)[kCount], uint64_t a, uint64_t b, int add) {
  static_assert(kCount == 32 || kCount == 96 || kCount == 128);
  FLOE_WGMMA_CODES(64, 32, "%32, %33", "%34");
  FLOE_WGMMA_CODES(192, 96, "%96, %97", "%98");
  FLOE_WGMMA_CODES(256, 128, "%128, %129", "%130");
}
// clang-format on

}  // namespace floe::cuda
#endif

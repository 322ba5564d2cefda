#pragma once

// What every kernel uses: typed views, 16-byte loads and stores, reductions and launching.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "kernels/cuda/cuda.h"

// What device code may use, such as 90 for sm_90; 0 in host code. FLOE_PLAIN_KERNELS holds any GPU to what Maxwell has.
#if !defined(__CUDA_ARCH__)
#define FLOE_ARCHITECTURE 0
#elif defined(FLOE_PLAIN_KERNELS)
#define FLOE_ARCHITECTURE 52
#else
#define FLOE_ARCHITECTURE (__CUDA_ARCH__ / 10)
#endif

// Before Volta, a kernel works on its own copy of such a parameter.
#if defined(__CUDA_ARCH__) && FLOE_ARCHITECTURE < 70
#undef __grid_constant__
#define __grid_constant__
#endif

namespace floe::cuda {

using bfloat = __nv_bfloat16;
constexpr unsigned kWholeWarp = 0xffffffff;
constexpr int kArchitecture = FLOE_ARCHITECTURE;

template <class T>
struct Matrix {
  Matrix() = default;
  __host__ __device__ Matrix(const Tensor& tensor)
      : data(reinterpret_cast<T*>(tensor.data)), rows(tensor.rows), cols(tensor.cols), stride(tensor.stride) {}
  __device__ T* at(int row, int column = 0) const { return data + static_cast<int64_t>(row) * stride + column; }
  __device__ explicit operator bool() const { return data != nullptr; }

  T* data = nullptr;
  int rows = 0, cols = 0, stride = 0;
};

template <class T>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<T, half>) {
    const half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <class T>
__device__ __forceinline__ float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<T, half>) {
    return __half22float2(reinterpret_cast<const half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
}

// Eight neighbouring values of a row: the unit of all memory traffic.
struct Eight {
  float values[8];
  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

template <class T>
__device__ __forceinline__ Eight unpack(uint4 raw) {
  const float2 a = unpack<T>(raw.x), b = unpack<T>(raw.y), c = unpack<T>(raw.z), d = unpack<T>(raw.w);
  return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
}

template <class T>
__device__ __forceinline__ uint4 pack(const Eight& v) {
  return {pack<T>(v[0], v[1]), pack<T>(v[2], v[3]), pack<T>(v[4], v[5]), pack<T>(v[6], v[7])};
}

__device__ __forceinline__ uint4 operator&(uint4 a, uint4 b) { return {a.x & b.x, a.y & b.y, a.z & b.z, a.w & b.w}; }
__device__ __forceinline__ float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

__device__ __forceinline__ uint4 load_raw(const void* at) { return *static_cast<const uint4*>(at); }
__device__ __forceinline__ void store_raw(void* at, uint4 raw) { *static_cast<uint4*>(at) = raw; }
__device__ __forceinline__ void prefetch(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

template <class T>
__device__ __forceinline__ Eight load(const T* at) {
  if constexpr (std::is_same_v<T, float>) {
    const float4 a = reinterpret_cast<const float4*>(at)[0], b = reinterpret_cast<const float4*>(at)[1];
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
  } else if constexpr (std::is_same_v<T, int32_t>) {
    Eight values = load(reinterpret_cast<const float*>(at));
    for (float& value : values.values) value = static_cast<float>(__float_as_int(value));
    return values;
  } else {
    return unpack<T>(load_raw(at));
  }
}

template <class T>
__device__ __forceinline__ void store(T* at, const Eight& v) {
  if constexpr (std::is_same_v<T, float>) {
    reinterpret_cast<float4*>(at)[0] = {v[0], v[1], v[2], v[3]};
    reinterpret_cast<float4*>(at)[1] = {v[4], v[5], v[6], v[7]};
  } else {
    store_raw(at, pack<T>(v));
  }
}

__device__ __forceinline__ float largest_magnitude(const Eight& v, float most = 0) {
#pragma unroll
  for (int i = 0; i < 8; ++i) most = fmaxf(most, fabsf(v[i]));
  return most;
}

struct Add {
  __device__ float operator()(float a, float b) const { return a + b; }
};
struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Combines a value over each kThreads neighbouring threads; beyond a warp, that must be the whole block.
template <int kThreads, class Combine>
__device__ __forceinline__ float reduce(float value, Combine combine) {
#pragma unroll
  for (int step = (kThreads < 32 ? kThreads : 32) / 2; step > 0; step /= 2) {
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, step));
  }
  if constexpr (kThreads > 32) {
    __shared__ float by_warp[kThreads / 32];
    __syncthreads();
    if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = reduce<kThreads / 32>(by_warp[threadIdx.x % (kThreads / 32)], combine);
  }
  return value;
}

// Over kColumns, of which each of these neighbouring threads has eight.
template <int kColumns>
__device__ __forceinline__ float dot_across(const Eight& a, const Eight& b) {
  float dot = 0;
  for (int i = 0; i < 8; ++i) dot += a[i] * b[i];
  return reduce<kColumns / 8>(dot, Add{});
}

// For values that are not negative, which order as integers do.
__device__ __forceinline__ void raise_to(float* largest, float value) {
  atomicMax(reinterpret_cast<int*>(largest), __float_as_int(value));
}

// From Hopper on, a kernel's blocks start as soon as all those of the one before have released them. They must not
// touch what earlier kernels write, or write anything, until they have waited.
__device__ __forceinline__ void release_next_kernel() {
#if FLOE_ARCHITECTURE >= 90
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
__device__ __forceinline__ void await_previous_kernel() {
#if FLOE_ARCHITECTURE >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
// How a kernel starts. The dense products only wait: a kernel that they release early can run a quarter slower.
__device__ __forceinline__ void follow_previous_kernel() {
  release_next_kernel();
  await_previous_kernel();
}

// Each `cluster` blocks along x can reach each other's shared memory. Before Hopper that must be 1.
template <class... Parameters, class... Arguments>
void launch_clusters(void (*kernel)(Parameters...), dim3 blocks, unsigned cluster, int threads, int shared_bytes,
                     const Arguments&... arguments) {
  if (shared_bytes > 48 * 1024) {
    FLOE_CHECK(kernel_architecture() >= 70);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  }
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {cluster, 1, 1};
  const unsigned used = kernel_architecture() < 90 ? 0 : cluster == 1 ? 1 : 2;
  const cudaLaunchConfig_t config{blocks, dim3(threads), static_cast<size_t>(shared_bytes), stream(), attributes, used};
  check(cudaLaunchKernelEx(&config, kernel, Parameters(arguments)...));
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), dim3 blocks, int threads, int shared_bytes, const Arguments&... arguments) {
  launch_clusters(kernel, blocks, 1, threads, shared_bytes, arguments...);
}

// Kernels share a multiprocessor only if they split it alike between shared memory and cache. Those of a decoding step
// all ask for one split, so that a product can get ready beside the small kernels before it.
template <class Kernel>
Kernel* beside_decoding(Kernel* kernel) {
  constexpr int kSharedPercent = 70;  // 164 KiB
  if (kernel_architecture() == 90)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, kSharedPercent));
  return kernel;
}

// Calls body(T{}) for a 16-bit compute type.
template <class Body>
void with_type(DType dtype, const Body& body) {
  FLOE_CHECK(dtype == DType::BF16 || dtype == DType::F16);
  dtype == DType::F16 ? body(half{}) : body(bfloat{});
}

template <class Body>
void with_float_type(DType dtype, const Body& body) {
  dtype == DType::F32 ? body(float{}) : with_type(dtype, body);
}

// Numbers a matrix's eights row by row, and finds one by a multiplication, since a division costs as much as decoding
// it.
struct Eights {
  Eights() = default;
  Eights(int64_t rows, int64_t cols) : count(rows * cols / 8), per_row(cols / 8), inverse(UINT32_MAX / per_row) {
    FLOE_CHECK(cols % 8 == 0 && rows * cols / 8 < int64_t{1} << 31);
  }
  struct Place {
    int row, column;
  };
  __device__ __forceinline__ Place place(uint32_t index) const {
    const uint32_t row = __umulhi(index, inverse), rest = index - row * per_row;  // the row is at most one too low
    return {static_cast<int>(row + (rest >= per_row)), static_cast<int>(8 * (rest >= per_row ? rest - per_row : rest))};
  }

  uint32_t count = 0, per_row = 0, inverse = 0;
};

template <class Body>
__global__ void __launch_bounds__(256) for_each_eight_kernel(Eights eights, Body body) {
  follow_previous_kernel();
  const uint32_t index = blockIdx.x * 256 + threadIdx.x;
  if (index < eights.count) body(eights.place(index).row, eights.place(index).column);
}

// Calls body(row, column) on the GPU for every eighth column of a matrix of this shape.
template <class Body>
void for_each_eight(const Tensor& shape, const Body& body) {
  const Eights eights(shape.rows, shape.cols);
  launch(beside_decoding(for_each_eight_kernel<Body>), ceil_div(eights.count, 256), 256, 0, eights, body);
}

}  // namespace floe::cuda

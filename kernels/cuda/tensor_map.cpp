#include "kernels/cuda/tensor_map.h"

#include <cudaTypedefs.h>

#include <array>

#include "kernels/cuda/cuda.h"

namespace floe::cuda {

CUtensorMap tensor_map(const Tensor& tensor, int box_rows) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const auto bytes = static_cast<cuuint32_t>(size_of(tensor.dtype));
  const std::array size{static_cast<cuuint64_t>(tensor.cols), static_cast<cuuint64_t>(tensor.rows)};
  const cuuint64_t row_bytes = tensor.stride * bytes;
  const std::array<cuuint32_t, 2> box{128 / bytes, static_cast<cuuint32_t>(box_rows)}, steps{1, 1};
  CUtensorMap map{};
  // The driver numbers its errors as the runtime does, and may report an earlier kernel's here.
  check(static_cast<cudaError_t>(
      encode(&map, bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, tensor.data,
             size.data(), &row_bytes, box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)));
  return map;
}

}  // namespace floe::cuda

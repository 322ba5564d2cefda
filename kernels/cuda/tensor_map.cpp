#include "kernels/cuda/tensor_map.h"

#include <cudaTypedefs.h>

#include <array>

#include "kernels/cuda/cuda.h"

namespace floe::cuda {
namespace {

constexpr cuuint32_t kPanelBytes = 128;

// Its dimensions are columns, rows, and with `box_panels`, panels.
CUtensorMap encode_map(const Tensor& tensor, cuuint32_t box_rows, cuuint32_t box_panels) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const auto bytes = static_cast<cuuint32_t>(size_of(tensor.dtype));
  const cuuint32_t panel_columns = kPanelBytes / bytes;
  const auto cols = static_cast<cuuint64_t>(tensor.cols), rows = static_cast<cuuint64_t>(tensor.rows);
  const std::array<cuuint64_t, 3> size{box_panels > 0 ? panel_columns : cols, rows, cols / panel_columns};
  const std::array<cuuint64_t, 2> strides{static_cast<cuuint64_t>(tensor.stride) * bytes, kPanelBytes};
  const std::array<cuuint32_t, 3> box{panel_columns, box_rows, box_panels}, steps{1, 1, 1};
  const CUtensorMapDataType type = bytes == 1                   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : tensor.dtype == DType::F16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16
                                                                : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  CUtensorMap map{};
  // The driver numbers its errors as the runtime does, and may report an earlier kernel's here.
  check(static_cast<cudaError_t>(encode(&map, type, box_panels > 0 ? 3 : 2, tensor.data, size.data(), strides.data(),
                                        box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                                        CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)));
  return map;
}

}  // namespace

CUtensorMap tensor_map(const Tensor& tensor, int box_rows) { return encode_map(tensor, box_rows, 0); }

CUtensorMap panels_map(const Tensor& tensor, int box_rows, int box_panels) {
  FLOE_CHECK(tensor.cols * size_of(tensor.dtype) % kPanelBytes == 0);
  return encode_map(tensor, box_rows, box_panels);
}

}  // namespace floe::cuda

#include "model/mxfp4.h"

#include <fmt/ranges.h>

#include "kernels/random.h"
#include "model/weight_loader.h"

namespace floe {

void load_mxfp4(Backend& backend, const TensorStore* store, const Projection& projection, const QuantMatrix& matrix) {
  const auto stored = [&](const char* part, const std::vector<int64_t>& shape) -> const uint8_t* {
    if (store == nullptr) return nullptr;
    const std::string name = projection.module + part;
    const StoredTensor& tensor = required_tensor(*store, name);
    if (tensor.dtype != DType::U8 || tensor.shape != shape) {
      refuse("{}: {} is not U8 [{}], which config.json implies", store->origin(), name, fmt::join(shape, ", "));
    }
    return reinterpret_cast<const uint8_t*>(tensor.bytes.data());
  };
  const int64_t experts = projection.experts, rows = projection.out / experts, blocks = projection.in / kMxfp4.block;
  const uint8_t *codes = stored("_blocks", {experts, rows, blocks, kMxfp4.block / 2}),
                *scales = stored("_scales", {experts, rows, blocks});
  if (!backend.computes()) return;

  std::vector<uint8_t> swapped(rows * matrix.codes.cols);
  const uint64_t key = subkey(0, projection.module);
  for (int64_t expert = 0; expert < experts; ++expert) {
    const int64_t size = std::ssize(swapped);
#pragma omp parallel for
    for (int64_t i = 0; i < size; ++i) {
      const uint8_t pair =
          codes != nullptr ? codes[expert * size + i] : static_cast<uint8_t>(mix64(key + expert * size + i));
      swapped[i] = static_cast<uint8_t>(pair << 4 | pair >> 4);
    }
    backend.upload(swapped.data(), matrix.codes.row_range(expert * rows, rows));
  }
  constexpr uint8_t kRandomExponent = 120;  // for a deviation near 0.02
  backend.upload(scales != nullptr ? scales : std::vector(matrix.scales.cols, kRandomExponent).data(), matrix.scales);
  backend.upload(std::vector(matrix.group_scales.cols, 1.F).data(), matrix.group_scales);
  const QuantTables tables = standard_tables(Quant::Mxfp4);
  backend.upload(&tables, matrix.tables);
}

}  // namespace floe

#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/backend.h"
#include "kernels/random.h"

namespace floe {

// Builds the same inputs on either back end, and collects the outputs.
class OpRig {
 public:
  OpRig(Backend& on, Arena memory, DType rounding) : backend(on), arena(memory), rounding_(rounding) {}

  // Filled with NaN, so that an element that is never written shows.
  Tensor blank(int64_t rows, int64_t cols, int64_t spare = 0) {
    return filled(backend.dtype(), rows, cols, spare, [](int64_t) { return NAN; });
  }
  Tensor random(int64_t rows, int64_t cols, float deviation = 1, int64_t spare = 0, float mean = 0) {
    return filled(backend.dtype(), rows, cols, spare,
                  [&, key = ++key_](int64_t i) { return mean + deviation * random_normal(subkey(key, i)); });
  }
  Tensor floats(int64_t rows, int64_t cols, float deviation = 1, bool positive = false) {
    return filled(DType::F32, rows, cols, 0, [&, key = ++key_](int64_t i) {
      const float value = deviation * random_normal(subkey(key, i));
      return positive ? std::fabs(value) : value;
    });
  }
  Tensor integers(const std::vector<int32_t>& values, int64_t cols = 0) {
    const auto count = static_cast<int64_t>(values.size());
    const Tensor tensor = cols == 0 ? arena.take(DType::I32, 1, count) : arena.take(DType::I32, count / cols, cols);
    backend.upload(values.data(), tensor);
    return tensor;
  }
  Tensor integers_below(int64_t count, int32_t end, int32_t first = 0) {
    std::vector<int32_t> values(count);
    for (int32_t& value : values) value = first + static_cast<int32_t>(subkey(0, ++key_) % (end - first));
    return integers(values);
  }

  // Sequences of these lengths, `gap` rows apart.
  ops::Spans spans(const std::vector<int32_t>& lengths, int32_t gap = 0) {
    std::vector<int32_t> ranges;
    int32_t first = 0;
    for (const int32_t length : lengths) {
      ranges.insert(ranges.end(), {first, length});
      first += length + gap;
    }
    return {integers(ranges, 2), *std::max_element(lengths.begin(), lengths.end()),
            std::accumulate(lengths.begin(), lengths.end(), 0)};
  }

  QuantMatrix quantised(QuantFormat format, int64_t rows, int64_t cols) {
    QuantMatrix matrix = QuantMatrix::take(arena, format, rows, cols, backend.dtype());
    const Tensor source = random(rows, cols, 0.1F);
    if (format.quant == Quant::None) {
      backend.run(ops::Copy{source, matrix.codes});
      return matrix;
    }
    const QuantTables tables = standard_tables(format.quant);
    if (format.four_bit()) backend.upload(&tables, matrix.tables);
    const Tensor scales = format.packed_scales ? arena.take(DType::F32, 1, matrix.scales.cols) : matrix.scales;
    backend.run(ops::Quantize{source.row_range(0, 8), matrix, 0, scales});
    backend.run(ops::Quantize{source.row_range(8, rows - 8), matrix, 8, scales});
    if (format.packed_scales) backend.run(ops::PackScales{scales, matrix});
    return matrix;
  }

  // Adapters of one rank over these (column, width) ranges.
  ops::LowRanks adapters(int64_t rank, const std::vector<std::pair<int64_t, int64_t>>& ranges) {
    ops::LowRanks made;
    for (const auto& [column, width] : ranges) {
      const auto index = static_cast<uint32_t>(made.size());
      made.add({random(rank, width, 0.2F), floats(rank, width), column, rank * index, mix32(index + 1)});
    }
    return made;
  }

  ops::Dropout dropout(bool on, int64_t rows) {
    return on ? ops::Dropout{integers_below(rows, 1 << 30), 20000} : ops::Dropout{};
  }

  void keep(const Tensor& tensor) {
    const Tensor whole{tensor.data, tensor.dtype, 1, (tensor.rows - 1) * tensor.stride + tensor.cols, 0};
    const std::vector<float> all = backend.download_floats(whole);
    std::vector<float>& values = outputs.emplace_back();
    for (int64_t r = 0; r < tensor.rows; ++r) {
      values.insert(values.end(), all.begin() + r * tensor.stride, all.begin() + r * tensor.stride + tensor.cols);
    }
  }

  Backend& backend;
  Arena arena;
  std::vector<std::vector<float>> outputs;

 private:
  Tensor filled(DType dtype, int64_t rows, int64_t cols, int64_t spare, const std::function<float(int64_t)>& value_at) {
    const Tensor tensor = arena.take(dtype, rows, cols, spare);
    const int64_t count = rows * tensor.stride;
    std::vector<float> values(count), stored(count);
    for (int64_t i = 0; i < count; ++i) values[i] = value_at(i);
    convert_floats(values.data(), DType::F32, stored.data(), rounding_, count);
    convert_floats(stored.data(), rounding_, values.data(), DType::F32, count);
    backend.upload(dtype == DType::F32 ? values.data() : stored.data(), {tensor.data, dtype, 1, count, count});
    return tensor;
  }

  DType rounding_;
  uint64_t key_ = 0;
};

}  // namespace floe

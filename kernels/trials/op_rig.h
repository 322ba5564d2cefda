#pragma once

#include <algorithm>
#include <cmath>
#include <map>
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
    const Tensor tensor = arena.take(backend.dtype(), rows, cols, spare);
    return filled(tensor, std::vector<float>(rows * tensor.stride, NAN));
  }
  Tensor random(int64_t rows, int64_t cols, float deviation = 1, int64_t spare = 0, float mean = 0) {
    const Tensor tensor = arena.take(backend.dtype(), rows, cols, spare);
    std::vector<float> values = normals(++key_, rows * tensor.stride);
    for (float& value : values) value = mean + deviation * value;
    return filled(tensor, std::move(values));
  }
  Tensor floats(int64_t rows, int64_t cols, float deviation = 1, bool positive = false) {
    std::vector<float> values = normals(++key_, rows * cols);
    for (float& value : values) value = positive ? std::fabs(deviation * value) : deviation * value;
    return filled(arena.take(DType::F32, rows, cols), std::move(values));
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
  // Each is drawn once, since drawing takes longer than the ops do, and all trials count their keys from 1.
  static std::vector<float> normals(uint64_t key, int64_t count) {
    static std::map<uint64_t, std::vector<float>> by_key;
    std::vector<float>& drawn = by_key[key];
    while (std::ssize(drawn) < count) drawn.push_back(random_normal(subkey(key, drawn.size())));
    return {drawn.begin(), drawn.begin() + count};
  }

  Tensor filled(const Tensor& tensor, std::vector<float> values) {
    const int64_t count = std::ssize(values);
    const std::vector<std::byte> rounded = floats_as(rounding_, values);
    const bool widens = tensor.dtype == DType::F32;
    if (widens) convert_floats(rounded.data(), rounding_, values.data(), DType::F32, count);
    backend.upload(widens ? static_cast<const void*>(values.data()) : rounded.data(),
                   {tensor.data, tensor.dtype, 1, count, count});
    return tensor;
  }

  DType rounding_;
  uint64_t key_ = 0;
};

}  // namespace floe

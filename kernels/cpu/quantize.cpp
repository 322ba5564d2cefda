#include <algorithm>
#include <vector>

#include "kernels/cpu/cpu.h"
#include "kernels/formulas.h"

namespace floe::cpu {
namespace {

QuantTables& tables_of(const QuantMatrix& matrix) { return *reinterpret_cast<QuantTables*>(matrix.tables.data); }

// bitsandbytes passes weights through fp16 on their way to int8.
void quantize_int8(const ops::Quantize& op) {
  const int64_t cols = op.source.cols;
#pragma omp parallel for
  for (int64_t r = 0; r < op.source.rows; ++r) {
    std::vector<uint16_t> halves(cols);
    std::vector<float> values(cols);
    convert_floats(op.source.row_range(r, 1).data, op.source.dtype, halves.data(), DType::F16, cols);
    convert_floats(halves.data(), DType::F16, values.data(), DType::F32, cols);
    const float most = largest_magnitude(values.data(), cols), factor = most > 0 ? 127 / most : 0;
    op.matrix.scales.row<float>()[op.first_row + r] = most;
    auto* codes = op.matrix.codes.row<int8_t>(op.first_row + r);
    for (int64_t c = 0; c < cols; ++c) codes[c] = static_cast<int8_t>(std::nearbyint(values[c] * factor));
  }
}

FLOE_WIDE float quantize_block(const float* values, const CodeBounds& sorted, uint8_t* codes) {
  const float most = largest_magnitude(values, 64), factor = 1 / std::max(most, 1e-38F);
  int ranks[64] = {};
  for (const float bound : sorted.bounds) {
#pragma omp simd
    for (int i = 0; i < 64; ++i) ranks[i] += values[i] * factor > bound ? 1 : 0;
  }
  for (int i = 0; i < 32; ++i) codes[i] = sorted.codes[ranks[2 * i]] << 4 | sorted.codes[ranks[2 * i + 1]];
  return most;
}

void quantize_four_bit(const ops::Quantize& op) {
  const CodeBounds sorted = code_bounds(op.matrix.format.quant);
  const int64_t first = op.first_row * op.matrix.cols / 64;
#pragma omp parallel for
  for (int64_t block = 0; block < op.source.size() / 64; ++block) {
    float values[64];
    convert_floats(op.source.block(block * 64, 1, 64).data, op.source.dtype, values, DType::F32, 64);
    op.scales.row<float>()[first + block] =
        quantize_block(values, sorted, op.matrix.codes.row<uint8_t>() + (first + block) * 32);
  }
}

float block_scale(const QuantMatrix& matrix, int64_t block) {
  if (!matrix.format.packed_scales) return matrix.scales.row<float>()[block];
  const QuantTables& tables = tables_of(matrix);
  return tables.scales[matrix.scales.row<uint8_t>()[block]] *
             matrix.group_scales.row<float>()[block / matrix.format.scale_group] +
         tables.scale_offset;
}

}  // namespace

float largest_magnitude(const float* values, int64_t count) {
  float most = 0;
  for (int64_t i = 0; i < count; ++i) most = std::max(most, std::fabs(values[i]));
  return most;
}

void dequantize_row(const QuantMatrix& matrix, int64_t row, float* out) {
  if (matrix.format.quant == Quant::None) {
    std::copy_n(matrix.codes.row<float>(row), matrix.cols, out);
  } else if (matrix.format.quant == Quant::Int8) {
    const auto* codes = matrix.codes.row<int8_t>(row);
    const float scale = matrix.scales.row<float>()[row] / 127;
#pragma omp simd
    for (int64_t c = 0; c < matrix.cols; ++c) out[c] = static_cast<float>(codes[c]) * scale;
  } else {
    const auto* codes = matrix.codes.row<uint8_t>(row);
    const float* values = tables_of(matrix).values;
    const int64_t start = row * matrix.cols, size = matrix.format.block;
    for (int64_t block = start / size, c = 0; c < matrix.cols; ++block) {
      const float scale = block_scale(matrix, block);
      for (const int64_t end = std::min(matrix.cols, (block + 1) * size - start); c < end; c += 2) {
        out[c] = values[codes[c / 2] >> 4] * scale;
        out[c + 1] = values[codes[c / 2] & 15] * scale;
      }
    }
  }
}

void run(const ops::Quantize& op) { op.matrix.format.four_bit() ? quantize_four_bit(op) : quantize_int8(op); }

void run(const ops::PackScales& op) {
  const auto* scales = op.scales.row<float>();
  const int64_t count = op.scales.cols;
  QuantTables& tables = tables_of(op.matrix);
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += scales[i];
  const float offset = tables.scale_offset = static_cast<float>(sum / static_cast<double>(count));
#pragma omp parallel for
  for (int64_t first = 0; first < count; first += 256) {
    const int64_t end = std::min(count, first + 256);
    float most = 0;
    for (int64_t i = first; i < end; ++i) most = std::max(most, std::fabs(scales[i] - offset));
    op.matrix.group_scales.row<float>()[first / 256] = most;
    for (int64_t i = first; i < end; ++i) {
      op.matrix.scales.row<uint8_t>()[i] =
          nearest_index(tables.scales, (scales[i] - offset) * (1 / std::max(most, 1e-38F)));
    }
  }
}

void run(const ops::Fold& op) {
  if (!op.backward && !op.adapters.empty()) run(ops::Zero{op.out.columns(op.depth(), op.adapters.slots())});
  for (const ops::LowRank& adapter : op.adapters) {
    for (int64_t j = 0; j < adapter.basis.rows; ++j) {
      const auto* basis = adapter.basis.row<float>(j);
      if (op.backward) {
        std::copy_n(basis, op.depth(), op.out.row<float>(op.rows() + adapter.slot + j));
        continue;
      }
      float* column = op.out.row<float>(adapter.column) + op.depth() + adapter.slot + j;
      for (int64_t r = 0; r < adapter.basis.cols; ++r) column[r * op.out.stride] = basis[r];
    }
  }
}

void run(const ops::Dequantize& op) {
  int64_t rows = 0;
  for (const QuantMatrix& matrix : op.matrices) {
#pragma omp parallel for
    for (int64_t r = 0; r < matrix.rows; ++r) dequantize_row(matrix, r, op.fold.out.row<float>(rows + r));
    rows += matrix.rows;
  }
  run(op.fold);
}

}  // namespace floe::cpu

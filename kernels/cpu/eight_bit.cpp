#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>
#include <vector>

#include "kernels/cpu/cpu.h"
#include "kernels/formulas.h"

namespace floe::cpu {
namespace {

constexpr int kMantissaBits = 3, kLowestExponent = -6;  // of E4M3

// Rounds to nearest even, and saturates.
uint8_t code_of(float value, DType type) {
  const float size = std::fmin(std::fabs(value), ops::CodedRows::limit(type));
  if (type == DType::I8) return static_cast<uint8_t>(std::lrint(std::copysign(size, value)));
  const int exponent = std::max(std::ilogb(size), kLowestExponent);
  const int steps = static_cast<int>(std::nearbyint(std::ldexp(size, kMantissaBits - exponent)));
  return (std::signbit(value) ? 128 : 0) | (((exponent - kLowestExponent) << kMantissaBits) + steps);
}

float value_of(uint8_t code, DType type) {
  if (type == DType::I8) return static_cast<int8_t>(code);
  const int binade = std::max(((code & 127) >> kMantissaBits) - 1, 0);
  const float size = std::ldexp(static_cast<float>((code & 127) - (binade << kMantissaBits)),
                                binade + kLowestExponent - kMantissaBits);
  return code >= 128 ? -size : size;
}

// `count` values, `step` apart, as they are to be coded: padded, and for integers rotated.
std::vector<float> line_to_code(const float* values, int64_t count, int64_t step, const Tensor& codes) {
  std::vector<float> line(codes.cols);
  for (int64_t i = 0; i < count; ++i) line[i] = values[i * step];
  if (codes.dtype != DType::I8) return line;
  for (int64_t bit = 1; bit < ops::CodedRows::kRotated; bit *= 2) {
    for (int64_t i = 0; i < codes.cols; ++i) {
      if ((i & bit) == 0)
        std::tie(line[i], line[i + bit]) = std::pair(line[i] + line[i + bit], line[i] - line[i + bit]);
    }
  }
  for (float& value : line) value /= 8;
  return line;
}

float scale_for(const std::vector<float>& line, DType type) {
  const bool finite = std::ranges::all_of(line, [](float value) { return std::isfinite(value); });
  return finite ? largest_magnitude(line.data(), std::ssize(line)) / ops::CodedRows::limit(type) : INFINITY;
}

void code_line(const std::vector<float>& line, const ops::CodedRows& out, int64_t row) {
  const float factor = code_factor(out.scales.row<float>()[row]);
  std::ranges::transform(line, out.codes.row<uint8_t>(row),
                         [&](float value) { return code_of(value * factor, out.codes.dtype); });
}

Temporary decoded(const ops::CodedRows& coded) {
  const Tensor& codes = coded.codes;
  Temporary values(codes.rows, codes.cols);
  std::array<float, 256> by_code{};
  for (size_t code = 0; code < by_code.size(); ++code) by_code[code] = value_of(code, codes.dtype);
#pragma omp parallel for
  for (int64_t row = 0; row < codes.rows; ++row) {
    const float scale = coded.scales.row<float>()[row];
    std::transform(codes.row<uint8_t>(row), codes.row<uint8_t>(row + 1), values.view.row<float>(row),
                   [&](uint8_t code) { return by_code[code] * scale; });
  }
  return values;
}

}  // namespace

void write_codes(const Tensor& x, const ops::CodedRows& coded) {
  for (int64_t row = 0; row < x.rows; ++row)
    code_line(line_to_code(x.row<float>(row), x.cols, 1, coded.codes), coded, row);
}

void run(const ops::CodeRows& op) {
#pragma omp parallel for
  for (int64_t row = 0; row < op.x.rows; ++row) {
    const std::vector<float> line = line_to_code(op.x.row<float>(row), op.x.cols, 1, op.out.codes);
    op.out.scales.row<float>()[row] = scale_for(line, op.out.codes.dtype);
    code_line(line, op.out, row);
  }
}

void run(const ops::CodeWeights& op) {
  int64_t rows = 0;
  for (const QuantMatrix& matrix : op.matrices) rows += matrix.rows;
  const Temporary stack(rows, op.matrices[0].cols);
  const Tensor& w = stack.view;
  run(ops::Dequantize{op.matrices, {w}});
#pragma omp parallel for
  for (int64_t row = 0; row < op.out.codes.rows; ++row) {
    const std::vector<float> line = op.transposed ? line_to_code(w.row<float>() + row, w.rows, w.stride, op.out.codes)
                                                  : line_to_code(w.row<float>(row), w.cols, 1, op.out.codes);
    if (op.measure) {
      float& scale = op.out.scales.row<float>()[row];
      scale = std::max(scale, scale_for(line, op.out.codes.dtype));
    } else {
      code_line(line, op.out, row);
    }
  }
}

void run(const ops::CodedMatmul& op) {
  const Temporary x = decoded(op.x), w = decoded(op.w), product(x.view.rows, w.view.rows);
  run(ops::Matmul{x.view, w.view, product.view, false, op.bias, op.update.addend});
  ops::Expand update = op.update;
  update.addend = product.view;
  run(update);
  for (int64_t row = 0; row < op.largest.cols; ++row) {
    float& largest = op.largest.row<float>()[row];
    largest = std::max(largest, largest_magnitude(update.out.row<float>(row), update.out.cols));
  }
}

}  // namespace floe::cpu

#include <sys/mman.h>

#include <algorithm>
#include <cmath>

#include "kernels/backend.h"
#include "kernels/random.h"
#include "tests/support/test_support.h"

namespace floe::test {
namespace {

struct RoundTrip {
  std::vector<uint8_t> codes;
  std::vector<float> values;
};

// Quantises rows of 64 values on the CPU, and reads them back.
RoundTrip quantize_and_back(QuantFormat format, const std::vector<float>& values) {
  const auto backend = make_cpu_backend(1);
  Arena arena = backend->allocate(1 << 20);
  const int64_t rows = std::ssize(values) / 64;
  const Tensor dense = arena.take(DType::F32, rows, 64);
  const QuantMatrix matrix = QuantMatrix::take(arena, format, rows, 64, DType::F32);
  const Tensor scales = format.packed_scales ? arena.take(DType::F32, 1, rows) : matrix.scales;
  const QuantTables tables = standard_tables(format.quant);
  if (format.four_bit()) backend->upload(&tables, matrix.tables);
  backend->upload(values.data(), dense);
  backend->run(ops::Quantize{dense, matrix, 0, scales});
  if (format.packed_scales) backend->run(ops::PackScales{scales, matrix});
  backend->run(ops::Dequantize{{&matrix, 1}, {dense}});
  RoundTrip result{std::vector<uint8_t>(matrix.codes.bytes()), backend->download_floats(dense)};
  backend->download(matrix.codes, result.codes.data());
  return result;
}

std::vector<float> normal_rows(int64_t rows) {
  std::vector<float> values(rows * 64);
  for (size_t i = 0; i < values.size(); ++i) values[i] = 0.02F * random_normal(subkey(5, i));
  return values;
}

}  // namespace

TEST_CASE("quantisation: codes and their order are bitsandbytes', and rows of zeros stay zero") {
  std::vector<float> values{2, -2, 0, 1, -0.5F, 0.35F};
  values.resize(size_t{8} * 64);
  const auto first_codes = [&](Quant quant, size_t count) {
    RoundTrip result = quantize_and_back({quant}, values);
    CHECK(std::count(result.values.begin() + 64, result.values.end(), 0.F) == 7 * 64);
    result.codes.resize(count);
    return result.codes;
  };
  CHECK(first_codes(Quant::Nf4, 3) == std::vector<uint8_t>{0xF0, 0x7C, 0x49});
  CHECK(first_codes(Quant::Fp4, 3) == std::vector<uint8_t>{0x3B, 0x05, 0xF6});
  CHECK(first_codes(Quant::Int8, 6) == std::vector<uint8_t>{127, 256 - 127, 0, 64, 256 - 32, 22});
  CHECK(quantize_and_back({Quant::Nf4}, values).values[3] == doctest::Approx(2 * 0.44070983));
}

TEST_CASE("quantisation: every 4-bit value takes the nearest level of its block") {
  const std::vector<float> values = normal_rows(8);
  for (const Quant quant : {Quant::Nf4, Quant::Fp4}) {
    const std::vector<float> back = quantize_and_back({quant}, values).values;
    const QuantTables tables = standard_tables(quant);
    for (size_t i = 0; i < values.size(); ++i) {
      float scale = 0, nearest = INFINITY;
      for (const float other : std::span(values).subspan(i / 64 * 64, 64)) scale = std::max(scale, std::abs(other));
      for (const float level : tables.values) nearest = std::min(nearest, std::abs(level * scale - values[i]));
      REQUIRE(std::abs(back[i] - values[i]) <= nearest + 1e-8);
    }
  }
}

TEST_CASE("quantisation: packed scales keep the codes and move values by under 2%, in a short last group too") {
  const std::vector<float> values = normal_rows(304);
  const RoundTrip plain = quantize_and_back({Quant::Nf4}, values),
                  packed = quantize_and_back({Quant::Nf4, true}, values);
  CHECK(packed.codes == plain.codes);
  CHECK(packed.values != plain.values);
  for (size_t i = 0; i < values.size(); ++i) {
    REQUIRE(std::abs(packed.values[i] - plain.values[i]) <= 0.02 * std::abs(plain.values[i]));
  }
}

// The rows lie far apart in a sparse mapping, so only a few pages are ever touched.
TEST_CASE("the loss and its gradient stay right where tokens times vocabulary passes 2^32") {
  constexpr int64_t kTokens = 6, kStride = int64_t{1} << 30, kWords = 64;
  constexpr size_t kMapped = kTokens * kStride * sizeof(float);
  void* memory = mmap(nullptr, kMapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  REQUIRE(memory != MAP_FAILED);
  const Tensor logits{static_cast<std::byte*>(memory), DType::F32, kTokens, kWords, kStride};
  const std::vector<int32_t> targets{0, 1, 2, 3, 4, 5};
  for (const int32_t row : targets) logits.row<float>(row)[row] = static_cast<float>(row);

  const auto backend = make_cpu_backend(1);
  Arena arena = backend->allocate(4096);
  const ops::CrossEntropy op{logits, kWords, arena.take(DType::I32, 1, kTokens), arena.take(DType::F32, 1, kTokens),
                             true};
  backend->upload(targets.data(), op.targets);
  backend->run(op);
  const std::vector<float> losses = backend->download_floats(op.losses);
  for (const int32_t row : targets) {
    const double probability = std::exp(row) / (std::exp(row) + kWords - 1);
    CHECK(losses[row] == doctest::Approx(-std::log(probability)));
    CHECK(static_cast<float*>(memory)[row * kStride + row] == doctest::Approx(probability - 1));
  }
  munmap(memory, kMapped);
}

}  // namespace floe::test

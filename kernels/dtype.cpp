#include "kernels/dtype.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "kernels/error.h"

namespace floe {
namespace {

float half_to_float(uint16_t bits) {
  const uint32_t magnitude = (bits & 0x7fffU) << 13;
  const float value = magnitude >= 0x0f800000U ? std::bit_cast<float>(magnitude | 0x7f800000U)
                                               : std::bit_cast<float>(magnitude) * 0x1p112F;
  return (bits & 0x8000U) != 0 ? -value : value;
}

uint16_t float_to_half(float value) {
  const uint32_t sign = std::signbit(value) ? 0x8000U : 0;
  const float size = std::fabs(value);
  if (std::isnan(value)) return 0x7e00;
  if (size >= 65520.F) return sign | 0x7c00U;
  if (size < 0x1p-14F) return sign | static_cast<uint32_t>(std::nearbyint(size * 0x1p24F));
  const uint32_t bits = std::bit_cast<uint32_t>(size) - (112U << 23);
  return sign | (bits + 0xfffU + (bits >> 13 & 1)) >> 13;
}

uint16_t float_to_bfloat(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7fc0 : (bits + 0x7fffU + (bits >> 16 & 1)) >> 16;
}

float load_float(const std::byte* at, DType dtype) {
  uint32_t bits = 0;
  if (dtype == DType::F32) {
    std::memcpy(&bits, at, 4);
    return std::bit_cast<float>(bits);
  }
  std::memcpy(&bits, at, 2);
  return dtype == DType::F16 ? half_to_float(bits) : std::bit_cast<float>(bits << 16);
}

void store_float(float value, std::byte* at, DType dtype) {
  if (dtype == DType::F32) {
    std::memcpy(at, &value, 4);
    return;
  }
  const uint16_t bits = dtype == DType::F16 ? float_to_half(value) : float_to_bfloat(value);
  std::memcpy(at, &bits, 2);
}

}  // namespace

std::string_view name_of(DType dtype) {
  constexpr std::array kNames{"F32", "F16", "BF16", "I32", "I8", "U8", "F8_E4M3"};
  return kNames.at(static_cast<size_t>(dtype));
}

void convert_floats(const void* from, DType from_type, void* to, DType to_type, int64_t count) {
  FLOE_CHECK(is_float(from_type) && is_float(to_type));
  if (from_type == to_type) {
    if (count > 0) std::memcpy(to, from, count * size_of(to_type));
    return;
  }
  const auto* source = static_cast<const std::byte*>(from);
  auto* target = static_cast<std::byte*>(to);
  for (int64_t i = 0; i < count; ++i) {
    store_float(load_float(source + i * size_of(from_type), from_type), target + i * size_of(to_type), to_type);
  }
}

std::vector<std::byte> floats_as(DType dtype, std::span<const float> values) {
  std::vector<std::byte> bytes(values.size() * size_of(dtype));
  convert_floats(values.data(), DType::F32, bytes.data(), dtype, std::ssize(values));
  return bytes;
}

}  // namespace floe

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace floe {

enum class DType : uint8_t { F32, F16, BF16, I32, I8, U8, E4M3 };

constexpr int64_t size_of(DType dtype) {
  if (dtype == DType::F32 || dtype == DType::I32) return 4;
  return dtype == DType::F16 || dtype == DType::BF16 ? 2 : 1;
}
constexpr bool is_float(DType dtype) { return dtype <= DType::BF16; }

// As safetensors spells it.
std::string_view name_of(DType dtype);

// Converts `count` host values between floating-point types, rounding to nearest even. Needs no alignment.
void convert_floats(const void* from, DType from_type, void* to, DType to_type, int64_t count);
std::vector<std::byte> floats_as(DType dtype, std::span<const float> values);

}  // namespace floe

#pragma once

// Counter-based randomness: a value depends on its key alone, never on the rank or the order of work.

#include <cmath>
#include <cstdint>
#include <string_view>

#ifdef __CUDACC__
#define FLOE_SHARED __host__ __device__ __forceinline__
#else
#define FLOE_SHARED inline
#endif

namespace floe {

// SplitMix64's finaliser.
FLOE_SHARED uint64_t mix64(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ x >> 27) * 0x94d049bb133111ebULL;
  return x ^ x >> 31;
}

FLOE_SHARED uint64_t subkey(uint64_t key, uint64_t counter) {
  return mix64(mix64(key + 0x9e3779b97f4a7c15ULL) + counter);
}

inline uint64_t subkey(uint64_t key, std::string_view name) {
  for (const char letter : name) key = subkey(key, static_cast<unsigned char>(letter));
  return key;
}

// In (0, 1).
FLOE_SHARED float random_uniform(uint64_t bits) { return (static_cast<float>(bits >> 41) + 0.5F) * 0x1p-23F; }

FLOE_SHARED float random_normal(uint64_t bits) {
  return sqrtf(-2 * logf(random_uniform(bits))) * cosf(6.2831853F * random_uniform(bits << 32));
}

FLOE_SHARED uint32_t fold_halves(uint32_t x) { return x ^ x >> 16; }
FLOE_SHARED uint32_t scramble(uint32_t x) {
  x *= 0x7feb352dU;
  return (x ^ x >> 15) * 0x846ca68bU;
}

// Wellons's lowbias32: cheap enough to regenerate dropout masks wherever they are needed.
FLOE_SHARED uint32_t mix32(uint32_t x) { return fold_halves(scramble(fold_halves(x))); }

// A mask is made of the halves of mix32(row_key ^ pair * 0x9e3779b9), arranged so that a kernel can fold each row and
// each column once, and xor the two terms.
FLOE_SHARED uint32_t dropout_row_term(uint32_t row_key) { return fold_halves(row_key); }
FLOE_SHARED uint32_t dropout_column_term(uint32_t pair) { return fold_halves(pair * 0x9e3779b9U); }
FLOE_SHARED uint32_t dropout_mask_of(uint32_t terms, uint32_t threshold) {
  const uint32_t bits = scramble(terms);
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900  // takes both halves' minima in one instruction
  const uint32_t both = threshold * 0x10001U;
  return ~(__vminu2(both - __vminu2(fold_halves(bits), both), 0x10001U) * 0xffffU);
#else
  return ((bits ^ bits << 16) >= threshold << 16 ? 0xffffU : 0) | (bits >= threshold << 16 ? 0xffff0000U : 0);
#endif
}

// For columns 2 * pair and 2 * pair + 1 of a row: 16 set bits each where the value is kept, low half first.
// `row_key` is the token's key xor the module's, and `threshold` the dropout probability times 65,536.
FLOE_SHARED uint32_t dropout_mask(uint32_t row_key, uint32_t pair, uint32_t threshold) {
  return dropout_mask_of(dropout_row_term(row_key) ^ dropout_column_term(pair), threshold);
}

// Fisher-Yates; the standard library's shuffle differs between versions.
template <class List>
void shuffle(List& values, uint64_t key) {
  for (size_t end = values.size(); end > 1; --end) std::swap(values[end - 1], values[subkey(key, end) % end]);
}

}  // namespace floe

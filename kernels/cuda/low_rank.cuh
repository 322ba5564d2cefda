#pragma once

// An op's adapters as a kernel sees them.

#include "kernels/cuda/common.cuh"
#include "kernels/random.h"

namespace floe::cuda {

template <class T>
struct Adapters {
  struct Part {
    Matrix<T> basis;
    float* gradient;
    int column, slot;
    uint32_t dropout_key;
  };

  Adapters(std::span<const ops::LowRank> adapters, const ops::Dropout& dropout = {})
      : token_keys(dropout.token_keys.row<uint32_t>()), threshold(dropout.threshold) {
    for (const ops::LowRank& adapter : adapters) {
      parts[count++] = {adapter.basis, adapter.gradient.row<float>(), static_cast<int>(adapter.column),
                        static_cast<int>(adapter.slot), adapter.dropout_key};
      rank = adapter.basis.rows;
    }
  }

  Part parts[ops::kMaxStacked]{};
  int count = 0, rank = 0;
  const uint32_t* token_keys;  // null for no dropout
  uint32_t threshold;
};

}  // namespace floe::cuda

#include "kernels/arena.h"

#include <algorithm>

#include "kernels/error.h"

namespace floe {

Arena Arena::counting() {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a non-null address that is never read
  return {reinterpret_cast<std::byte*>(uintptr_t{1} << 20), int64_t{1} << 60};
}

Tensor Arena::take(DType dtype, int64_t rows, int64_t cols, int64_t spare) {
  const int64_t stride = spare == 0 ? cols : round_up(cols + spare, 64);
  return {split(rows * stride * size_of(dtype)).base_, dtype, rows, cols, stride, spare};
}

Arena Arena::split(int64_t bytes) {
  const int64_t start = used_;
  used_ += round_up(bytes, kAlignment);
  if (used_ > capacity_) fail("internal error: {} bytes taken from memory planned for {}", used_, capacity_);
  peak_ = std::max(peak_, used_);
  return {base_ + start, used_ - start};
}

}  // namespace floe

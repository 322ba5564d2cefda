#pragma once

#include "kernels/check.h"
#include "kernels/dtype.h"

namespace floe {

constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

// Kernels move 8 values at a time, so every width is a multiple of this.
constexpr int64_t kVector = 8;

// A non-owning, row-major matrix in a back end's memory. A default Tensor stands for an absent one.
struct Tensor {
  std::byte* data = nullptr;
  DType dtype = DType::F32;
  int64_t rows = 0, cols = 0;
  int64_t stride = 0;  // elements from one row to the next
  int64_t spare = 0;   // free columns after `cols`, where a linear layer may put its adapter's values

  explicit operator bool() const { return data != nullptr; }
  int64_t size() const { return rows * cols; }
  int64_t bytes() const { return size() * size_of(dtype); }
  bool dense() const { return stride == cols || rows <= 1; }
  bool shaped(int64_t row_count, int64_t col_count) const { return rows == row_count && cols == col_count; }
  bool shaped_like(const Tensor& other) const { return shaped(other.rows, other.cols); }

  template <class T>
  T* row(int64_t index = 0) const {
    FLOE_CHECK(data == nullptr || static_cast<int64_t>(sizeof(T)) == size_of(dtype));
    return reinterpret_cast<T*>(data) + index * stride;
  }

  Tensor row_range(int64_t first, int64_t count) const {
    FLOE_CHECK(first >= 0 && count >= 0 && first + count <= rows);
    return {data + first * stride * size_of(dtype), dtype, count, cols, stride, spare};
  }

  // May reach into the spare columns.
  Tensor columns(int64_t first, int64_t count) const {
    FLOE_CHECK(first >= 0 && count >= 0 && first + count <= cols + spare);
    return {data + first * size_of(dtype), dtype, rows, count, stride};
  }

  // Part of a dense tensor's elements, as a matrix.
  Tensor block(int64_t offset, int64_t row_count, int64_t col_count) const {
    FLOE_CHECK(dense() && offset >= 0 && offset + row_count * col_count <= size());
    return {data + offset * size_of(dtype), dtype, row_count, col_count, col_count};
  }
};

}  // namespace floe

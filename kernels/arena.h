#pragma once

#include "kernels/tensor.h"

namespace floe {

// A stack of tensors in memory that someone else owns. It records its high-water mark.
class Arena {
 public:
  static constexpr int64_t kAlignment = 256;

  Arena() = default;
  Arena(std::byte* base, int64_t capacity) : base_(base), capacity_(capacity) {}
  // Unbounded and backed by nothing: for sizing, with the counting back end.
  static Arena counting();

  // Rows with spare columns start on 128-byte lines, as the tensor cores' loads prefer.
  Tensor take(DType dtype, int64_t rows, int64_t cols, int64_t spare = 0);
  Arena split(int64_t bytes);
  void clear() { used_ = 0; }

  int64_t used() const { return used_; }
  int64_t room() const { return capacity_ - used_; }
  int64_t peak() const { return peak_; }

  // Gives back, on leaving a scope, what was taken within it.
  class Scope {
   public:
    explicit Scope(Arena& arena) : arena_(arena), mark_(arena.used_) {}
    ~Scope() { arena_.used_ = mark_; }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    Arena& arena_;
    int64_t mark_;
  };

 private:
  std::byte* base_ = nullptr;
  int64_t capacity_ = 0, used_ = 0, peak_ = 0;
};

}  // namespace floe

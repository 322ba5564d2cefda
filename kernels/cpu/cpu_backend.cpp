#include <cblas.h>
#include <omp.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "kernels/backend.h"
#include "kernels/cpu/cpu.h"

namespace floe {
namespace {

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads) : Backend(DType::F32) {
    omp_set_num_threads(threads);
    if (openblas_get_parallel() == OPENBLAS_THREAD) openblas_set_num_threads(1);
  }

  Arena obtain(int64_t bytes) override {
    bytes = round_up(bytes + 1, Arena::kAlignment);
    blocks_.emplace_back(std::aligned_alloc(Arena::kAlignment, bytes), &std::free);
    if (!blocks_.back()) fail("cannot allocate {} MiB of memory", bytes >> 20);
    return {static_cast<std::byte*>(blocks_.back().get()), bytes};
  }

  void upload(const void* host, const Tensor& to) override {
    FLOE_CHECK(to.dense());
    if (to.size() > 0) std::memcpy(to.data, host, to.bytes());
  }

  void download(const Tensor& from, void* host) override {
    FLOE_CHECK(from.dense());
    if (from.size() > 0) std::memcpy(host, from.data, from.bytes());
  }

  size_t mark() override {
    marks_.push_back(wall_seconds());
    return marks_.size() - 1;
  }

  std::vector<double> take_marks() override { return std::exchange(marks_, {}); }

 private:
  void execute(const ops::Op& op) override {
    std::visit([](const auto& chosen) { cpu::run(chosen); }, op);
  }

  std::vector<std::unique_ptr<void, void (*)(void*)>> blocks_;
  std::vector<double> marks_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(int threads) { return std::make_unique<CpuBackend>(threads); }

cpu::Temporary::Temporary(int64_t rows, int64_t cols)
    : values(new float[rows * cols]), view{reinterpret_cast<std::byte*>(values.get()), DType::F32, rows, cols, cols} {}

}  // namespace floe

#include <cblas.h>
#include <omp.h>

#include <cstdlib>
#include <cstring>
#include <deque>
#include <utility>

#include "kernels/backend.h"
#include "kernels/cpu/cpu.h"

// Only an OpenBLAS that chooses its kernels as it loads has these.
extern "C" [[gnu::weak]] void gotoblas_dynamic_quit();
extern "C" [[gnu::weak]] void gotoblas_dynamic_init();

namespace floe {
namespace {

// OpenBLAS takes a CPU that is newer than itself for one of 2004, which is several times slower.
void choose_blas_kernels() {
#ifdef __x86_64__
  if (std::string_view(openblas_get_corename()) != "Prescott" || gotoblas_dynamic_init == nullptr) return;
  if (!__builtin_cpu_supports("avx2")) return;
  setenv("OPENBLAS_CORETYPE", __builtin_cpu_supports("avx512vl") ? "SkylakeX" : "Haswell", 0);
  gotoblas_dynamic_quit();
  gotoblas_dynamic_init();
#endif
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(int threads, CopyTiming timing) : Backend(DType::F32), timing_(timing) {
    choose_blas_kernels();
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
    std::visit([](const auto& chosen) { dispatch(chosen); }, op);
  }

  template <class Op>
  static void dispatch(const Op& op) {
    if constexpr (ops::Fused<Op>) {
      op.for_each_part([](const auto& part) { cpu::run(part); });
    } else {
      cpu::run(op);
    }
  }

  void begin_copy(const Tensor& from, const Tensor& to, const Ticket& ticket) override {
    copies_.at(ticket.direction).push_back({from, to, ticket.number});
    if (timing_ == CopyTiming::Early) end_copy(ticket);
  }

  void end_copy(const Ticket& ticket) override {
    for (auto& due = copies_.at(ticket.direction); !due.empty() && due.front().number <= ticket.number; due.pop_front())
      upload(due.front().from.data, due.front().to);
  }

  struct PendingCopy {
    Tensor from, to;
    int64_t number;
  };
  CopyTiming timing_;
  std::array<std::deque<PendingCopy>, 2> copies_;
  std::vector<std::unique_ptr<void, void (*)(void*)>> blocks_;
  std::vector<double> marks_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(int threads, CopyTiming copies) {
  return std::make_unique<CpuBackend>(threads, copies);
}

cpu::Temporary::Temporary(int64_t rows, int64_t cols)
    : values(new float[rows * cols]), view{reinterpret_cast<std::byte*>(values.get()), DType::F32, rows, cols, cols} {}

}  // namespace floe

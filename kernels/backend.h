#pragma once

#include <functional>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "kernels/arena.h"
#include "kernels/error.h"
#include "kernels/ops/op.h"

namespace floe {

// A device: memory, and ops that run in order, perhaps later than they are issued.
class Backend {
 public:
  explicit Backend(DType dtype) : dtype_(dtype) {}
  virtual ~Backend() = default;

  // The compute type: that of activations and unquantised weights.
  DType dtype() const { return dtype_; }

  void run(const ops::Op& op);

  // Calls `issue`, or runs what an earlier call with the same key issued, with less work for the host. The same key
  // must mean the same ops on the same tensors, and no upload or download.
  using RepeatKey = std::tuple<const void*, int64_t>;
  virtual void run_repeated(const RepeatKey&, const std::function<void()>& issue) { issue(); }

  // Memory that lives as long as the back end.
  Arena allocate(int64_t bytes);
  int64_t allocated_bytes() const { return allocated_; }
  // For dense tensors. The host's bytes may be reused as soon as upload returns; download waits for earlier ops.
  virtual void upload(const void* host, const Tensor& to) = 0;
  virtual void download(const Tensor& from, void* host) = 0;
  virtual void synchronize() {}
  // False where nothing that is uploaded is read, so it need not be made ready.
  virtual bool computes() const { return true; }

  // Background copies of dense tensors, to or from host memory that has been pinned. One starts after all earlier ops,
  // and after earlier copies in its direction. Later ops run beside it, until await_copy() puts them after it.
  enum Direction : uint8_t { kToDevice, kToHost };
  struct Ticket {
    Direction direction = kToDevice;
    int64_t number = 0;
  };
  virtual void pin(std::span<std::byte>) {}
  Ticket start_copy(const Tensor& from, const Tensor& to, Direction direction);
  void await_copy(const Ticket& ticket);
  struct Traffic {
    int64_t bytes = 0;
    double waiting_seconds = 0;  // only as the counting back end predicts it
  };
  const Traffic& traffic() const { return traffic_; }

  // The device's clock: mark() notes the moment when all earlier ops are done and returns its index.
  // take_marks() waits, returns every moment in seconds on wall_seconds()'s clock, and starts again from index 0.
  virtual size_t mark() = 0;
  virtual std::vector<double> take_marks() = 0;

  // Called after each op is issued.
  std::function<void(const ops::Work&)> observer;
  // Called before and after await_input() or await_copy() blocks.
  std::function<void()> wait_observer;

  // For input that the host may not have ready in the middle of a pass, so that the wait does not count as work.
  const std::byte* await_input(const std::function<const std::byte*()>& read) const;

  std::vector<float> download_floats(const Tensor& from);

 protected:
  virtual void execute(const ops::Op& op) = 0;
  virtual Arena obtain(int64_t bytes) = 0;
  virtual void begin_copy(const Tensor& from, const Tensor& to, const Ticket& ticket) = 0;
  virtual void end_copy(const Ticket& ticket) = 0;

  Traffic traffic_;

 private:
  DType dtype_;
  int64_t allocated_ = 0;
  std::array<int64_t, 2> copies_started_{};
};

// For the CPU back end to work on.
inline Tensor host_matrix(std::vector<float>& values, int64_t rows) {
  const int64_t cols = std::ssize(values) / rows;
  return {reinterpret_cast<std::byte*>(values.data()), DType::F32, rows, cols, cols};
}

// A steady clock.
double wall_seconds();

// How many times as long as an H100 a GPU takes over each kind of work.
struct Slowdown {
  double memory = 1, products = 1, attention = 1, eight_bit_products = 1;
  bool fuses = true;       // as an H100 does; see Work::unfused_bytes
  double host_speed = 25;  // GB/s to and from the host
};

// Computes nothing. Running real code against it gives that code's memory, and as the clock its time on a GPU, or in
// F32 on a CPU core.
class CountingBackend final : public Backend {
 public:
  explicit CountingBackend(DType dtype, const Slowdown& slowdown = {});
  void upload(const void*, const Tensor&) override {}
  bool computes() const override { return false; }
  void download(const Tensor& from, void* host) override;
  size_t mark() override;
  std::vector<double> take_marks() override;

 private:
  void execute(const ops::Op&) override {}
  Arena obtain(int64_t) override { return Arena::counting(); }
  void begin_copy(const Tensor& from, const Tensor& to, const Ticket& ticket) override;
  void end_copy(const Ticket& ticket) override;

  double host_speed_, seconds_ = 0;
  std::array<std::vector<double>, 2> copy_ends_;
  std::vector<double> marks_;
};

// The CPU makes a background copy at the last moment that it may, or at the first. Between them, the two show any use
// of either buffer that comes too early.
enum class CopyTiming : uint8_t { Late, Early };

// Computes in fp32 on `threads` threads.
std::unique_ptr<Backend> make_cpu_backend(int threads, CopyTiming copies = CopyTiming::Late);

}  // namespace floe

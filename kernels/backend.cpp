#include "kernels/backend.h"

#include <chrono>
#include <cstring>
#include <utility>

namespace floe {

void Backend::run(const ops::Op& op) {
  const ops::Work work = ops::checked_work(op);
  if (work.bytes == 0) return;
  execute(op);
  if (observer) observer(work);
}

Arena Backend::allocate(int64_t bytes) {
  allocated_ += bytes;
  return obtain(bytes);
}

std::vector<float> Backend::download_floats(const Tensor& from) {
  std::vector<float> values(from.size());
  if (from.dtype == DType::F32) {
    download(from, values.data());
  } else {
    std::vector<std::byte> raw(from.bytes());
    download(from, raw.data());
    convert_floats(raw.data(), from.dtype, values.data(), DType::F32, from.size());
  }
  return values;
}

const std::byte* Backend::await_input(const std::function<const std::byte*()>& read) const {
  if (wait_observer) wait_observer();
  const std::byte* values = read();
  if (wait_observer) wait_observer();
  return values;
}

Backend::Ticket Backend::start_copy(const Tensor& from, const Tensor& to, Direction direction) {
  FLOE_CHECK(from.dense() && to.dense() && from.bytes() == to.bytes());
  const Ticket ticket{direction, copies_started_.at(direction)++};
  traffic_.bytes += from.bytes();
  begin_copy(from, to, ticket);
  return ticket;
}

void Backend::await_copy(const Ticket& ticket) {
  if (wait_observer) wait_observer();
  end_copy(ticket);
  if (wait_observer) wait_observer();
}

double wall_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

CountingBackend::CountingBackend(DType dtype, const Slowdown& slowdown)
    : Backend(dtype), host_speed_(slowdown.host_speed * 1e9) {
  constexpr double kLaunchSeconds = 4e-6;
  // Copies are left out, so that a layer costs the same wherever the model is cut.
  observer = [this, dtype, slowdown](ops::Work work) {
    work.bytes *= slowdown.memory;
    work.flops *= work.eight_bit                       ? slowdown.eight_bit_products
                  : work.kind.starts_with("attention") ? slowdown.attention
                                                       : slowdown.products;
    if (!slowdown.fuses) seconds_ += ops::Work{.bytes = work.unfused_bytes * slowdown.memory}.seconds();
    if (work.kind != "copy") seconds_ += (dtype == DType::F32 ? work.cpu_seconds() : work.seconds()) + kLaunchSeconds;
  };
}

void CountingBackend::download(const Tensor& from, void* host) {
  if (from.size() > 0) std::memset(host, 0, from.bytes());
}

void CountingBackend::begin_copy(const Tensor& from, const Tensor&, const Ticket& ticket) {
  std::vector<double>& ends = copy_ends_.at(ticket.direction);
  ends.push_back(std::max(seconds_, ends.empty() ? 0 : ends.back()) + static_cast<double>(from.bytes()) / host_speed_);
}

void CountingBackend::end_copy(const Ticket& ticket) {
  const double wait = std::max(0., copy_ends_.at(ticket.direction)[ticket.number] - seconds_);
  seconds_ += wait;
  traffic_.waiting_seconds += wait;
}

size_t CountingBackend::mark() {
  marks_.push_back(seconds_);
  return marks_.size() - 1;
}

std::vector<double> CountingBackend::take_marks() { return std::exchange(marks_, {}); }

}  // namespace floe

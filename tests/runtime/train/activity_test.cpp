#include "runtime/train/activity.h"

#include <thread>

#include "tests/support/test_support.h"

namespace floe {
namespace {

// The busy share of a step that is one task.
double share_of(Backend& backend, const std::function<void()>& task) {
  const World world = World::alone();
  Activity activity(backend, false);
  activity.begin_step();
  activity.note({});
  task();
  activity.note({});
  activity.end_step(0);
  return activity.busy_shares(world.all())[0];
}

}  // namespace

TEST_CASE("busy share: a pass on the CPU is not busy while it has no core") {
  const auto backend = make_cpu_backend(1);
  CHECK(share_of(*backend, [] { std::this_thread::sleep_for(std::chrono::milliseconds(100)); }) < 0.5);
}

// The counting back end's clock moves only with its ops, so one stands for the wait.
TEST_CASE("busy share: a device is not busy while a pass waits for its input") {
  CountingBackend backend(DType::BF16);
  const Tensor x = backend.allocate(0).take(DType::BF16, 64, 64);
  const auto pass_time = [&] {
    backend.run(ops::RandomNormal{x, 1, 1});
    return nullptr;
  };
  CHECK(share_of(backend, pass_time) > 0);
  CHECK(share_of(backend, [&] { backend.await_input(pass_time); }) == 0);
}

}  // namespace floe

// Kernels whose blocks work in clusters, while processes take turns on the GPU.

#include <cstdlib>
#include <deque>

#include "kernels/gpu.h"
#include "kernels/trials/op_rig.h"
#include "tests/support/test_program.h"

namespace floe {
namespace {

// cuBLASLt 13 suggests clusters of 2 x 4 for this product, and the norm takes clusters of 8.
void repeat_clustered_ops() {
  open_gpu(0);
  const auto backend = make_gpu_backend(DType::BF16, true);
  OpRig rig(*backend, backend->allocate(1 << 26), DType::BF16);
  const ops::Matmul product{.x = rig.random(3584, 1552, 1, 8),
                            .w = rig.random(576, 1552, 1, 8),
                            .out = rig.blank(3584, 576),
                            .addend = rig.random(3584, 576)};
  const Tensor normed = rig.blank(512, 4096);
  ops::ReadyOperand ready{{{rig.random(1, 4096), {}, 1e-5F}, rig.random(512, 4096), normed},
                          {normed, rig.adapters(16, {{0, 4096}}), {}, 1, rig.blank(512, 16)}};
  ready.project.workspace =
      rig.arena.take(DType::F32, 1, std::max(ready.tiling().workspace, ready.project.tiling().workspace));
  const auto results_after = [&](int repeats) {
    for (int i = 0; i < repeats; ++i) {
      backend->run(product);
      backend->run(ready);
    }
    return std::pair(backend->download_floats(product.out), backend->download_floats(ready.project.projected));
  };
  const auto first = results_after(1);
  CHECK((results_after(60'000) == first));
}

}  // namespace

TEST_SUITE("gpu" * doctest::skip(gpu_count() == 0)) {
  TEST_CASE("GPU: clusters outlast taking turns with other processes" * doctest::skip(gpu_architecture(0) < 90)) {
    if (std::getenv("FLOE_TEST_COPY") != nullptr) return repeat_clustered_ops();
    const test::Arguments command{"env", "FLOE_TEST_COPY=1", std::filesystem::read_symlink("/proc/self/exe"),
                                  "--test-case=GPU: clusters outlast*"};
    std::deque<test::Process> copies;
    for (int i = 0; i < 4; ++i) copies.emplace_back(command);
    for (test::Process& copy : copies) {
      const test::Outcome outcome = copy.wait();
      CHECK_MESSAGE(outcome.out.find("\n1 passed, 0 failed") != std::string::npos, outcome.out);
    }
  }
}

}  // namespace floe

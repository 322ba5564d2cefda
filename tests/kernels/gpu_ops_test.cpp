// Every CUDA op against the CPU op, in each 16-bit type. kernels/trials/ holds the cases, which `floe check` runs too.

#include <map>

#include "kernels/gpu.h"
#include "kernels/trials/op_trials.h"
#include "tests/support/test_support.h"

namespace floe {
namespace {

void compare_with_cpu(DType dtype, std::optional<DType> codes = {}) {
  std::map<std::string, std::vector<OpTrial>> kinds;
  for (const OpTrial& trial : op_trials()) {
    if (trial.terms.codes == codes) kinds[trial.terms.kind].push_back(trial);
  }
  for (const auto& kind : kinds) {
    SUBCASE(kind.first.c_str()) {  // so that --subcase picks one
      // After a kernel's fault these throw. Outside the subcase, doctest would then start the test again without end.
      open_gpu(0);
      const auto cpu = make_cpu_backend(4), gpu = make_gpu_backend(dtype, false);
      const OpJudge judge(*cpu, *gpu);
      for (const OpTrial& trial : kind.second) {
        INFO(name_of(dtype), ": ", trial.terms.detail);
        CHECK(judge.error_over_tolerance(trial) <= 1);
      }
    }
  }
}

}  // namespace

TEST_CASE("op trials pass a back end that is right, and fail one that computes nothing") {
  const auto reference = make_cpu_backend(1), right = make_cpu_backend(2);
  CountingBackend idle(DType::F16);
  const OpTrial trial = op_trials().front();
  CHECK(OpJudge(*reference, *right).error_over_tolerance(trial) == 0);
  CHECK(OpJudge(*reference, idle).error_over_tolerance(trial) > 1);
}

TEST_SUITE("gpu" * doctest::skip(gpu_count() == 0)) {
  TEST_CASE("GPU: every op in fp16") { compare_with_cpu(DType::F16); }
  TEST_CASE("GPU: every op in bf16" * doctest::skip(gpu_architecture(0) < 80)) { compare_with_cpu(DType::BF16); }
  TEST_CASE("GPU: FP8 products" * doctest::skip(gpu_architecture(0) < 89)) {
    compare_with_cpu(DType::BF16, DType::E4M3);
  }
  TEST_CASE("GPU: int8 products" * doctest::skip(gpu_architecture(0) < 75)) {
    SUBCASE("in fp16") { compare_with_cpu(DType::F16, DType::I8); }
    if (open_gpu(0).architecture < 80) return;
    SUBCASE("in bf16") { compare_with_cpu(DType::BF16, DType::I8); }
  }

  // Loss scaling learns of an overflow only by its trace in the gradient.
  TEST_CASE("GPU: int8 codes do not hide a value that is not finite" * doctest::skip(gpu_architecture(0) < 75)) {
    open_gpu(0);
    const auto backend = make_gpu_backend(DType::F16, true);
    OpRig rig(*backend, backend->allocate(1 << 20), DType::F16);
    const Tensor x = rig.random(3, 200), scales = rig.floats(1, 3);
    const std::array<uint16_t, 2> nan_and_infinity{0x7e00, 0x7c00};
    for (const int row : {0, 1}) backend->upload(&nan_and_infinity.at(row), x.block(row * 200 + 77, 1, 1));
    backend->run(ops::CodeRows{x, {ops::CodedRows::take_codes(rig.arena, DType::I8, 3, 200), scales}});
    const std::vector<float> found = backend->download_floats(scales);
    for (const int row : {0, 1, 2}) CHECK(std::isfinite(found[row]) == (row == 2));
  }

  // Hopper's blocks take jobs in an order that differs from run to run.
  TEST_CASE("GPU: attention repeats bit for bit") {
    open_gpu(0);
    const auto backend = make_gpu_backend(DType::F16, true);
    const Arena memory = backend->allocate(1 << 28);
    for (const int64_t head_size : {64, 128, 40}) {
      OpRig rig(*backend, memory, DType::F16);
      const ops::Spans spans = rig.spans({97, 390, 2, 192, 33, 130});
      const int64_t width = 32 * head_size;
      const Tensor inputs = rig.random(spans.total, 3 * width), results = rig.blank(spans.total, 3 * width);
      const auto keys = [&](const Tensor& all, int64_t which) {
        return all.columns(width + which * width / 2, width / 2);
      };
      const ops::Attention forward{inputs.columns(0, width),
                                   keys(inputs, 0),
                                   keys(inputs, 1),
                                   spans,
                                   spans,
                                   head_size,
                                   true,
                                   results.columns(2 * width, width),
                                   rig.floats(32, 2 * spans.total)};
      std::vector<uint16_t> first, latest(results.size());
      int different = 0;
      for (int repeat = 0; repeat < 200; ++repeat) {
        backend->run(forward);
        backend->run(ops::AttentionBackward{forward, inputs.columns(2 * width, width), results.columns(0, width),
                                            keys(results, 0), keys(results, 1)});
        backend->download(results, latest.data());
        if (first.empty()) first = latest;
        different += latest != first ? 1 : 0;
      }
      CHECK(different == 0);
    }
  }
}

}  // namespace floe

#include <numeric>

#include "kernels/gpu.h"
#include "model/layers/linear.h"
#include "tests/support/test_support.h"

namespace floe {
namespace {

constexpr int64_t kRows = 32, kWidth = 1024, kRank = 16;

// A square projection whose adapter changes the result by far less than the residual's last bit.
class FaintAdapter {
 public:
  explicit FaintAdapter(DType dtype) : backend_(make_gpu_backend(dtype, true)), memory_(backend_->allocate(1 << 27)) {}

  // How much of the adapter's update shows in a result that also holds the residual.
  double share_kept() {
    const std::vector<double> alone = update(false), beside = update(true);
    return std::inner_product(alone.begin(), alone.end(), beside.begin(), 0.) /
           std::inner_product(alone.begin(), alone.end(), alone.begin(), 0.);
  }

  Products products = Products::ComputeType;
  bool decoding = false, backward = false;

 private:
  std::vector<double> update(bool residual) {
    const std::vector<float> with = result(residual, 1), without = result(residual, 0);
    std::vector<double> difference(with.size());
    for (size_t i = 0; i < with.size(); ++i) difference[i] = with[i] - without[i];
    return difference;
  }

  std::vector<float> result(bool residual, float scale) {
    Arena scratch = memory_, keep = scratch.split(1 << 24);
    const auto random = [&](int64_t rows, int64_t cols, uint64_t key, float deviation) {
      const Tensor values = keep.take(backend_->dtype(), rows, cols);
      backend_->run(ops::RandomNormal{values, key, deviation});
      return values;
    };
    Model model;
    ModelBuilder builder(model, {.rank = kRank, .alpha = scale * kRank, .dropout = 0.1, .modules = {"square"}});
    const Linear linear(builder, {{"square", kWidth, kWidth}});
    const Handles handles = model.declared.take_recent();
    const FrozenWeights weights({*backend_, keep, scratch, {nullptr, {Quant::Nf4}}}, model.declared, handles,
                                {products, kRank});
    const Parameters parameters(*backend_, keep, model.declared, handles.parameters, {.gradients = true});

    std::vector<int32_t> keys(kRows);
    std::iota(keys.begin(), keys.end(), 0);
    const Tensor numbers = keep.take(DType::I32, 1, kRows);
    backend_->upload(keys.data(), numbers);
    const Batch batch{.text = {.count = kRows, .dropout_keys = numbers}, .cache_rows = decoding ? numbers : Tensor{}};
    const Pass pass{*backend_,           scratch, batch, weights, parameters, random(1, 2 * kRank * kWidth, 1, 0.008F),
                    parameters.gradients};
    const Tensor in = pass.take(keep, kRows, kWidth, kRank), out = random(kRows, kWidth, 2, 16);
    backend_->run(ops::Copy{random(kRows, kWidth, 3, 1), in});
    const Linear::Operand prepared = linear.prepare(pass, batch.text, in, keep);
    if (backward && residual) {
      linear.finish_backward(pass, batch.text, {}, in, linear.backward(pass, batch.text, prepared.kept, in), out);
    } else if (backward) {
      linear.backward(pass, batch.text, prepared.kept, in, out);
    } else {
      linear.multiply(pass, prepared, out, residual ? out : Tensor{});
    }
    return backend_->download_floats(out);
  }

  std::unique_ptr<Backend> backend_;
  Arena memory_;
};

}  // namespace

TEST_SUITE("gpu" * doctest::skip(gpu_count() == 0)) {
  TEST_CASE("GPU: rounding the residual does not undo a faint adapter") {
    const int architecture = open_gpu(0).architecture;
    FaintAdapter adapter(architecture >= 80 ? DType::BF16 : DType::F16);
    SUBCASE("folded into the frozen product") {}
    SUBCASE("when decoding") { adapter.decoding = true; }
    SUBCASE("backward, under dropout") { adapter.backward = true; }
    if (architecture >= 89) {
      SUBCASE("in FP8") { adapter.products = Products::Fp8; }
    }
    if (architecture >= 75) {
      SUBCASE("backward in int8") {
        adapter.products = Products::Int8;
        adapter.backward = true;
      }
    }
    CHECK(std::abs(adapter.share_kept() - 1) < 0.15);
  }
}

}  // namespace floe

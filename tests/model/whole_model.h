#pragma once

#include "kernels/random.h"
#include "runtime/io/files.h"
#include "runtime/io/model_weights.h"
#include "runtime/pipeline/executor.h"
#include "tests/support/test_models.h"
#include "tests/support/test_support.h"

namespace floe::test {

inline std::vector<float> normal_values(size_t count, uint64_t key, float deviation) {
  std::vector<float> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = deviation * random_normal(subkey(key, i));
  return values;
}

// A checkpoint as a single stage on the CPU, with a random adapter on every projection.
class WholeModel {
 public:
  struct Choices {
    AdapterConfig adapter{.rank = 4, .alpha = 8};
    Quant quant = Quant::Nf4;
    bool recompute = false, fp8 = false;
  };

  WholeModel(const std::filesystem::path& folder, const Choices& choices)
      : model_(build_model(read_settings(folder / "config.json"))), dropout_(choices.adapter.dropout > 0) {
    const size_t rank = choices.adapter.rank, gates = choices.adapter.kind == AdapterConfig::Kind::AdaLora ? rank : 0;
    for (Linear* linear : model_.linears()) {
      linear->adapter = shape_of(choices.adapter);
      linear->fp8 = choices.fp8;
      for (Projection& one : linear->projections) {
        one.adapted = true;
        state[one.module] = {one.in, one.out, normal_values(rank * one.in, subkey(1, one.module), 0.1F),
                             normal_values(rank * one.out, subkey(2, one.module), 0.1F),
                             normal_values(gates, subkey(3, one.module), 1)};
      }
    }
    const auto store = open_model_weights(folder);
    Placement placement{{}, {0, model_.size()}};
    for (const auto& layer : model_.layers) placement.recomputed.push_back(choices.recompute && layer->block >= 0);
    const Blueprint blueprint{model_, {store.get(), {choices.quant}}, choices.adapter, {true}};
    const Capacity capacity{Purpose::Train, 2, 32, 16};

    CountingBackend counting(DType::F32);
    Arena persistent = Arena::counting(), working = Arena::counting();
    std::vector<SliceTime> times(1);
    const Footprint footprint =
        Executor::measure(Stage(counting, blueprint, placement, 0, persistent, working), placement, capacity, times);

    persistent = backend_->allocate(persistent.peak());
    working = backend_->allocate(std::max(working.peak(), footprint.total));
    stage_ = std::make_unique<Stage>(*backend_, blueprint, placement, 0, persistent, working);
    executor_ = std::make_unique<Executor>(*stage_, placement, capacity, footprint, working);
  }

  // Each token's loss under `state`, for rows of these lengths in one micro-batch. A row is a function of its length.
  std::vector<double> losses(const std::vector<int>& lengths, bool backward = false) {
    PackedBatch batch(dropout_);
    batch.features = [&](int64_t clip) { return normal_values(2 * model_.frames * model_.mel_bins, lengths[clip], 1); };
    for (size_t row = 0; row < lengths.size(); ++row) {
      std::vector<int32_t> tokens(lengths[row]);
      for (int i = 0; i < lengths[row]; ++i)
        tokens[i] = static_cast<int32_t>(subkey(lengths[row], i) % kTinyVocabulary);
      batch.add_sequence(tokens, std::span(tokens).subspan(1), lengths[row]);
      if (model_.speech()) batch.add_clip(static_cast<int64_t>(row), model_.frames, true, lengths[row]);
    }
    const Adapters& adapters = stage_->adapters;
    adapters.write(state, adapters.parameters);
    adapters.refresh();
    std::vector<float> result;
    const auto scored = [&](int, const Batch& done) {
      result = backend_->download_floats(done.losses);
      backend_->upload(std::vector<float>(done.row_weights.cols, 1).data(), done.row_weights);
    };
    NoPeers transport;
    executor_->run({{&batch, 1}, backward, scored}, transport);
    return {result.begin(), result.end()};
  }

  // Of the summed losses, plus `penalty_weight` times AdaLoRA's penalty.
  AdapterState gradient(const std::vector<int>& lengths, float penalty_weight = 0) {
    const Adapters& adapters = stage_->adapters;
    backend_->run(ops::Zero{adapters.gradients});
    losses(lengths, true);
    if (adapters.adalora()) {
      backend_->run(
          ops::AdaLoraGradient{adapters.adalora_modules, adapters.parameters, adapters.gradients, penalty_weight});
    }
    return adapters.read(adapters.gradients);
  }

  AdapterState state;

 private:
  struct NoPeers : Transport {
    int64_t exchange(std::span<const Transfer>) override { fail("a single stage has no peer"); }
    void await(int64_t) override { fail("a single stage has no peer"); }
    void sum_over_replicas(const Tensor&) override { fail("a single stage has no peer"); }
  };

  Model model_;
  bool dropout_;
  std::unique_ptr<Backend> backend_ = make_cpu_backend(1);
  std::unique_ptr<Stage> stage_;
  std::unique_ptr<Executor> executor_;
};

}  // namespace floe::test

#pragma once

#include <algorithm>

#include "kernels/random.h"
#include "model/families/families.h"
#include "runtime/io/files.h"
#include "runtime/io/model_weights.h"
#include "runtime/pipeline/executor.h"
#include "tests/support/test_adapter.h"
#include "tests/support/test_models.h"
#include "tests/support/test_support.h"

namespace floe::test {

// A checkpoint as a single stage on the CPU, with a random adapter on every projection.
class WholeModel {
 public:
  struct Choices {
    AdapterConfig adapter{.rank = 4, .alpha = 8};
    Quant quant = Quant::Nf4;
    bool recompute = false;
    Products products = Products::ComputeType;
    bool expand = false;
    bool offload = false;  // every block's weights, and recomputed blocks' inputs
    CopyTiming copies = CopyTiming::Late;
    int64_t chunk_rows = Placement().chunk_rows;
    bool hold = false;  // a replay's expanded weights, for backward
  };

  WholeModel(const std::filesystem::path& folder, const Choices& choices)
      : model_(model_with_adapter(folder, choices.adapter)),
        orth_weight_(choices.adapter.adalora.orth_reg_weight),
        backend_(make_cpu_backend(1, choices.copies)) {
    state = random_parameters(model_);
    const auto store = open_model_weights(folder);
    Placement placement{{}, {0, model_.size()}};
    for (const auto& layer : model_.layers) placement.recomputed.push_back(choices.recompute && layer->block >= 0);
    for (int layer = 0; layer < model_.size() && choices.expand; ++layer) placement.expanded.insert(layer);
    for (int layer = 0; layer < model_.size(); ++layer) {
      if (choices.hold) placement.held.insert(layer);
      if (choices.offload && model_.layers[layer]->block >= 0) placement.offloaded.insert(layer);
    }
    placement.parks = choices.offload;
    placement.chunk_rows = choices.chunk_rows;
    const Blueprint blueprint{
        model_, {store.get(), {choices.quant}}, {.optimizer_buffers = 1}, DType::F32, choices.products};
    const Capacity capacity{.examples = 2, .tokens = 32, .longest = 16, .source_tokens = reads_source() ? 20 : 0};

    CountingBackend counting(DType::F32);
    Arena persistent = Arena::counting(), working = Arena::counting(), host = Arena::counting();
    std::vector<SliceTime> times(1);
    const Footprint footprint = Executor::measure(
        Stage(counting, blueprint, placement, 0, persistent, working, {&host}), placement, capacity, times);

    persistent = backend_->allocate(persistent.peak());
    working = backend_->allocate(std::max(working.peak(), footprint.total));
    host = backend_->allocate(host.peak());
    stage_ =
        std::make_unique<Stage>(*backend_, blueprint, placement, 0, persistent, working, WeightStream::Host{&host});
    executor_ = std::make_unique<Executor>(*stage_, placement, capacity, footprint, working,
                                           backend_->allocate(footprint.host_total));
  }

  int64_t moved_bytes() const { return backend_->traffic().bytes; }

  // Each stack by its first module.
  std::set<std::string> stacks_in_eight_bits() const {
    std::set<std::string> modules;
    for (const auto& layer : model_.layers) {
      for (const StackId id : layer->handles.stacks) {
        if (stage_->weights.in_eight_bits(id)) modules.insert(model_.declared[id][0].module);
      }
    }
    return modules;
  }

  // Each token's loss under `state`, for rows of these lengths in one micro-batch. A row is a function of its length.
  std::vector<double> losses(const std::vector<int>& lengths, bool backward = false) {
    PackedBatch batch(model_.dropout);
    for (size_t row = 0; row < lengths.size(); ++row) {
      std::vector<int32_t> tokens(lengths[row]);
      for (int i = 0; i < lengths[row]; ++i)
        tokens[i] = static_cast<int32_t>(subkey(lengths[row], i) % kTinyVocabulary);
      batch.add_sequence(tokens, std::span(tokens).subspan(1), lengths[row]);
      if (reads_source()) batch.add_source(std::span(tokens).subspan(2), lengths[row]);
      if (model_.frames == 0) continue;
      const std::vector<float> features = normal_values(2 * model_.frames * model_.mel_bins, lengths[row], 1);
      batch.add_clip(static_cast<int64_t>(row), model_.frames, true, lengths[row],
                     [bytes = floats_as(DType::F32, features)] { return bytes.data(); });
    }
    write_state();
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
  NamedTensors gradient(const std::vector<int>& lengths, double penalty_weight = 0) {
    const Tensor gradients = stage_->parameters.gradients;
    backend_->run(ops::Zero{gradients});
    losses(lengths, true);
    const auto matrices = std::ranges::count_if(state, [](const auto& entry) { return is_low_rank(entry.first); });
    for (const auto& hook : stage_->hooks)
      hook->finish_gradients(penalty_weight * static_cast<double>(matrices) / orth_weight_);
    return read(gradients);
  }

  // `state`, with the parameters that a new adapter takes from the frozen weights.
  NamedTensors started() {
    write_state();
    for (const auto& hook : stage_->hooks) hook->start();
    return read(stage_->parameters.values);
  }

  static bool is_low_rank(const std::string& name) { return name.ends_with(".lora_A") || name.ends_with(".lora_B"); }

  NamedTensors state;

 private:
  struct NoPeers : Transport {
    int64_t exchange(std::span<const Transfer>) override { fail("a single stage has no peer"); }
    void await(int64_t) override { fail("a single stage has no peer"); }
    void sum_over_replicas(const Tensor&) override { fail("a single stage has no peer"); }
  };

  bool reads_source() const { return model_.has_encoder && model_.frames == 0; }

  void write_state() const {
    const Parameters& parameters = stage_->parameters;
    for (const ParameterId id : parameters.own()) {
      parameters.write(parameters.values, id, state.at(model_.declared[id].name).values);
    }
    stage_->refresh();
  }

  NamedTensors read(const Tensor& flat) const {
    NamedTensors tensors;
    for (const ParameterId id : stage_->parameters.own()) {
      tensors[model_.declared[id].name] = {model_.declared[id].shape, stage_->parameters.read(flat, id)};
    }
    return tensors;
  }

  Model model_;
  double orth_weight_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Stage> stage_;
  std::unique_ptr<Executor> executor_;
};

}  // namespace floe::test

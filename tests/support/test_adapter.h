#pragma once

#include "kernels/random.h"
#include "model/model.h"
#include "runtime/io/files.h"
#include "runtime/io/peft.h"

namespace floe::test {

// Writes an adapter for every projection of a model, with values that are large enough to change its output. With
// AdaLoRA, module i keeps i % (rank + 1) ranks, so some keep none.
inline void write_random_adapter(const std::filesystem::path& folder, const std::filesystem::path& model_folder,
                                 AdapterConfig config) {
  const Model model = build_model(read_settings(model_folder / "config.json"));
  const bool gated = config.kind == AdapterConfig::Kind::AdaLora;
  uint64_t drawn = 0;
  const auto random_values = [&](int64_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = 0.1F * random_normal(subkey(1, drawn++));
    return values;
  };
  AdapterState state;
  for (const Linear* linear : model.linears()) {
    for (const Projection& one : linear->projections) {
      std::vector<bool> kept(config.rank);
      std::fill_n(kept.rbegin(), state.size() % (config.rank + 1), true);
      if (gated) config.adalora.rank_pattern[one.module] = kept;
      config.target_modules.push_back(one.module);
      state[one.module] = {one.in, one.out, random_values(config.rank * one.in), random_values(config.rank * one.out),
                           random_values(gated ? config.rank : 0)};
    }
  }
  config.adalora.target_r = config.rank / 2;
  config.adalora.total_step = 10;
  write_adapter(folder, config, state,
                {model_folder, model.speech() ? AdapterBase::Family::Whisper : AdapterBase::Family::CausalLm});
}

}  // namespace floe::test

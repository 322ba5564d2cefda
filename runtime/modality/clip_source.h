#pragma once

#include "runtime/audio/feature_loader.h"
#include "runtime/engine/engine.h"
#include "runtime/score/batch_input.h"

namespace floe {

// The log-mel features of a batch's windows, ahead of time for those that were announced.
class ClipSource final : public BatchInput {
 public:
  // With `random`, nothing is read and every window is the same noise.
  ClipSource(const Job& job, const Engine& engine, bool random);

  void announce(const std::shared_ptr<const Window>& audio) override;
  void add(PackedBatch& batch, const std::shared_ptr<const Window>& audio, const Place& place) override;
  void check(const Group& all) override;

 private:
  const std::byte* features(const Window& window);

  int64_t frames_;
  std::unique_ptr<FeatureLoader> loader_;  // only where the stem is
  std::vector<std::byte> stand_in_;        // noise, or silence for what cannot be read
  std::vector<std::byte> latest_;
  std::string failure_;
};

}  // namespace floe

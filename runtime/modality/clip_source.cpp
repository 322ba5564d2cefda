#include "runtime/modality/clip_source.h"

#include <algorithm>

#include "kernels/random.h"

namespace floe {

ClipSource::ClipSource(const Job& job, const Engine& engine, bool random) : frames_(engine.model.frames) {
  const DType dtype = engine.backend().dtype();
  std::vector<float> stand_in(kMelFrames * engine.model.mel_bins);
  if (random) {
    for (size_t i = 0; i < stand_in.size(); ++i) stand_in[i] = random_normal(subkey(0, i));
  } else if (engine.grid.stage() == 0) {
    loader_ = std::make_unique<FeatureLoader>(engine.model.mel_bins, dtype, std::clamp(job.threads() - 1, 1, 12));
  }
  stand_in_ = floats_as(dtype, stand_in);
}

void ClipSource::announce(const std::shared_ptr<const Window>& audio) {
  if (loader_) loader_->prefetch(*audio);
}

const std::byte* ClipSource::features(const Window& window) try {
  if (loader_) latest_ = loader_->take(window);
  return (loader_ ? latest_ : stand_in_).data();
} catch (const std::runtime_error& error) {
  if (failure_.empty()) failure_ = error.what();
  return stand_in_.data();
}

void ClipSource::add(PackedBatch& batch, const std::shared_ptr<const Window>& audio, const Place& place) {
  batch.add_clip(place.index, frames_, place.encoded, place.dropout_key, [this, audio] { return features(*audio); });
}

void ClipSource::check(const Group& all) {
  for (const std::string& failure : all.all_gather(failure_, "checking that the clips were read")) {
    if (!failure.empty()) throw UnreadableInput(failure);
  }
}

}  // namespace floe

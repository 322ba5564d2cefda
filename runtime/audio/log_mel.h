#pragma once

#include <span>
#include <vector>

namespace floe {

constexpr int kMelFrames = 3000;  // one per 10 ms of a clip padded to 30 s

// Whisper's input features, as transformers' WhisperFeatureExtractor computes them.
class LogMel {
 public:
  // `bins` is the model's num_mel_bins: 80, or 128 from large-v3 on.
  explicit LogMel(int bins);

  // From at most 30 s of mono at 16 kHz to [kMelFrames, bins]. Thread-safe.
  std::vector<float> compute(std::span<const float> samples) const;

 private:
  // A triangle over the spectrum, without the zeros around it.
  struct Filter {
    int first_frequency = 0;
    std::vector<float> weights;
  };
  std::vector<Filter> filters_;
};

}  // namespace floe

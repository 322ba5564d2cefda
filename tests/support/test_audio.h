#pragma once

#include <sndfile.h>

#include <cmath>
#include <filesystem>
#include <numbers>
#include <vector>

#include "kernels/error.h"

namespace floe::test {

// `samples` is [frames, channels]; `format` is libsndfile's.
inline std::filesystem::path write_clip(const std::filesystem::path& path, const std::vector<float>& samples,
                                        int rate = 16'000, int channels = 1,
                                        int format = SF_FORMAT_WAV | SF_FORMAT_FLOAT) {
  std::filesystem::create_directories(path.parent_path());
  SF_INFO info{.samplerate = rate, .channels = channels, .format = format};
  SNDFILE* file = sf_open(path.c_str(), SFM_WRITE, &info);
  FLOE_CHECK(file != nullptr);
  sf_write_float(file, samples.data(), std::ssize(samples));
  sf_close(file);
  return path;
}

// A tone of amplitude 0.4 in the first channel, and silence in the others.
inline std::vector<float> tone(double hertz, double seconds, int rate = 16'000, int channels = 1) {
  std::vector<float> samples(std::lround(seconds * rate) * channels);
  for (size_t i = 0; i < samples.size() / channels; ++i) {
    samples[i * channels] = static_cast<float>(0.4 * std::sin(2 * std::numbers::pi * hertz * i / rate));
  }
  return samples;
}

}  // namespace floe::test

#include <algorithm>
#include <numeric>

#include "runtime/audio/feature_loader.h"
#include "runtime/audio/window.h"
#include "tests/support/test_audio.h"
#include "tests/support/test_support.h"

namespace floe::test {
namespace {

// Half a second, `repeats` times: a sweep from 200 to 3,200 Hz, and a tone at 7 kHz.
std::vector<float> sweep_and_tone(size_t repeats) {
  std::vector<float> samples(8000 * repeats);
  for (size_t i = 0; i < samples.size(); ++i) {
    const double t = static_cast<double>(i % 8000) / kSampleRate, turn = 2 * std::numbers::pi;
    samples[i] = static_cast<float>(0.5 * std::sin(turn * (200 + 3000 * t) * t) + 0.1 * std::cos(turn * 7000 * t));
  }
  return samples;
}

struct MelValue {
  int frame, bin;
  float value;
};

void check_mel(int bins, const std::vector<float>& features, const std::vector<MelValue>& expected) {
  REQUIRE(std::ssize(features) == kMelFrames * bins);
  for (const MelValue& at : expected) CHECK(std::abs(features[at.frame * bins + at.bin] - at.value) < 1e-4);
}

}  // namespace

TEST_CASE("log-mel gives the values of transformers' WhisperFeatureExtractor") {
  const auto mean = [](const std::vector<float>& x) { return std::accumulate(x.begin(), x.end(), 0.0) / x.size(); };
  const std::vector<float> narrow = LogMel(80).compute(sweep_and_tone(1));
  check_mel(80, narrow,
            {{0, 3, 1.31831F},
             {0, 76, 0.85894F},
             {25, 40, 1.38196F},
             {50, 56, 1.24704F},
             {51, 56, 0.35357F},
             {51, 76, 0.02667F},
             {2999, 0, -0.56895F}});
  CHECK(std::abs(mean(narrow) + 0.5642127) < 1e-6);

  const std::vector<float> wide = LogMel(128).compute(sweep_and_tone(1));
  check_mel(128, wide,
            {{0, 11, 1.3972F},
             {0, 124, -0.24994F},
             {25, 64, 1.39906F},
             {50, 90, 1.26639F},
             {51, 90, 0.35708F},
             {51, 124, -0.0428F},
             {2999, 0, -0.51988F}});
  CHECK(std::abs(mean(wide) + 0.5157572) < 1e-6);

  // A full 30 s is mirrored at its end, and silence sits at the floor.
  check_mel(80, LogMel(80).compute(sweep_and_tone(60)),
            {{2999, 0, -0.22983F}, {2999, 40, -0.13839F}, {2999, 79, -0.14274F}});
  check_mel(80, LogMel(80).compute({}), {{0, 0, -1.5F}, {2999, 79, -1.5F}});
}

TEST_CASE("a long clip's windows are slices of the features of all of it") {
  const TempFolder folder;
  std::vector<float> samples = sweep_and_tone(61);
  for (size_t i = 0; i < 480'000; ++i) samples[i] /= 100;  // so that the floor depends on the second window
  const Clip clip{write_clip(folder / "long.wav", samples)};
  const LogMel log_mel(80);
  const float loudest = std::ranges::max(log_mel.powers(clip, 488'000, 3000));
  const Window window{.parts = {{clip}}, .long_clip = Window::LongClip{488'000, loudest}, .first_frame = 2900};
  // Frames 2900, 2925 and 3049 of transformers' features, then its padding.
  check_mel(
      80, window.features(log_mel),
      {{0, 3, 0.18270F}, {25, 40, 0.38196F}, {25, 0, -0.56895F}, {149, 40, -0.13839F}, {150, 0, 0}, {2999, 79, 0}});
}

TEST_CASE("SpecAugment zeroes runs of heard frames and bands of bins, by its key") {
  const auto masked = [](const SpecAugment& masks) {
    std::vector<float> features(400 * 20, 1);
    masks.apply(features, 20, 200);
    return features;
  };
  const std::vector<float> runs = masked({.time = {0.2, 10, 2}, .key = 1});
  const auto zeros = std::ranges::count(runs, 0);
  CHECK((zeros > 10 * 20 && zeros <= 40 * 20 && zeros % 20 == 0));
  CHECK(std::count(runs.begin() + 200 * 20, runs.end(), 0) == 0);
  CHECK(runs == masked({.time = {0.2, 10, 2}, .key = 1}));
  CHECK(runs != masked({.time = {0.2, 10, 2}, .key = 2}));
  CHECK(std::ranges::count(masked({.frequency = {0.25, 5, 0}}), 0) == 400 * 5);
  CHECK(std::ranges::count(masked({.time = {0.5, 201, 2}}), 0) == 0);
}

TEST_CASE("the feature loader gives each clip's own features, queued or not") {
  const TempFolder folder;
  const auto low = write_clip(folder / "low.wav", tone(300, 0.2, 8000), 8000);
  const auto high = write_clip(folder / "high.wav", tone(3000, 0.2));
  const LogMel log_mel(80);
  const auto low_features = floats_as(DType::BF16, log_mel.compute(load_clip({low})));
  const auto high_features = floats_as(DType::BF16, log_mel.compute(load_clip({high})));
  REQUIRE(low_features != high_features);
  for (const int threads : {0, 3}) {
    FeatureLoader loader(80, DType::BF16, threads);
    CHECK(loader.take(Window::of({high})) == high_features);
    for (const auto& clip : {low, folder / "absent.wav", high, low}) loader.prefetch(Window::of({clip}));
    CHECK(loader.take(Window::of({high})) == high_features);
    CHECK_CONTAINS(refusal([&] { loader.take(Window::of({folder / "absent.wav"})); }), "absent.wav");
    CHECK(loader.take(Window::of({low})) == low_features);
    CHECK(loader.take(Window::of({low})) == low_features);
    for (int i = 0; i < 20; ++i) loader.prefetch(Window::of({high}));  // the loader is destroyed with these outstanding
  }
}

}  // namespace floe::test

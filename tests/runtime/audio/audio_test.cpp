#include <algorithm>
#include <numeric>

#include "runtime/audio/clip.h"
#include "runtime/audio/feature_loader.h"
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

TEST_CASE("clips of any format, rate, depth and channel count become the same 16 kHz mono") {
  struct Encoding {
    const char* name;
    int rate, channels, format;
    float tolerance;
  };
  const TempFolder folder;
  const std::vector<float> expected = tone(440, 0.5);
  for (const Encoding& encoding : {Encoding{"8.wav", 8000, 1, SF_FORMAT_WAV | SF_FORMAT_PCM_U8, 0.02F},
                                   Encoding{"16.wav", 16'000, 2, SF_FORMAT_WAV | SF_FORMAT_PCM_16, 1e-3F},
                                   Encoding{"24.flac", 44'100, 6, SF_FORMAT_FLAC | SF_FORMAT_PCM_24, 1e-3F},
                                   Encoding{"a.ogg", 22'050, 1, SF_FORMAT_OGG | SF_FORMAT_VORBIS, 0.05F},
                                   Encoding{"a.opus", 48'000, 1, SF_FORMAT_OGG | SF_FORMAT_OPUS, 0.05F},
                                   Encoding{"a.mp3", 48'000, 2, SF_FORMAT_MPEG | SF_FORMAT_MPEG_LAYER_III, 0.05F}}) {
    INFO(std::string(encoding.name));
    const std::vector<float> samples =
        load_clip(write_clip(folder / encoding.name, tone(440, 0.5, encoding.rate, encoding.channels), encoding.rate,
                             encoding.channels, encoding.format));
    REQUIRE(samples.size() == expected.size());
    float error = 0;
    for (size_t i = 1000; i < 7000; ++i)
      error = std::max(error, std::abs(samples[i] * encoding.channels - expected[i]));
    CHECK(error < encoding.tolerance);
  }
}

TEST_CASE("missing, damaged, empty and over-long clips are refused by name") {
  const TempFolder folder;
  const auto loading = [](const std::filesystem::path& path) { return refusal([&] { load_clip(path); }); };
  CHECK_CONTAINS(loading(folder / "absent.wav"), "there is no file");
  CHECK_CONTAINS(loading(folder.write("text.wav", "not audio")), "text.wav cannot be read as WAV");
  CHECK_CONTAINS(loading(write_clip(folder / "empty.wav", {})), "empty.wav holds no sound");
  CHECK_CONTAINS(loading(write_clip(folder / "nan.wav", {0, NAN})), "nan.wav holds NaN");
  CHECK_CONTAINS(loading(write_clip(folder / "slow.wav", {0}, 10)), "sampled at 10 Hz");
  const auto flac = write_clip(folder / "cut.flac", tone(440, 2), 16'000, 1, SF_FORMAT_FLAC | SF_FORMAT_PCM_16);
  std::filesystem::resize_file(flac, std::filesystem::file_size(flac) / 2);
  CHECK_CONTAINS(loading(flac), "cut.flac is ");

  CHECK(load_clip(write_clip(folder / "30.wav", tone(100, 30, 1000), 1000)).size() == 480'000);
  CHECK_CONTAINS(loading(write_clip(folder / "45.wav", tone(100, 45, 1000), 1000)), "45.wav lasts 45.00 s");
  CHECK(check_clip(folder / "45.wav") == 45);
}

TEST_CASE("the feature loader gives each clip's own features, queued or not") {
  const TempFolder folder;
  const auto low = write_clip(folder / "low.wav", tone(300, 0.2, 8000), 8000);
  const auto high = write_clip(folder / "high.wav", tone(3000, 0.2));
  const LogMel log_mel(80);
  const auto low_features = log_mel.compute(load_clip(low)), high_features = log_mel.compute(load_clip(high));
  REQUIRE(low_features != high_features);
  for (const int threads : {0, 3}) {
    FeatureLoader loader(80, threads);
    CHECK(loader.take(high) == high_features);
    for (const auto& clip : {low, folder / "absent.wav", high, low}) loader.prefetch(clip);
    CHECK(loader.take(high) == high_features);
    CHECK_CONTAINS(refusal([&] { loader.take(folder / "absent.wav"); }), "absent.wav");
    CHECK(loader.take(low) == low_features);
    CHECK(loader.take(low) == low_features);
    loader.prefetch(low);
    loader.clear();
    for (int i = 0; i < 20; ++i) loader.prefetch(high);  // the loader is destroyed with these outstanding
  }
}

}  // namespace floe::test

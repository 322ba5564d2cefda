#include "runtime/audio/clip.h"

#include <sndfile.h>
#include <soxr.h>

#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>

#include "kernels/error.h"

namespace floe {
namespace {

// Float files may hold anything. Beyond this, the power spectrum would overflow.
constexpr float kMaxSampleMagnitude = 1e12F;

struct MonoClip {
  std::vector<float> samples;  // decoding stops just past the limit
  int rate = 0;
  double seconds = 0;
};

MonoClip decode_to_mono(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) refuse("there is no file {}", path.string());
  SF_INFO info{};
  const std::unique_ptr<SNDFILE, int (*)(SNDFILE*)> file(sf_open(path.c_str(), SFM_READ, &info), sf_close);
  // libsndfile keeps the cause of a failed open in a global, which other threads overwrite.
  if (!file) refuse("{} cannot be read as WAV, FLAC, MP3 or Ogg; convert it, for example with ffmpeg", path.string());
  if (info.samplerate < kMinClipRate || info.samplerate > kMaxClipRate) {
    refuse("{} is sampled at {} Hz; Floe reads {} to {} Hz", path.string(), info.samplerate, kMinClipRate,
           kMaxClipRate);
  }

  constexpr int64_t kBlockFrames = 4096;
  const int64_t limit = int64_t{kMaxClipSeconds} * info.samplerate;
  MonoClip clip{.rate = info.samplerate};
  clip.samples.reserve(std::clamp<int64_t>(info.frames, 0, limit));
  std::vector<float> block(kBlockFrames * info.channels);  // [frames, channels]
  while (std::ssize(clip.samples) <= limit) {
    const int64_t frames = sf_readf_float(file.get(), block.data(), kBlockFrames);
    if (sf_error(file.get()) != SF_ERR_NO_ERROR) refuse("{} is damaged: {}", path.string(), sf_strerror(file.get()));
    if (frames <= 0) break;
    for (int64_t i = 0; i < frames; ++i) {
      const float* frame = &block[i * info.channels];
      const float mean = std::accumulate(frame, frame + info.channels, 0.0F) / info.channels;
      if (!(std::abs(mean) <= kMaxSampleMagnitude)) refuse("{} holds NaN or huge samples", path.string());
      clip.samples.push_back(mean);
    }
  }

  const int64_t decoded = std::ssize(clip.samples);
  const int64_t stated = info.frames == SF_COUNT_MAX ? decoded : info.frames;  // a stream states no length
  const bool states_exact_length = (info.format & SF_FORMAT_TYPEMASK) == SF_FORMAT_FLAC;
  if (states_exact_length && decoded <= limit && decoded < stated) refuse("{} is truncated", path.string());
  if (decoded == 0) refuse("{} holds no sound", path.string());
  clip.seconds = static_cast<double>(decoded > limit ? std::max(decoded, stated) : decoded) / info.samplerate;
  return clip;
}

}  // namespace

std::vector<float> load_clip(const std::filesystem::path& path) {
  MonoClip clip = decode_to_mono(path);
  if (clip.seconds > kMaxClipSeconds) {
    refuse("{} lasts {:.2f} s; split it into clips of at most {} s", path.string(), clip.seconds, kMaxClipSeconds);
  }
  if (clip.rate == kSampleRate) return std::move(clip.samples);

  // The quality and the length are librosa's, which most Whisper recipes load audio with.
  std::vector<float> resampled((clip.samples.size() * kSampleRate + clip.rate - 1) / clip.rate);
  const soxr_quality_spec_t quality = soxr_quality_spec(SOXR_HQ, 0);
  const soxr_runtime_spec_t one_thread = soxr_runtime_spec(1);
  const soxr_error_t error = soxr_oneshot(clip.rate, kSampleRate, 1, clip.samples.data(), clip.samples.size(), nullptr,
                                          resampled.data(), resampled.size(), nullptr, nullptr, &quality, &one_thread);
  if (error != nullptr) fail("cannot resample {}: {}", path.string(), error);
  return resampled;
}

double check_clip(const std::filesystem::path& path) { return decode_to_mono(path).seconds; }

}  // namespace floe

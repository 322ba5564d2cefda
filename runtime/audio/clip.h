#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace floe {

// What Whisper hears.
constexpr int kSampleRate = 16'000;
constexpr int kMaxClipSeconds = 30;

constexpr int kMinClipRate = 1'000, kMaxClipRate = 768'000;

// WAV, FLAC, MP3 or Ogg as mono at kSampleRate. Refuses a clip that is missing, damaged, empty or over the limit.
std::vector<float> load_clip(const std::filesystem::path& path);

// Decodes and refuses as load_clip does, but gives only the duration in seconds, which may be over the limit.
double check_clip(const std::filesystem::path& path);

}  // namespace floe

#include "runtime/audio/log_mel.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "kernels/error.h"
#include "runtime/audio/clip.h"

namespace floe {
namespace {

constexpr int kFftSize = 400, kFftHop = 160, kFrequencies = kFftSize / 2 + 1;
constexpr int kPaddedSamples = kMaxClipSeconds * kSampleRate;
constexpr int kMaxMelBins = 256;
constexpr float kMinMelPower = 1e-10F, kMelDecades = 8;

// Frames are transformed side by side, one in each lane of a vector.
constexpr int kFrameLanes = 4;
using FrameLanes [[gnu::vector_size(kFrameLanes * sizeof(float))]] = float;
struct ComplexLanes {
  FrameLanes re, im;
};

// exp(-2 pi i k / kFftSize), in every lane.
const std::array<ComplexLanes, kFftSize>& fft_roots() {
  static const auto roots = [] {
    std::array<ComplexLanes, kFftSize> table{};
    for (int k = 0; k < kFftSize; ++k) {
      table[k].re += static_cast<float>(std::cos(2 * std::numbers::pi * k / kFftSize));
      table[k].im -= static_cast<float>(std::sin(2 * std::numbers::pi * k / kFftSize));
    }
    return table;
  }();
  return roots;
}

// The DFT of N real values, every (kFftSize / N)-th from `in`, by decimation in time: 400 = 2 * 2 * 2 * 2 * 5 * 5.
// Half of the outputs are computed, and the rest are their conjugates.
template <int N>
void real_dft(const FrameLanes* in, const ComplexLanes* roots, ComplexLanes* out) {
  if constexpr (N == 1) {
    out[0] = {in[0], FrameLanes{}};
  } else {
    constexpr int kRadix = N % 2 == 0 ? 2 : 5, kPart = N / kRadix, kStride = kFftSize / N;
    ComplexLanes parts[kRadix][kPart];
    for (int r = 0; r < kRadix; ++r) real_dft<kPart>(in + r * kStride, roots, parts[r]);
    for (unsigned k = 0; k <= N / 2; ++k) {
      ComplexLanes sum = parts[0][k % kPart];
#pragma GCC unroll 4
      for (unsigned r = 1; r < kRadix; ++r) {
        const ComplexLanes &x = parts[r][k % kPart], &root = roots[r * k % N * kStride];
        sum.re += x.re * root.re - x.im * root.im;
        sum.im += x.re * root.im + x.im * root.re;
      }
      out[(N - k) % N] = {sum.re, -sum.im};
      out[k] = sum;
    }
  }
}

// The power spectra of kFrameLanes Hann-windowed frames, kFftHop apart, the first of which starts at `signal`.
std::array<FrameLanes, kFrequencies> power_spectra(const float* signal) {
  const ComplexLanes* roots = fft_roots().data();
  FrameLanes frames[kFftSize];
  for (int i = 0; i < kFftSize; ++i) {
    const FrameLanes samples = {signal[i], signal[i + kFftHop], signal[i + 2 * kFftHop], signal[i + 3 * kFftHop]};
    frames[i] = samples * (0.5F - 0.5F * roots[i].re);
  }
  ComplexLanes spectra[kFftSize];
  real_dft<kFftSize>(frames, roots, spectra);
  std::array<FrameLanes, kFrequencies> power;
  for (int k = 0; k < kFrequencies; ++k) power[k] = spectra[k].re * spectra[k].re + spectra[k].im * spectra[k].im;
  return power;
}

// Slaney's scale: linear to 15 mel at 1 kHz, then 27 mel for each factor of 6.4.
double mel_to_hertz(double mel) { return mel < 15 ? mel * 1000 / 15 : 1000 * std::pow(6.4, (mel - 15) / 27); }

}  // namespace

LogMel::LogMel(int bins) {
  if (bins < 1 || bins > kMaxMelBins) refuse("num_mel_bins is {}; it must be from 1 to {}", bins, kMaxMelBins);
  const double top_mel = 15 + 27 * std::log(kSampleRate / 2000.0) / std::log(6.4);
  const auto corner = [&](int index) { return mel_to_hertz(top_mel * index / (bins + 1)); };
  for (int bin = 0; bin < bins; ++bin) {
    const double low = corner(bin), peak = corner(bin + 1), high = corner(bin + 2);
    Filter& filter = filters_.emplace_back();
    for (int k = 0; k < kFrequencies; ++k) {
      const double hertz = static_cast<double>(k) * kSampleRate / kFftSize;
      const double height = std::min((hertz - low) / (peak - low), (high - hertz) / (high - peak));
      if (height <= 0) continue;
      if (filter.weights.empty()) filter.first_frequency = k;
      filter.weights.push_back(static_cast<float>(height * 2 / (high - low)));  // unit area
    }
  }
}

std::vector<float> LogMel::compute(std::span<const float> samples) const {
  FLOE_CHECK(samples.size() <= kPaddedSamples);
  // Later frames see only padding, and need no transform.
  static_assert(kMelFrames % kFrameLanes == 0);
  const int touched = (static_cast<int>(samples.size()) + kFftSize / 2 + kFftHop - 1) / kFftHop;
  const int frames = std::min((touched + kFrameLanes - 1) / kFrameLanes * kFrameLanes, kMelFrames);

  // Frames are centred on their sample, with the padded clip mirrored at both ends.
  std::vector<float> signal((frames - 1) * kFftHop + kFftSize);
  for (int i = 0; i < std::ssize(signal); ++i) {
    const int at = std::abs(i - kFftSize / 2), mirrored = std::min(at, 2 * (kPaddedSamples - 1) - at);
    if (mirrored < std::ssize(samples)) signal[i] = samples[mirrored];
  }

  const int bins = static_cast<int>(filters_.size());
  std::vector<float> features(kMelFrames * bins);
  for (int frame = 0; frame < frames; frame += kFrameLanes) {
    const auto power = power_spectra(&signal[frame * kFftHop]);
    for (int bin = 0; bin < bins; ++bin) {
      const Filter& filter = filters_[bin];
      FrameLanes sum{};
      for (size_t i = 0; i < filter.weights.size(); ++i) sum += filter.weights[i] * power[filter.first_frequency + i];
      for (int lane = 0; lane < kFrameLanes; ++lane) features[(frame + lane) * bins + bin] = sum[lane];
    }
  }

  // (log10(power) + 4) / 4, no more than kMelDecades below the loudest.
  const auto padding = features.begin() + frames * bins;
  const float floor =
      std::max(*std::max_element(features.begin(), padding) * std::pow(10.0F, -kMelDecades), kMinMelPower);
  const auto scale = [floor](float power) {
    return std::log(std::max(power, floor)) * (std::numbers::log10e_v<float> / 4) + 1;
  };
  std::transform(features.begin(), padding, features.begin(), scale);
  std::fill(padding, features.end(), scale(0));
  return features;
}

}  // namespace floe

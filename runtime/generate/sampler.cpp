#include "runtime/generate/sampler.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/formulas.h"

namespace floe {
namespace {

float largest(std::span<const float> logits) {
  float most = -INFINITY;
#pragma omp simd reduction(max : most)
  for (size_t i = 0; i < logits.size(); ++i)
    most = logits[i] > most ? logits[i] : most;  // NOLINT(modernize-loop-convert)
  return most;
}

}  // namespace

float log_sum_exp(std::span<const float> logits) {
  const float most = largest(logits);
  float sum = 0;
  for (const float logit : logits) sum += logit > most - 20 ? fast_exp(logit - most) : 0;
  return most + std::log(sum);
}

int32_t sample_token(std::span<const float> logits, const Sampling& options, uint64_t key) {
  // Several times as fast as max_element. Logits that are all NaN give token 0.
  const auto best = static_cast<int32_t>((std::ranges::find(logits, largest(logits)) - logits.begin()) % logits.size());
  if (options.temperature == 0) return best;

  struct Candidate {
    float scaled;  // the log of its probability, relative to the best one's
    int32_t token;
    auto operator<=>(const Candidate&) const = default;  // NOLINT(modernize-use-nullptr): a false finding
  };
  std::vector<Candidate> candidates;
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    const auto scaled = static_cast<float>((logits[token] - logits[best]) / options.temperature);
    if (scaled > -30) candidates.push_back({scaled, token});
  }
  if (options.top_k > 0 && options.top_k < std::ssize(candidates)) {
    std::ranges::nth_element(candidates, candidates.begin() + options.top_k, std::greater());
    candidates.resize(options.top_k);
  }
  if (options.top_p < 1 && !candidates.empty()) {
    double total = 0, kept = 0;
    for (const Candidate& candidate : candidates) total += std::exp(candidate.scaled);
    // A heap yields the few likeliest without sorting the whole vocabulary.
    std::make_heap(candidates.begin(), candidates.end());  // GCC 11 crashes on the ranges form
    auto end = candidates.end();
    do {
      std::pop_heap(candidates.begin(), end--);
      kept += std::exp(end->scaled);
    } while (end != candidates.begin() && kept < options.top_p * total);
    candidates.erase(candidates.begin(), end);
  }

  // Gumbel noise keyed by token: a rounding error changes the draw only if it swaps the top two.
  Candidate drawn{-INFINITY, best};
  for (const auto& [scaled, token] : candidates) {
    drawn = std::max(drawn, {scaled - std::log(-std::log(random_uniform(subkey(key, token)))), token});
  }
  return drawn.token;
}

}  // namespace floe

#include "runtime/generate/search.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/random.h"

namespace floe {

// Enough that every beam can go on, even if all stop tokens are among the best.
int64_t Search::candidates() const {
  return request.beams == 1 ? 1 : request.beams * std::max<int64_t>(2, 1 + std::ssize(request.stop_tokens));
}

void Search::propose(const Beam& beam, std::span<float> logits, std::span<double> proposal) const {
  const bool watches = request.watched && beam.tokens.empty();
  const float log_sum = watches || request.beams > 1 ? log_sum_exp(logits) : 0;
  if (watches) proposal[0] = std::exp(logits[*request.watched] - log_sum);
  if (request.beams > 1) {
    for (float& logit : logits) logit -= log_sum;
  }
  for (const LogitRule& rule : request.rules) rule(beam.tokens, logits);
  for (const int32_t token : request.stop_tokens) {
    if (comes_too_early(beam, token)) logits[token] = -INFINITY;
  }
  if (request.beams == 1) {
    const int32_t token = sample_token(logits, request.sampling, subkey(request.key, beam.tokens.size()));
    proposal[1] = token;
    proposal[2] = request.scored ? logits[token] - log_sum_exp(logits) : 0;
    return;
  }
  std::vector<int32_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  const int64_t count = std::min(candidates(), std::ssize(order));
  std::ranges::partial_sort(order, order.begin() + count, std::greater(), [&](int32_t token) { return logits[token]; });
  for (int64_t i = 0; i < candidates(); ++i) {
    proposal[1 + 2 * i] = i < count ? order[i] : 0;
    proposal[2 + 2 * i] = i < count ? logits[order[i]] : -INFINITY;
  }
}

bool Search::is_greedy() const {
  return request.beams == 1 && request.sampling.temperature == 0 && request.rules.empty() && !request.scored &&
         !request.watched;
}

bool Search::comes_too_early(const Beam& beam, int32_t token) const {
  return std::ssize(beam.tokens) < request.min_new_tokens && std::ranges::count(request.stop_tokens, token) > 0;
}

void Search::finish(const Beam& beam, bool stopped) {
  const double mean = beam.score / static_cast<double>(beam.tokens.size());
  if (finished_.empty() || mean > finished_[0]) {
    result_.tokens.assign(beam.tokens.begin(), beam.tokens.end() - (stopped ? 1 : 0));
    result_.log_probability = mean;
  }
  finished_.insert(std::ranges::upper_bound(finished_, mean, std::greater()), mean);
  finished_.resize(std::min<size_t>(finished_.size(), request.beams));
}

// The first child keeps its parent's lane, so no lane is both read and written.
std::vector<Search::Fork> Search::assign_lanes() {
  std::vector<bool> taken(request.beams);
  std::vector<Beam*> forked;
  for (Beam& beam : beams_) {
    if (taken[beam.lane]) forked.push_back(&beam);
    taken[beam.lane] = true;
  }
  std::vector<Fork> forks;
  for (Beam* beam : forked) {
    const auto lane = static_cast<int>(std::find(taken.begin(), taken.end(), false) - taken.begin());
    taken[lane] = true;
    forks.push_back({beam->lane, lane});
    beam->lane = lane;
  }
  return forks;
}

std::vector<Search::Fork> Search::advance(std::span<const double> proposals) {
  const int64_t length = std::ssize(beams_[0].tokens) + 1;
  if (length == 1) result_.watched_probability = proposals[0];
  struct Step {
    double score;
    size_t parent;
    int32_t token;
  };
  std::vector<Step> steps;
  for (size_t parent = 0; parent < beams_.size(); ++parent) {
    const std::span<const double> own = proposals.subspan(parent * proposal_size() + 1);
    for (int64_t i = 0; i < candidates(); ++i) {
      const double score = beams_[parent].score + own[2 * i + 1];
      if (score > -INFINITY || steps.empty()) steps.push_back({score, parent, static_cast<int32_t>(own[2 * i])});
    }
  }
  std::ranges::stable_sort(steps, std::greater(), &Step::score);

  std::vector<Beam> next;
  for (int64_t place = 0; place < std::min(std::ssize(steps), candidates()) && std::ssize(next) < request.beams;
       ++place) {
    const auto& [score, parent, token] = steps[place];
    Beam beam{beams_[parent].tokens, score, beams_[parent].lane};
    beam.tokens.push_back(token);
    const bool stopped = std::ranges::count(request.stop_tokens, token) > 0;
    if (!stopped && length < request.max_new_tokens) {
      next.push_back(std::move(beam));
    } else if (place < request.beams) {
      finish(beam, stopped);
    }
  }
  const bool hopeless = !next.empty() && std::ssize(finished_) == request.beams &&
                        next[0].score / static_cast<double>(length) <= finished_.back();
  beams_ = hopeless ? std::vector<Beam>() : std::move(next);
  return assign_lanes();
}

}  // namespace floe

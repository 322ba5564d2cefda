#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "runtime/generate/logit_rules.h"
#include "runtime/generate/sampler.h"

namespace floe {

struct Window;

// One prompt to continue, and how.
struct SearchRequest {
  std::vector<int32_t> prompt;
  int64_t min_new_tokens = 0, max_new_tokens = 1;
  std::vector<int32_t> stop_tokens;
  std::vector<LogitRule> rules;
  int beams = 1;
  Sampling sampling;  // with one beam
  uint64_t key = 0;
  bool scored = false;                  // whether log_probability is wanted; beams always have it
  std::optional<int32_t> watched;       // a token whose probability right after the prompt, before any rule, is wanted
  std::shared_ptr<const Window> audio;  // for a model that listens
  std::vector<int32_t> source;          // for an encoder of text

  // With a start token, the prompt goes to the encoder, and the search follows that token.
  void set_prompt(std::vector<int32_t> tokens, std::optional<int32_t> decoder_start) {
    if (decoder_start) source = std::exchange(tokens, {*decoder_start});
    prompt = std::move(tokens);
  }
  // Of one beam.
  int64_t cached_tokens() const { return std::ssize(prompt) + max_new_tokens - 1; }
};

struct SearchResult {
  std::vector<int32_t> tokens;  // without the stop token
  double log_probability = 0;   // the mean over them and that
  double watched_probability = 0;
};

// Greedy, sampled or beam search, the last as transformers does it. Only the head's stage has logits, so it proposes
// tokens there, and every stage advances by those proposals.
class Search {
 public:
  explicit Search(SearchRequest wanted) : request(std::move(wanted)) {}

  struct Beam {
    std::vector<int32_t> tokens;
    double score = 0;
    int lane = 0;  // which of request.beams stretches of the cache holds it
  };
  // Those that go on; none once the search has ended.
  const std::vector<Beam>& beams() const { return beams_; }
  const SearchResult& result() const { return result_; }

  // The watched probability, then pairs of a token and its log-probability.
  int64_t proposal_size() const { return 1 + 2 * candidates(); }
  // Uses up the logits. Thread-safe.
  void propose(const Beam& beam, std::span<float> logits, std::span<double> proposal) const;

  // Whether the proposal is the likeliest token and no more, unless that comes too early.
  bool is_greedy() const;
  bool comes_too_early(const Beam& beam, int32_t token) const;

  // A beam that has forked needs a copy of its parent's lane.
  struct Fork {
    int from, to;
  };
  // Takes a proposal for each beam.
  std::vector<Fork> advance(std::span<const double> proposals);

  const SearchRequest request;

 private:
  int64_t candidates() const;
  void finish(const Beam& beam, bool stopped);
  std::vector<Fork> assign_lanes();

  std::vector<Beam> beams_{1};
  std::vector<double> finished_;  // the best mean scores so far, descending
  SearchResult result_;
};

}  // namespace floe

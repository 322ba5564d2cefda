#pragma once

#include "runtime/data/speech_dataset.h"
#include "runtime/generate/decoding.h"
#include "runtime/text/wer.h"

namespace floe {

// Whisper's greedy decoding of some of a dataset's clips. Row i is example indices[i].
class Transcription final : public Decoding {
 public:
  Transcription(const SpeechDataset& data, std::span<const int64_t> indices, std::optional<int64_t> max_new_tokens = {})
      : data_(data), indices_(indices), max_new_tokens_(max_new_tokens.value_or(INT32_MAX)) {}

  // The corpus's word errors. Collective.
  WerCounts score(const Engine& engine, ClipSource& clips) const;

 private:
  int64_t rows() const override { return std::ssize(indices_); }
  Draft start(int64_t row) const override;
  int64_t longest_read(int64_t row) const override { return std::ssize(prompt(row)); }
  int64_t cached_tokens() const override { return data_.tokens().max_length; }
  int32_t choose(const Draft& draft, std::span<float> logits) const override;
  void accept(Draft& draft, int32_t token) const override;

  std::span<const int32_t> prompt(int64_t row) const { return data_.prompt(indices_[row]); }

  const SpeechDataset& data_;
  std::span<const int64_t> indices_;
  int64_t max_new_tokens_;
};

}  // namespace floe

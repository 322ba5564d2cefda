#include "runtime/data/whisper_labels.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/tensor.h"
#include "runtime/data/id_rows.h"

namespace floe {
namespace {

using Heard = std::span<const Utterance* const>;

constexpr int64_t kSamplesInStep = kSampleRate / 50;  // of a timestamp

// From the start token on.
LabelledIds transcript_of(const WhisperTokens& tokens, Heard heard, bool timestamps) {
  const Utterance& first = *heard[0];
  LabelledIds sequence;
  sequence.append({&tokens.start, 1}, false);
  if (first.labels) {
    for (const int32_t label : *first.labels)
      sequence.append({label == kNoLabel ? &tokens.pad : &label, 1}, label != kNoLabel);
    return sequence;
  }
  std::vector<int32_t> ids(first.steering.begin() + 1, first.steering.end() - (timestamps ? 1 : 0));
  int64_t samples = 0;
  int32_t latest = 0;
  for (const Utterance* utterance : heard) {
    const double offset = static_cast<double>(samples) / kSampleRate;
    for (const Phrase& phrase : utterance->phrases) {
      if (phrase.ids.empty()) continue;
      if (timestamps) ids.push_back(std::max(latest, tokens.timestamp(offset + phrase.start)));
      ids.insert(ids.end(), phrase.ids.begin(), phrase.ids.end());
      if (timestamps)
        ids.push_back(latest =
                          tokens.timestamp(offset + std::min(std::max(phrase.end, phrase.start + kTimestampSeconds),
                                                             utterance->seconds)));
    }
    samples += samples_in_window(*utterance);
  }
  if (timestamps && latest == 0) ids.push_back(tokens.timestamp(0));  // decoding starts even silence with one
  ids.push_back(tokens.end);
  sequence.append(ids, true);
  return sequence;
}

Example example_of(LabelledIds ids, Heard heard, const std::optional<SpecAugment>& masks) {
  Window window{.masks = masks};
  int64_t samples = 0;
  for (const Utterance* utterance : heard) {
    window.parts.push_back({utterance->clip, std::exchange(samples, samples + samples_in_window(*utterance))});
    window.seconds += utterance->seconds;
  }
  const auto kept = std::make_shared<const LabelledIds>(std::move(ids));
  return {{{kept->input_ids, kept->labels}},
          std::make_shared<const Window>(std::move(window)),
          heard[0]->place.index,
          kept};
}

}  // namespace

int64_t samples_in_window(const Utterance& utterance) {
  return round_up(std::llround(utterance.seconds * kSampleRate), kSamplesInStep);
}

int64_t WhisperLabeller::count_labels(Heard heard, bool timestamps) const {
  return std::ssize(transcript_of(tokens, heard, timestamps).labels) - 1;
}

Example WhisperLabeller::plain_example(const Utterance& utterance) const {
  const std::array heard{&utterance};
  return example_of(transcript_of(tokens, heard, false), heard, std::nullopt);
}

Example WhisperLabeller::example(Heard heard, std::optional<uint64_t> key) const {
  const auto takes = [&](const char* choice, double share) {
    return key ? random_uniform(subkey(*key, choice)) < share : share > 0;
  };
  const bool timestamps =
      tokens.has_timestamps() && takes("timestamps", timestamp_share) && count_labels(heard, true) <= max_labels;
  const LabelledIds transcript = transcript_of(tokens, heard, timestamps);
  const std::span<const int32_t> earlier = heard[0]->earlier;
  const int64_t room =
      std::min({std::ssize(earlier), int64_t{tokens.max_labels} / 2 - 1, max_labels - std::ssize(transcript.labels)});
  LabelledIds sequence;
  if (const std::optional<int32_t> opener = tokens.previous_text; opener && room > 0 && takes("prompt", prompt_share)) {
    sequence.append({&*opener, 1}, false);
    sequence.append(earlier.last(room), false);
  }
  sequence.input_ids.insert(sequence.input_ids.end(), transcript.input_ids.begin(), transcript.input_ids.end());
  sequence.labels.insert(sequence.labels.end(), transcript.labels.begin(), transcript.labels.end());
  std::optional<SpecAugment> drawn = masks;
  if (drawn) drawn->key = subkey(key.value_or(0), "masks");
  return example_of(std::move(sequence), heard, drawn);
}

}  // namespace floe

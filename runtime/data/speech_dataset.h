#pragma once

#include <functional>

#include "runtime/data/dataset.h"
#include "runtime/text/whisper_tokens.h"

namespace floe {

enum class SpeechPurpose {
  Train,       // loss, and WER too. Rows need labels, so a multilingual model needs their language
  Score,       // WER only. Rows need a transcript; examples have no sequence
  Transcribe,  // rows need only a clip, and none is left out; examples have no sequence
};

struct SpeechOptions {
  std::filesystem::path model_folder;
  SpeechPurpose purpose = SpeechPurpose::Train;
  std::string language;  // code or name, for the rows that give none
  SpeechTask task = SpeechTask::Transcribe;
  int64_t max_labels = 0;  // a limit below the decoder's own; 0 for none

  // Every clip is decoded once to check it. Ranks share that work if all of them load the dataset together and give
  // sum_over_ranks, which replaces each value by its sum over the ranks.
  bool check_clips = true;
  int threads = 0;  // 0: OpenMP's default
  int rank = 0, ranks = 1;
  std::function<void(std::span<double>)> sum_over_ranks;
};

// Example i is the i-th row that was not left out.
class SpeechDataset : public Dataset {
 public:
  virtual const WhisperTokens& tokens() const = 0;
  // What the decoder reads before it generates, from the start token on. It may hold kDetectLanguage.
  virtual std::span<const int32_t> prompt(int64_t index) const = 0;

  // False only when training on tokenised rows with no tokenizer files; the next two then have no text to give.
  virtual bool has_tokenizer() const = 0;
  virtual const std::string& reference(int64_t index) const = 0;
  // Generated tokens as text, without special tokens, timestamps or outer spaces.
  virtual std::string decode(std::span<const int32_t> ids) const = 0;

  // For SpeechPurpose::Transcribe: the row again, with `prediction`, as one line of JSON with no line end.
  virtual std::string row_with_prediction(int64_t index, const std::string& prediction) const = 0;
};

// `path` is a file of rows, or a folder with metadata.csv or metadata.jsonl. Missing and undecodable clips are
// refused. Rows with too long a clip, too many labels or none are left out, and named in the summary.
std::unique_ptr<SpeechDataset> load_speech_dataset(const std::filesystem::path& path, const SpeechOptions& options);

}  // namespace floe

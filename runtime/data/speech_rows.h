#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "runtime/data/rows.h"

namespace floe {

// One row of a speech file, whichever names its columns have.
struct SpeechRow {
  const Row* source = nullptr;
  int64_t index = 0, line = 0;
  std::string clip_name;       // as the row spells it
  std::filesystem::path clip;  // where that is; it may not exist
  std::string language;        // empty if the row gives none

  std::optional<std::string> transcript() const;
  // Of a row that is already tokenised.
  std::optional<std::vector<int32_t>> labels(int32_t vocab_size) const;
};

// `path` itself, or a folder's metadata.csv or metadata.jsonl.
std::filesystem::path speech_rows_file(const std::filesystem::path& path);

// Whatever `visit` refuses is prefixed with the row's place in the file.
void for_each_speech_row(const std::filesystem::path& file, const std::function<void(const SpeechRow&)>& visit);

}  // namespace floe

#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace floe {

// Counts add up over rows and ranks into the corpus word error rate.
struct WordErrors {
  int64_t edits = 0;  // the fewest substitutions, deletions and insertions
  int64_t words = 0;  // in the reference

  WordErrors& operator+=(const WordErrors& other);
  // May be over 100.
  double percent() const;
};

// Words are what white space separates. Both texts are UTF-8.
WordErrors count_word_errors(std::string_view reference, std::string_view prediction);

// Whisper's basic normaliser: lower case, NFKC, nothing in brackets, no punctuation or symbols, single spaces. Unlike
// it, this keeps a letter's combining marks, which are the vowels of Indic scripts.
std::string normalize_transcript(std::string_view text);

struct WerCounts {
  WordErrors raw, normalized;

  void add(std::string_view reference, std::string_view prediction);
};

}  // namespace floe

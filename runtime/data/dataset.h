#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace floe {

constexpr int32_t kNoLabel = -100;

// Tokens that attend to each other. Labels are unshifted: labels[i] is predicted from input_ids[0..i), so labels[0]
// is never learned. For speech, input_ids is the decoder's start token followed by every label.
struct Sequence {
  std::span<const int32_t> input_ids, labels;
};

// What --batch-size counts. It is never split between micro-batches.
struct Example {
  std::vector<Sequence> sequences;  // one; chosen then rejected for a preference; several in a packed block
  std::filesystem::path audio;      // speech only
  int64_t row = 0;                  // index among the file's rows, from 0; a packed block's first
};

// Tokenised, checked examples in file order. Reading is thread-safe and cheap, and spans live as long as the dataset.
class Dataset {
 public:
  virtual ~Dataset() = default;
  virtual int64_t size() const = 0;
  virtual Example at(int64_t index) const = 0;
  // A hash of every example, equal on every host for equal data.
  virtual uint64_t fingerprint() const = 0;
  // Lines for the user: rows, tokens, labelled share, rows cut or left out, and one row as the model sees it.
  virtual std::string summary() const = 0;
};

}  // namespace floe

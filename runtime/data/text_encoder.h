#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "runtime/data/column_template.h"
#include "runtime/data/rows.h"
#include "runtime/data/text_dataset.h"
#include "runtime/text/chat_template.h"
#include "runtime/text/tokenizer.h"

namespace floe {

struct LabelledIds {
  std::vector<int32_t> input_ids, labels;

  void append(std::span<const int32_t> ids, bool learned);
};

// Tells a row's kind by its columns and turns it into tokens. Thread-safe. Refusals do not name the row.
class TextEncoder {
 public:
  explicit TextEncoder(const TextOptions& options);

  // One sequence, or the chosen and the rejected. Nothing is cut. An empty answer gives no labels.
  std::vector<LabelledIds> encode(const Row& row) const;
  std::vector<int32_t> encode_prompt(const Row& row) const;
  // The start token, unless the text spells it out, and the text.
  std::vector<int32_t> encode_opening(std::string_view text) const;
  void check_in_vocabulary(std::span<const int32_t> ids) const;
  // Every column that it looks for.
  std::vector<std::string> known_columns() const;

  // Each is loaded on first use, so that rows of ids need no files.
  const Tokenizer& tokenizer() const;
  const ChatTemplate& chat_template() const;
  bool used_tokenizer() const;

 private:
  // A prompt or an answer.
  struct Part {
    std::string text;
    std::optional<jinja::List> messages;
  };

  static std::optional<Part> read_part(const Row& row, const ColumnTemplate& pattern,
                                       std::initializer_list<std::string_view> columns);
  std::optional<Part> read_prompt(const Row& row) const;
  LabelledIds encode_supervised(const Row& row) const;
  std::vector<LabelledIds> encode_preference(const Row& row) const;
  LabelledIds encode_exchange(const Row& row, const Part& prompt, const Part& answer) const;
  LabelledIds encode_conversation(const Row& row, jinja::List messages, size_t first_answer) const;
  LabelledIds encode_document(std::string_view text) const;
  void end_with_eos(LabelledIds& sequence) const;
  bool learns_prompt() const { return options_.train_on_prompt && !options_.preference; }

  TextOptions options_;
  ColumnTemplate prompt_, completion_, chosen_, rejected_;
  mutable std::recursive_mutex loading_;
  mutable std::unique_ptr<Tokenizer> tokenizer_;
  mutable std::unique_ptr<ChatTemplate> chat_template_;
};

}  // namespace floe

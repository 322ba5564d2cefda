#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "runtime/text/jinja/template.h"
#include "runtime/text/tokenizer.h"

namespace floe {

// Each assistant turn renders the conversation again, so the cost grows with the square of this.
constexpr size_t kMaxChatMessages = 1024;

struct Chat {
  jinja::List messages;  // dicts with a role and content
  jinja::Value tools = nullptr;
};

struct ChatTokens {
  std::vector<int32_t> ids;
  std::vector<IndexRange> answers;  // what the assistant says, through the token that ends its turn
};

// Conversations as transformers' apply_chat_template renders them. Thread-safe. The tokenizer must outlive it.
class ChatTemplate {
 public:
  // From `file` if that is not empty, else the folder's chat_template.jinja, else its tokenizer_config.json.
  ChatTemplate(const std::filesystem::path& model_folder, const std::filesystem::path& file,
               const Tokenizer& tokenizer);

  // Assistant turns before message `first_answer` count as prompt.
  ChatTokens encode(const Chat& chat, size_t first_answer = 0) const;
  // Up to where the assistant speaks next.
  std::vector<int32_t> encode_prompt(const Chat& chat) const;

 private:
  struct Source {
    std::string origin, text;
  };
  static Source find_source(const std::filesystem::path& model_folder, const std::filesystem::path& file);
  ChatTemplate(const Source& source, const Tokenizer& tokenizer);

  jinja::Rendering render(const Chat& chat, size_t message_count, bool generation_prompt) const;
  std::optional<size_t> prefix_length(const Chat& chat, size_t message_count, bool generation_prompt,
                                      std::string_view whole) const;
  IndexRange find_answer_by_change(const Chat& chat, size_t turn, std::string_view whole) const;
  IndexRange find_answer(const Chat& chat, size_t turn, std::string_view whole) const;

  std::string origin_;
  jinja::Template template_;
  const Tokenizer& tokenizer_;
  jinja::Dict special_tokens_;
};

}  // namespace floe

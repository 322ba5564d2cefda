#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace floe::jinja {

struct Token {
  enum Kind { kText, kOpenOutput, kOpenStatement, kClose, kName, kNumber, kString, kSign, kEnd } kind;
  std::string text;  // a string's escapes are resolved
  int line = 0;
};

// White space is trimmed as transformers sets Jinja up: trim_blocks and lstrip_blocks. The last token is kEnd.
std::vector<Token> tokenize(std::string_view source);

}  // namespace floe::jinja

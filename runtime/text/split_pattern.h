#pragma once

#include <memory>
#include <string_view>

struct pcre2_real_code_8;

namespace floe {

// A tokenizer's regular expression, compiled by PCRE2. Thread-safe.
class SplitPattern {
 public:
  explicit SplitPattern(std::string_view pattern);

  // The first non-empty match in valid UTF-8 at or after `from`, or the empty end of `text`.
  std::string_view find(std::string_view text, size_t from) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace floe

#include "tools/config_file.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "runtime/io/files.h"
#include "runtime/text/utf8.h"

namespace floe {
namespace {

class TomlReader {
 public:
  TomlReader(std::string_view text, std::string origin) : text_(text), rest_(text), origin_(std::move(origin)) {}

  std::vector<GivenFlag> read_all() {
    std::vector<GivenFlag> flags;
    for (skip_blank_lines(); !rest_.empty(); skip_blank_lines()) {
      if (rest_[0] == '[') reject("tables are not read; put every key at the top level");
      const std::string key = at_quote() ? read_string() : read_word();
      GivenFlag flag{flag_name(key), fmt::format("{:.60} in {}", key, origin_), {}};
      if (std::ranges::count(flags, flag.name, &GivenFlag::name) > 0) reject("this key is given twice");
      skip(" \t");
      if (!take("=")) reject("expected key = value");
      skip(" \t");
      flag.values = take("[") ? read_list() : std::vector{read_value()};
      skip(" \t");
      if (!rest_.empty() && rest_[0] != '\n' && rest_[0] != '#') reject("expected the end of the line");
      if (!flag.values.empty()) flags.push_back(std::move(flag));
    }
    return flags;
  }

 private:
  [[noreturn]] void reject(std::string_view cause) const {
    refuse("{}, line {}: {}", origin_, 1 + std::count(text_.data(), rest_.data(), '\n'), cause);
  }

  bool take(std::string_view prefix) {
    const bool found = rest_.starts_with(prefix);
    if (found) rest_.remove_prefix(prefix.size());
    return found;
  }
  std::string_view take_until(size_t end) {
    const std::string_view taken = rest_.substr(0, end);
    rest_.remove_prefix(taken.size());
    return taken;
  }
  void skip(std::string_view characters) { take_until(rest_.find_first_not_of(characters)); }
  void skip_blank_lines() {
    for (skip(" \t\n"); rest_.starts_with('#'); skip(" \t\n")) take_until(rest_.find('\n'));
  }
  bool at_quote() const { return rest_.starts_with('"') || rest_.starts_with('\''); }
  std::string read_word() { return std::string(take_until(rest_.find_first_of(" \t\n#=,]"))); }

  std::vector<std::string> read_list() {
    std::vector<std::string> values;
    for (skip_blank_lines(); !take("]"); skip_blank_lines()) {
      values.push_back(read_value());
      skip_blank_lines();
      if (!take(",") && !rest_.starts_with(']')) reject("expected a comma or ] in this list");
    }
    return values;
  }

  std::string read_value() {
    if (at_quote()) return read_string();
    std::string word = read_word();
    if (word == "true" || word == "false") return word;
    if (word.empty() || word.find_first_not_of("0123456789_+-.eE") != std::string::npos) {
      reject("expected a number, true, false, a list, or text in quotes");
    }
    std::erase(word, '_');
    return word;
  }

  std::string read_string() {
    const char quote = rest_[0];
    const std::string fence(rest_.starts_with(std::string(3, quote)) ? 3 : 1, quote);
    const bool multiline = fence.size() == 3;
    take(fence);
    if (multiline) take("\n");
    std::string value;
    // Quotes just before a closing fence of three belong to the text.
    while ((multiline && rest_.starts_with(fence + quote)) || !take(fence)) {
      if (rest_.empty() || (rest_[0] == '\n' && !multiline)) reject("a string has no closing quote");
      value += quote == '"' && take("\\") ? read_escape(multiline) : std::string(take_until(1));
    }
    return value;
  }

  std::string read_escape(bool multiline) {
    constexpr std::string_view kLetters = "btnfr\"\\", kMeanings = "\b\t\n\f\r\"\\";
    if (multiline && rest_.find_first_not_of(" \t") == rest_.find('\n')) {
      skip(" \t\n");
      return "";
    }
    const std::string_view letter = take_until(1);
    if (const size_t at = kLetters.find_first_of(letter); at != std::string_view::npos) return {kMeanings[at]};
    if (letter != "u" && letter != "U") reject("unknown escape; write a backslash as \\\\, or use single quotes");
    const std::string_view digits = take_until(letter == "u" ? 4 : 8);
    const char* end = digits.data() + digits.size();
    int32_t code = -1;
    if (std::from_chars(digits.data(), end, code, 16).ptr != end || !utf8proc_codepoint_valid(code)) {
      reject("this escape is not a Unicode character");
    }
    std::array<utf8proc_uint8_t, 4> bytes{};
    return {bytes.begin(), bytes.begin() + utf8proc_encode_char(code, bytes.data())};
  }

  std::string_view text_, rest_;
  std::string origin_;
};

}  // namespace

std::vector<GivenFlag> read_config_file(const std::filesystem::path& path) {
  const MappedFile file(path);
  if (!utf8::is_valid(file.content())) refuse("{} is not UTF-8; save it as UTF-8", path.string());
  const std::string text =
      utf8::replace_all(file.content().substr(file.content().starts_with("\xEF\xBB\xBF") ? 3 : 0), "\r\n", "\n");
  return TomlReader(text, path.string()).read_all();
}

}  // namespace floe

#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace floe::utf8 {

// The length of the longest start of `text` that is valid UTF-8.
size_t valid_length(std::string_view text);
inline bool is_valid(std::string_view text) { return valid_length(text) == text.size(); }
// With U+FFFD for each broken sequence.
std::string repaired(std::string_view text);

// The rest take valid text.

inline size_t char_length(char first_byte) {
  const auto byte = static_cast<uint8_t>(first_byte);
  return byte < 0xC0 ? 1 : byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : 4;
}
inline bool is_continuation(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) == 0x80; }
char32_t first_char(std::string_view text);
void append(std::string& text, char32_t character);
std::string nfc(std::string_view text);
std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

// White space as Python's str.isspace() has it.
bool is_space(char32_t character);
std::string_view trim_start(std::string_view text);
std::string_view trim_end(std::string_view text);
inline std::string_view trim(std::string_view text) { return trim_end(trim_start(text)); }

}  // namespace floe::utf8

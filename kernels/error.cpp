#include "kernels/error.h"

namespace floe {

void fail_check(const char* file, int line, const char* condition) {
  fail("internal error at {}:{}: {}", file, line, condition);
}

std::string printable(std::string_view text) {
  std::string shown;
  for (size_t at = 0; at < text.size(); ++at) {
    // The controls from U+0080 to U+009F take two bytes.
    const bool wide = text[at] == '\xC2' && at + 1 < text.size() && (text[at + 1] & 0xE0) == 0x80;
    const auto code = static_cast<unsigned char>(text[wide ? ++at : at]);
    const bool control = wide || code == 0x7F || (code < 0x20 && code != '\n');
    shown += control ? fmt::format("\\x{:02x}", code) : std::string(1, text[at]);
  }
  return shown;
}

}  // namespace floe

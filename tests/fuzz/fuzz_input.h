#pragma once

// A fuzzer's input is one byte that picks a parser, then that parser's files, parted by lines of "====".

#include <unistd.h>

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <span>
#include <string>
#include <string_view>

#include "kernels/error.h"

namespace floe::fuzz {

class Input {
 public:
  explicit Input(std::string_view bytes)
      : rest_(bytes), folder_(std::filesystem::temp_directory_path() / fmt::format("floe-fuzz-{}", getpid())) {
    std::filesystem::create_directory(folder_);
  }
  ~Input() {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }
  Input(const Input&) = delete;
  Input& operator=(const Input&) = delete;

  // Empty once the parts are used up.
  std::string next() {
    constexpr std::string_view kParting = "\n====\n";
    const std::string_view part = rest_.substr(0, rest_.find(kParting));
    rest_.remove_prefix(std::min(rest_.size(), part.size() + kParting.size()));
    return std::string(part);
  }

  // Empty content leaves the file missing.
  std::filesystem::path write(std::string_view name, std::string_view content) const {
    if (!content.empty()) std::ofstream(folder_ / name, std::ios::binary) << content;
    return folder_ / name;
  }
  std::filesystem::path write_next(std::string_view name) { return write(name, next()); }
  const std::filesystem::path& folder() const { return folder_; }

 private:
  std::string_view rest_;
  std::filesystem::path folder_;
};

using Parser = void (*)(Input&);

// A refusal is the right answer to bad input. Any other exception escapes, and is a finding.
inline int run_parser(std::span<const Parser> parsers, const uint8_t* data, size_t size) {
  if (size == 0) return 0;
  Input input({reinterpret_cast<const char*>(data) + 1, size - 1});
  try {
    parsers[static_cast<uint8_t>(data[0] - '0') % parsers.size()](input);
  } catch (const InputError& refusal) {
    FLOE_CHECK(*refusal.what() != '\0');
  }
  return 0;
}

}  // namespace floe::fuzz

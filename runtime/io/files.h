#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace floe {

// A whole file, mapped read-only. Refuses one that is missing or unreadable, by name.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::string_view content() const { return content_; }

 private:
  std::string_view content_;
};

constexpr int kMaxJsonDepth = 64;
constexpr size_t kMaxJsonBytes = size_t{256} << 20;

// Refuses malformed text and text beyond the limits above; the message starts with `origin`.
nlohmann::json parse_json(std::string_view text, std::string_view origin);
// A file that holds one JSON object.
nlohmann::json read_json_object(const std::filesystem::path& path);

}  // namespace floe

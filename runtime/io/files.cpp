#include "runtime/io/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <nlohmann/json.hpp>

#include "kernels/error.h"

namespace floe {
namespace {

// A pass of its own: given a callback, the library's parser rescans an array after each object in it.
bool nests_too_deep(std::string_view json) {
  int64_t depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < json.size(); ++i) {
    const char c = json[i];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      i += c == '\\';
    } else if (c == '[' || c == '{') {
      if (++depth > kMaxJsonDepth) return true;
    } else if (c == ']' || c == '}') {
      --depth;
    }
  }
  return false;
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) refuse("cannot open {}: {}", path.string(), std::strerror(errno));
  struct stat status {};
  const bool regular = fstat(file, &status) == 0 && S_ISREG(status.st_mode);
  void* start = regular && status.st_size > 0 ? mmap(nullptr, status.st_size, PROT_READ, MAP_SHARED, file, 0) : nullptr;
  const int cause = errno;
  close(file);
  if (!regular) refuse("{} is not a regular file", path.string());
  if (start == MAP_FAILED) fail("cannot map {}: {}", path.string(), std::strerror(cause));
  content_ = {static_cast<const char*>(start), static_cast<size_t>(status.st_size)};
}

MappedFile::~MappedFile() {
  if (!content_.empty()) munmap(const_cast<char*>(content_.data()), content_.size());
}

nlohmann::json parse_json(std::string_view text, std::string_view origin) {
  if (text.size() > kMaxJsonBytes) refuse("{}: JSON over {} MiB is not read", origin, kMaxJsonBytes >> 20);
  if (nests_too_deep(text)) refuse("{}: JSON nested over {} deep is not read", origin, kMaxJsonDepth);
  try {
    return nlohmann::json::parse(text);
  } catch (const nlohmann::json::exception& error) {
    refuse("{}: not valid JSON: {:.300}", origin, std::strchr(error.what(), ' ') + 1);
  }
}

nlohmann::json read_json_object(const std::filesystem::path& path) {
  nlohmann::json object = parse_json(MappedFile(path).content(), path.string());
  if (!object.is_object()) refuse("{}: expected a JSON object", path.string());
  return object;
}

}  // namespace floe

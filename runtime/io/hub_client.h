#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "runtime/io/http.h"

namespace floe {

// What huggingface_hub takes from the environment.
struct HubSettings {
  std::string endpoint = "https://huggingface.co";
  std::filesystem::path cache;
  std::string token;
  bool offline = false;
  long stall_seconds = 30;

  static HubSettings from_environment();
};

// Forty or sixty-four hex digits, as commits and the Hub's ETags are. Nothing else from a reply becomes a file name.
bool is_hub_hash(std::string_view text);

struct RemoteFile {
  enum class State { Present, Absent, NotServed };  // NotServed: a 404 that may be about the repository, or a mirror's
  State state = State::Present;
  std::string commit, etag;
  int64_t size = 0;
};

// The files of one model repository on the Hub.
class HubClient {
 public:
  HubClient(const HubSettings& settings, std::string model);

  RemoteFile describe(const std::string& revision, const std::string& file);
  // Continues `partial` until it holds the whole file, retrying when the connection breaks.
  void download(const std::string& file, const RemoteFile& remote, const std::filesystem::path& partial,
                const std::function<void(int64_t bytes)>& progress);

 private:
  std::string url_of(const std::string& revision, const std::string& file) const;
  [[noreturn]] void report(const HttpReply& reply, const std::string& file) const;

  std::string endpoint_, model_;
  HttpClient http_;
};

}  // namespace floe

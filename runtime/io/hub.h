#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "runtime/io/hub_client.h"

namespace floe {

// Each includes those before it.
enum class ModelFiles { Config, Tokenizer, Weights };

// Either may be left empty.
struct HubProgress {
  // At most ten times a second, and when done == total.
  std::function<void(const std::string& file, int64_t done, int64_t total)> download;
  // A line for the user: another process is downloading, or the Hub is out of reach and the cache is used.
  std::function<void(const std::string& message)> notice;
};

// `model` itself if it is a folder. Else it is a Hub id, and this is its snapshot in the Hugging Face cache, after
// downloading what that lacks; the cached revision is kept. Every rank may call this: of the processes that share a
// cache, one downloads while the others wait. A model need not have tokenizer files.
std::filesystem::path resolve_model(const std::string& model, ModelFiles needed, const HubProgress& progress = {},
                                    const HubSettings& settings = HubSettings::from_environment());

}  // namespace floe

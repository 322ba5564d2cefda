#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "kernels/error.h"

namespace floe {

// A JSON object read by key and type. A value of the wrong type is refused, naming the file and the key.
// T is bool, int32_t, int64_t, double or std::string, or a std::vector of any of these but double.
class Settings {
 public:
  explicit Settings(const std::filesystem::path& file);
  Settings(nlohmann::json object, std::string origin);
  // Empty when there is no such file.
  static Settings if_present(const std::filesystem::path& file);

  // Nothing when the key is absent or null.
  template <class T>
  std::optional<T> find(const std::string& key) const;

  template <class T>
  T get(const std::string& key) const {
    std::optional<T> value = find<T>(key);
    if (!value) refuse("{}: \"{}\" is missing", origin_, key);
    return std::move(*value);
  }

  // The object under `key`; an empty one when the key is absent or null.
  Settings child(const std::string& key) const;
  // Sorted.
  std::vector<std::string> keys() const;

  const nlohmann::json& json() const { return *object_; }
  const std::string& origin() const { return origin_; }

 private:
  std::shared_ptr<const nlohmann::json> object_;
  std::string origin_;
};

}  // namespace floe

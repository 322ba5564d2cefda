#include "runtime/io/settings.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "runtime/io/files.h"

namespace floe {
namespace {

// Stricter than the library's conversions, which turn 1.5 or true into an integer.
template <class T>
bool holds_setting(const nlohmann::json& value) {
  if constexpr (std::is_same_v<T, bool>) {
    return value.is_boolean();
  } else if constexpr (std::is_integral_v<T>) {
    if (value.is_number_unsigned()) return std::in_range<T>(value.get<uint64_t>());
    return value.is_number_integer() && std::in_range<T>(value.get<int64_t>());
  } else if constexpr (std::is_same_v<T, double>) {
    return value.is_number();
  } else if constexpr (std::is_same_v<T, std::string>) {
    return value.is_string();
  } else {
    return value.is_array() && std::all_of(value.begin(), value.end(), holds_setting<typename T::value_type>);
  }
}

template <class T>
std::string describe_setting() {
  if constexpr (std::is_same_v<T, bool>) {
    return "true or false";
  } else if constexpr (std::is_integral_v<T>) {
    return fmt::format("a {}-bit whole number", 8 * sizeof(T));
  } else if constexpr (std::is_same_v<T, double>) {
    return "a number";
  } else if constexpr (std::is_same_v<T, std::string>) {
    return "a string";
  } else {
    return "a list, each item " + describe_setting<typename T::value_type>();
  }
}

}  // namespace

Settings::Settings(const std::filesystem::path& file) : Settings(read_json_object(file), file.string()) {}

Settings::Settings(nlohmann::json object, std::string origin)
    : object_(std::make_shared<nlohmann::json>(std::move(object))), origin_(std::move(origin)) {
  if (!object_->is_object()) refuse("{}: expected a JSON object", origin_);
}

Settings Settings::if_present(const std::filesystem::path& file) {
  return std::filesystem::exists(file) ? Settings(file) : Settings(nlohmann::json::object(), file.string());
}

template <class T>
std::optional<T> Settings::find(const std::string& key) const {
  const auto found = object_->find(key);
  if (found == object_->end() || found->is_null()) return std::nullopt;
  if (!holds_setting<T>(*found)) {
    refuse("{}: \"{}\" must be {}, not {:.60}", origin_, key, describe_setting<T>(), found->dump());
  }
  return found->get<T>();
}

template std::optional<bool> Settings::find(const std::string&) const;
template std::optional<int32_t> Settings::find(const std::string&) const;
template std::optional<int64_t> Settings::find(const std::string&) const;
template std::optional<double> Settings::find(const std::string&) const;
template std::optional<std::string> Settings::find(const std::string&) const;
template std::optional<std::vector<bool>> Settings::find(const std::string&) const;
template std::optional<std::vector<int32_t>> Settings::find(const std::string&) const;
template std::optional<std::vector<int64_t>> Settings::find(const std::string&) const;
template std::optional<std::vector<std::string>> Settings::find(const std::string&) const;

Settings Settings::child(const std::string& key) const {
  const auto found = object_->find(key);
  const bool absent = found == object_->end() || found->is_null();
  return {absent ? nlohmann::json::object() : *found, fmt::format("{}: {}", origin_, key)};
}

std::vector<std::string> Settings::keys() const {
  std::vector<std::string> keys;
  for (auto item = object_->begin(); item != object_->end(); ++item) keys.push_back(item.key());
  return keys;
}

}  // namespace floe

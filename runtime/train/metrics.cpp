#include "runtime/train/metrics.h"

#include <cerrno>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "kernels/error.h"

namespace floe {

std::string json_string(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string json_members(const Metrics& metrics) {
  std::string text;
  for (const auto& [name, value] : metrics) {
    text += fmt::format("{}{}: {}", text.empty() ? "" : ", ", json_string(name),
                        std::isfinite(value) ? fmt::format("{}", value) : "null");
  }
  return text;
}

MetricsLog::MetricsLog(const std::filesystem::path& folder, int64_t first_step)
    : path_(folder / "metrics.jsonl"), lines_(path_, std::ios::app), events_(folder / "tensorboard", first_step) {}

void MetricsLog::write(int64_t step, const Metrics& metrics) {
  lines_ << fmt::format("{{\"step\": {}, {}}}\n", step, json_members(metrics)) << std::flush;
  if (!lines_) fail("cannot write {}: {}", path_.string(), std::strerror(errno));
  for (const auto& [name, value] : metrics) events_.add_scalar(name, step, value);
}

}  // namespace floe

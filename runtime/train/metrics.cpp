#include "runtime/train/metrics.h"

#include <cerrno>
#include <charconv>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "kernels/error.h"
#include "runtime/io/durable.h"

namespace floe {
namespace {

std::ofstream continue_metrics(const std::filesystem::path& path, int64_t last_step, bool evaluated) {
  if (std::filesystem::is_regular_file(path)) {
    std::ifstream lines(path);
    uintmax_t kept = 0;
    for (std::string line; std::getline(lines, line) && !lines.eof(); kept += line.size() + 1) {
      constexpr std::string_view kStart = "{\"step\": ";
      int64_t step = 0;
      if (!line.starts_with(kStart)) break;
      std::from_chars(line.data() + kStart.size(), line.data() + line.size(), step);
      if (step > last_step || (step == last_step && !evaluated && line.find("\"eval_") != std::string::npos)) break;
    }
    std::filesystem::resize_file(path, kept);
  }
  std::ofstream lines(path, std::ios::app);
  if (!lines) fail("cannot write {}: {}", path.string(), std::strerror(errno));
  return lines;
}

}  // namespace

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

MetricsLog::MetricsLog(const std::filesystem::path& folder, int64_t step, bool evaluated)
    : path_(folder / kMetricsFile),
      lines_(continue_metrics(path_, step, evaluated)),
      events_(folder / "tensorboard", step == 0 ? 0 : step + 1) {}

void MetricsLog::sync() const { sync_to_disk(path_); }

void MetricsLog::write(int64_t step, const Metrics& metrics) {
  lines_ << fmt::format("{{\"step\": {}, {}}}\n", step, json_members(metrics)) << std::flush;
  if (!lines_) fail("cannot write {}: {}", path_.string(), std::strerror(errno));
  for (const auto& [name, value] : metrics) events_.add_scalar(name, step, value);
}

}  // namespace floe

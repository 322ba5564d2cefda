#pragma once

#include <fstream>
#include <string>
#include <vector>

#include "runtime/io/tensorboard.h"

namespace floe {

using Metrics = std::vector<std::pair<std::string, double>>;

// Quoted and escaped.
std::string json_string(const std::string& text);
// `"name": value` pairs for a JSON object. A value that is not finite is null.
std::string json_members(const Metrics& metrics);

// metrics.jsonl and tensorboard/ in a run's folder. Every line is flushed at once.
class MetricsLog {
 public:
  MetricsLog(const std::filesystem::path& folder, int64_t first_step);
  void write(int64_t step, const Metrics& metrics);

 private:
  std::filesystem::path path_;
  std::ofstream lines_;
  TensorBoardWriter events_;
};

}  // namespace floe

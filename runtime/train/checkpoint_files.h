#pragma once

// The files that a checkpoint holds beside its PEFT adapter. docs/checkpoints.md describes them.

#include <cmath>
#include <filesystem>
#include <string_view>

#include "model/adapter_config.h"
#include "runtime/pipeline/plan_choice.h"

namespace floe {

constexpr int kCheckpointFormat = 1;
constexpr const char* kCheckpointRecordFile = "checkpoint.json";
constexpr const char* kChecksumsFile = "checksums.json";

// What decides a run's result, as values by the names that a user knows them by.
using RunSettings = std::map<std::string, std::string>;

// All of a run's state but its tensors. The step is also the position in the data and in the schedules.
struct CheckpointRecord {
  int64_t step = 0;
  bool interrupted = false;  // a signal came before this step's evaluation and, after the last step, the final adapter
  double best_score = INFINITY;
  int64_t updates = 0, updates_at_scale = 0, skipped_in_a_row = 0;
  double loss_scale = 1;
  std::map<std::string, std::vector<bool>> rank_pattern;
  RunSettings settings;
  PlanChoice plan;
};

std::string record_as_json(const CheckpointRecord& record);
// Refuses a later format, and values that no run can have.
CheckpointRecord parse_record(std::string_view text, const std::string& origin);

// One value for each of the adapters' parameters, pruned or not: the parameters themselves, or one of Adam's moments.
void write_adapter_state(const std::filesystem::path& file, const AdapterState& state, int64_t rank);

struct ModuleShape {
  std::string module;
  int64_t in = 0, out = 0, rank = 0;
  bool gated = false;  // has AdaLoRA's E

  AdapterWeights zeros() const;
};
class SafetensorsFile;
// Refuses tensors that are missing or of another shape.
AdapterWeights read_module_state(const SafetensorsFile& file, const ModuleShape& shape);

// Lists every file in `folder` with its checksum.
void write_checksums(const std::filesystem::path& folder);
// Refuses a folder that is not as it was then, naming the file.
void verify_checksums(const std::filesystem::path& folder);

}  // namespace floe

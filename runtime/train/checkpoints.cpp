#include "runtime/train/checkpoints.h"

#include <algorithm>

#include "runtime/io/peft.h"
#include "runtime/io/safetensors.h"

namespace floe {
namespace {

// By the name of the file that holds each.
std::map<std::string, Tensor> saved_buffers(const Adapters& adapters, const AdapterConfig& config) {
  std::map<std::string, Tensor> buffers{{"parameters.safetensors", adapters.parameters},
                                        {"momentum.safetensors", adapters.momentum},
                                        {"variance.safetensors", adapters.variance}};
  if (config.kind == AdapterConfig::Kind::AdaLora) {
    buffers.insert(
        {{"importance.safetensors", adapters.importance}, {"uncertainty.safetensors", adapters.uncertainty}});
  }
  return buffers;
}

}  // namespace

Checkpoints::Checkpoints(const Job& job, const TrainingSetup& setup, const Machine& machine, const RunFolder* folder)
    : job_(job), setup_(setup), folder_(folder) {
  if (folder_ != nullptr) settings_ = run_settings(job.options, setup, machine);
  if (!job.options.resume) return;
  if (folder_ != nullptr) find_start();
  const auto from_leader = [&](const std::string& own) { return job.world.all().all_gather(own, "resuming")[0]; };
  finished_ = !from_leader(finished_ ? "finished" : "").empty();
  const std::string record = from_leader(start_.step > 0 ? record_as_json(start_) : "");
  if (!record.empty()) start_ = parse_record(record, kCheckpointRecordFile);
}

void Checkpoints::find_start() {
  const std::string output = job_.options.output;
  const std::optional<int64_t> step = folder_->newest_whole_checkpoint();
  if (!step) {
    finished_ = folder_->has_final_adapter();
    return job_.console.say(
        finished_ ? fmt::format("{} holds a finished adapter and no checkpoint, so it is left as it is", output)
                  : fmt::format("{} holds no checkpoint to resume, so the run starts afresh", output));
  }
  const std::filesystem::path checkpoint = folder_->checkpoint(*step), file = checkpoint / kCheckpointRecordFile;
  start_ = parse_record(MappedFile(file).content(), file);
  if (start_.step != *step) refuse("{} holds step {}; give it back its name", checkpoint.string(), start_.step);
  const std::string changes = changed_settings(start_.settings, settings_, checkpoint);
  if (start_.step > setup_.total_steps) {
    refuse("{} is past this run's {} steps; raise --max-steps or --epochs, or choose another --output.{}",
           checkpoint.string(), setup_.total_steps, changes);
  }
  if (!changes.empty()) job_.console.say(fmt::format("warning: changed since {}:{}", checkpoint.string(), changes));
  // A final adapter from a shorter run may lie there too, so the checkpoint must have been its own run's last.
  const bool same_length = start_.settings[kStepsSetting] == settings_.at(kStepsSetting);
  finished_ = start_.step == setup_.total_steps && !start_.interrupted && same_length && folder_->has_final_adapter();
  job_.console.say(finished_ ? fmt::format("The run has finished its {} steps. The adapter is in {}", *step, output)
                             : fmt::format("Resuming from {}", checkpoint.string()));
}

Plan Checkpoints::plan(const Machine& machine) const {
  if (start_.step > 0) {
    std::optional<Plan> same = repeat_plan(setup_.blueprint, setup_.demands, machine, job_.options, start_.plan);
    if (same) return std::move(*same);
    job_.console.say(fmt::format(
        "The checkpoint's plan (--pp {} on {} ranks) does not apply here, so the run goes on the same only to rounding",
        start_.plan.shape.stages, int64_t{start_.plan.replicas} * start_.plan.shape.stages));
  }
  return make_plan(setup_.blueprint, setup_.demands, machine, job_.options);
}

// One module travels at a time, so no rank holds more than its own stage's share.
void Checkpoints::restore_buffer(const Engine& engine, const std::string& file_name, const Tensor& flat) const {
  const AdapterConfig& config = setup_.adapter.config;
  const std::vector<const Projection*>& own = engine.adapters().modules();
  std::optional<SafetensorsFile> file;
  if (folder_ != nullptr) file.emplace(folder_->checkpoint(start_.step) / file_name);
  AdapterState state;
  for (const Projection* one : setup_.adapter.modules) {
    const ModuleShape shape{one->module, one->in, one->out, config.rank, config.kind == AdapterConfig::Kind::AdaLora};
    AdapterWeights weights = file ? read_module_state(*file, shape) : shape.zeros();
    for (std::vector<float>* part : {&weights.a, &weights.b, &weights.e}) {
      engine.grid.all.broadcast(*part, "receiving the checkpoint");
    }
    if (std::ranges::find(own, one) != own.end()) state[one->module] = std::move(weights);
  }
  engine.adapters().write(state, flat);
}

void Checkpoints::restore(const Engine& engine, Optimizer& optimizer) const {
  if (start_.step == 0) return;
  const AdapterSetup& adapter = setup_.adapter;
  for (const auto& [name, flat] : saved_buffers(engine.adapters(), adapter.config)) restore_buffer(engine, name, flat);
  engine.adapters().refresh();
  optimizer.resume({start_.updates, start_.loss_scale, start_.updates_at_scale, start_.skipped_in_a_row});
  if (!optimizer.ranks || start_.rank_pattern.empty()) return;
  for (const Projection* one : adapter.modules) {
    const auto flags = start_.rank_pattern.find(one->module);
    if (flags == start_.rank_pattern.end() || std::ssize(flags->second) != adapter.config.rank) {
      refuse("{}: \"rank_pattern\" does not fit {}", kCheckpointRecordFile, one->module);
    }
  }
  optimizer.ranks->pattern = start_.rank_pattern;
}

void Checkpoints::save_adapter(const std::filesystem::path& folder, const AdapterState& state,
                               const Optimizer& optimizer) const {
  AdapterConfig config = setup_.adapter.config;
  if (optimizer.ranks) config.adalora.rank_pattern = optimizer.ranks->pattern;
  const auto family = setup_.base.model.speech() ? AdapterBase::Family::Whisper : AdapterBase::Family::CausalLm;
  write_adapter(folder, config, state, {job_.options.model, family});
}

void Checkpoints::save(CheckpointRecord record, const Engine& engine, const Optimizer& optimizer) const {
  const Adapters& adapters = engine.adapters();
  std::optional<StagedFolder> staged;
  if (folder_ != nullptr) staged.emplace(folder_->checkpoint(record.step), StagedFolder::IfExists::Replace);
  for (const auto& [name, flat] : saved_buffers(adapters, setup_.adapter.config)) {
    const AdapterState state = engine.gather(flat);
    if (!staged) continue;
    write_adapter_state(staged->path() / name, state, adapters.rank());
    if (name.starts_with("parameters")) save_adapter(staged->path(), state, optimizer);
  }
  if (staged) {
    record.updates = optimizer.state.updates;
    record.loss_scale = optimizer.state.loss_scale;
    record.updates_at_scale = optimizer.state.updates_at_scale;
    record.skipped_in_a_row = optimizer.state.skipped_in_a_row;
    if (optimizer.ranks) record.rank_pattern = optimizer.ranks->pattern;
    record.settings = settings_;
    record.plan = engine.plan.choice();
    write_file(staged->path() / kCheckpointRecordFile, record_as_json(record));
    write_checksums(staged->path());
    staged->commit();
    folder_->prune_checkpoints();
  }
  engine.grid.all.barrier("saving a checkpoint");
}

}  // namespace floe

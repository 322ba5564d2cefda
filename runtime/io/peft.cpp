#include "runtime/io/peft.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "kernels/error.h"
#include "runtime/io/files.h"
#include "runtime/io/safetensors.h"

namespace floe {
namespace fs = std::filesystem;
namespace {

constexpr std::string_view kPeftPrefix = "base_model.model.";
// An empty tensor states its width at no cost in bytes, so the size after expanding needs a limit of its own.
constexpr int64_t kMaxAdapterValues = int64_t{1} << 32;

bool is_adalora(const AdapterConfig& config) { return config.kind == AdapterConfig::Kind::AdaLora; }

// `part` is 'A', 'B' or 'E'.
std::string peft_key(const AdapterConfig& config, const std::string& module, char part) {
  return fmt::format("{}{}.lora_{}{}", kPeftPrefix, module, part, is_adalora(config) ? "" : ".weight");
}

// Row i of a saved A, and column i of a saved B, is rank kept[i].
std::vector<int64_t> kept_ranks(const AdapterConfig& config, const std::string& module) {
  const auto pattern = config.adalora.rank_pattern.find(module);
  const bool pruned = is_adalora(config) && pattern != config.adalora.rank_pattern.end();
  std::vector<int64_t> kept;
  for (int rank = 0; rank < config.rank; ++rank) {
    if (!pruned || pattern->second.at(rank)) kept.push_back(rank);
  }
  return kept;
}

// PEFT gains variants with each release, so whatever is switched on and not known to be harmless is refused.
void refuse_unsupported_settings(const Settings& settings, bool adalora) {
  static const std::set<std::string_view> understood = {
      "peft_type", "r",      "lora_alpha", "lora_dropout", "use_rslora", "target_modules", "init_r",         "target_r",
      "tinit",     "tfinal", "deltaT",     "total_step",   "beta1",      "beta2",          "orth_reg_weight"};
  static const std::set<std::string_view> harmless = {
      "auto_mapping",   "base_model_name_or_path", "revision",       "task_type",         "inference_mode",
      "peft_version",   "megatron_core",           "layers_pattern", "qalora_group_size", "eva_config",
      "runtime_config", "ensure_weight_tying"};
  for (const std::string& key : settings.keys()) {
    const nlohmann::json& value = settings.json().at(key);
    if (value.empty() || value == false || value == "none" || understood.contains(key) || harmless.contains(key))
      continue;
    if (key == "rank_pattern" && adalora) continue;
    // The other ways to initialise, such as PiSSA and LoftQ, also change the base weights.
    const bool keeps_base = value == true || value == "gaussian" || value == "eva" || value == "orthogonal";
    if (key == "init_lora_weights" && keeps_base) continue;
    refuse("{}: \"{}\": {:.80} is not supported; Floe reads plain LoRA, rsLoRA and AdaLoRA adapters", settings.origin(),
           key, value.dump());
  }
}

void read_targets(const Settings& settings, AdapterConfig& config) {
  if (settings.json().value("target_modules", nlohmann::json()).is_string()) {
    const auto regex = settings.get<std::string>("target_modules");
    if (regex != "all-linear") config.target_regex = regex;
  } else {
    const std::vector<std::string> peft_default = {"q_proj", "v_proj"};
    config.target_modules = settings.find<std::vector<std::string>>("target_modules").value_or(peft_default);
    std::sort(config.target_modules.begin(), config.target_modules.end());  // PEFT saves a set, in any order
  }
}

AdaLoraConfig read_adalora_config(const Settings& settings, int init_r) {
  AdaLoraConfig config;
  config.target_r = settings.find<int32_t>("target_r").value_or(config.target_r);
  config.tinit = settings.find<int64_t>("tinit").value_or(config.tinit);
  config.tfinal = settings.find<int64_t>("tfinal").value_or(config.tfinal);
  config.delta_t = settings.find<int64_t>("deltaT").value_or(config.delta_t);
  config.total_step = settings.find<int64_t>("total_step").value_or(config.total_step);
  config.beta1 = settings.find<double>("beta1").value_or(config.beta1);
  config.beta2 = settings.find<double>("beta2").value_or(config.beta2);
  config.orth_reg_weight = settings.find<double>("orth_reg_weight").value_or(config.orth_reg_weight);
  const auto require = [&](bool holds, std::string_view rule) {
    if (!holds) refuse("{}: {}", settings.origin(), rule);
  };
  require(config.target_r >= 0 && config.target_r <= init_r, "target_r must be from 0 to init_r");
  require(std::min({config.tinit, config.tfinal, config.total_step}) >= 0,
          "tinit, tfinal and total_step must not be negative");
  require(config.delta_t >= 1, "deltaT must be at least 1");
  require(std::min(config.beta1, config.beta2) > 0 && std::max(config.beta1, config.beta2) < 1,
          "beta1 and beta2 must be between 0 and 1");
  require(config.orth_reg_weight >= 0, "orth_reg_weight must not be negative");

  const Settings pattern = settings.child("rank_pattern");
  for (const std::string& key : pattern.keys()) {
    const size_t module_end = key.rfind(".lora_E");
    auto flags = pattern.get<std::vector<bool>>(key);
    if (module_end == std::string::npos || std::ssize(flags) != init_r) {
      refuse("{}: expected \"MODULE.lora_E\" with init_r = {} flags, but \"{}\" has {}", pattern.origin(), init_r, key,
             flags.size());
    }
    config.rank_pattern[key.substr(0, module_end)] = std::move(flags);
  }
  return config;
}

std::set<std::string> saved_modules(const SafetensorsFile& file, const AdapterConfig& config) {
  std::set<std::string> modules;
  for (const std::string& key : file.names()) {
    const std::string module = key.substr(0, key.rfind(".lora_")).erase(0, kPeftPrefix.size());
    if (key != peft_key(config, module, 'A') && key != peft_key(config, module, 'B') &&
        !(is_adalora(config) && key == peft_key(config, module, 'E'))) {
      refuse("{}: {} is not part of a {} adapter on a projection, and would go unused", file.origin(), key,
             is_adalora(config) ? "AdaLoRA" : "LoRA");
    }
    modules.insert(module);
  }
  if (modules.empty()) refuse("{} holds no tensors", file.origin());
  for (const auto& [module, flags] : config.adalora.rank_pattern) modules.insert(module);
  return modules;
}

struct SavedMatrix {
  int64_t width = 0;  // the extent that is not the rank
  std::vector<float> values;
};

SavedMatrix read_saved_matrix(const SafetensorsFile& file, const std::string& key, int rank_axis, int64_t ranks) {
  const StoredTensor* tensor = file.find(key);
  if (tensor == nullptr) refuse("{}: {} is missing", file.origin(), key);
  if (!is_float(tensor->dtype) || tensor->shape.size() != 2 || tensor->shape[1 - rank_axis] == 0) {
    refuse("{}: {} is not a floating-point matrix", file.origin(), key);
  }
  if (tensor->shape[rank_axis] != ranks) {
    refuse("{}: {} has rank {}, but {} says {}", file.origin(), key, tensor->shape[rank_axis], kAdapterConfigFile,
           ranks);
  }
  SavedMatrix matrix{tensor->shape[1 - rank_axis], to_floats(*tensor)};
  if (!std::all_of(matrix.values.begin(), matrix.values.end(), [](float x) { return std::isfinite(x); })) {
    refuse("{}: {} holds NaN or infinity", file.origin(), key);
  }
  return matrix;
}

// Only long-standing keys are written, since older releases of PEFT stop at one they do not know.
nlohmann::json peft_config_json(const AdapterConfig& config, const AdapterState& state, const AdapterBase& base) {
  nlohmann::json json = {{"peft_type", is_adalora(config) ? "ADALORA" : "LORA"},
                         {"base_model_name_or_path", base.name},
                         {"task_type", "CAUSAL_LM"},
                         {"auto_mapping", nullptr},
                         {"inference_mode", true},
                         {"init_lora_weights", true},
                         {"bias", "none"},
                         {"fan_in_fan_out", false},
                         {"modules_to_save", nullptr},
                         {"lora_alpha", config.alpha},
                         {"lora_dropout", config.dropout},
                         {"use_rslora", config.rslora}};
  if (config.alpha == std::floor(config.alpha) && std::abs(config.alpha) < 1e9) {
    json["lora_alpha"] = static_cast<int64_t>(config.alpha);  // PEFT declares it an int
  }
  if (base.family == AdapterBase::Family::Whisper) {
    json["task_type"] = nullptr;
    json["auto_mapping"] = {{"base_model_class", "WhisperForConditionalGeneration"},
                            {"parent_library", "transformers.models.whisper.modeling_whisper"}};
  }

  std::set<std::string> targets(config.target_modules.begin(), config.target_modules.end());
  if (targets.empty()) {
    for (const auto& [module, weights] : state) targets.insert(module.substr(module.rfind('.') + 1));
  }
  json["target_modules"] = targets;
  if (!config.target_regex.empty()) json["target_modules"] = config.target_regex;

  json[is_adalora(config) ? "init_r" : "r"] = config.rank;
  if (is_adalora(config)) {
    const AdaLoraConfig& adalora = config.adalora;
    json.update({{"target_r", adalora.target_r},
                 {"tinit", adalora.tinit},
                 {"tfinal", adalora.tfinal},
                 {"deltaT", adalora.delta_t},
                 {"total_step", adalora.total_step},
                 {"beta1", adalora.beta1},
                 {"beta2", adalora.beta2},
                 {"orth_reg_weight", adalora.orth_reg_weight},
                 {"rank_pattern", nullptr}});
    for (const auto& [module, flags] : adalora.rank_pattern) json["rank_pattern"][module + ".lora_E"] = flags;
  }
  return json;
}

}  // namespace

AdapterConfig read_adapter_config(const fs::path& folder) {
  if (!fs::exists(folder / kAdapterConfigFile)) {
    refuse("{} is not a PEFT adapter folder: it has no {}", folder.string(), kAdapterConfigFile);
  }
  const Settings settings = read_settings(folder / kAdapterConfigFile);
  const auto type = settings.get<std::string>("peft_type");
  const bool adalora = type == "ADALORA";
  if (type != "LORA" && !adalora) {
    refuse("{}: peft_type {:.40} is not supported; Floe reads LORA and ADALORA", settings.origin(), type);
  }
  refuse_unsupported_settings(settings, adalora);

  // The fallbacks are PEFT's defaults, not Floe's.
  AdapterConfig config;
  config.kind = adalora ? AdapterConfig::Kind::AdaLora : AdapterConfig::Kind::Lora;
  const char* rank_key = adalora ? "init_r" : "r";
  config.rank = settings.find<int32_t>(rank_key).value_or(adalora ? 12 : 8);
  if (config.rank < 1 || config.rank > kMaxAdapterRank) {
    refuse("{}: {} must be from 1 to {}", settings.origin(), rank_key, kMaxAdapterRank);
  }
  config.alpha = settings.find<double>("lora_alpha").value_or(8);
  config.dropout = settings.find<double>("lora_dropout").value_or(0);
  if (config.dropout < 0 || config.dropout >= 1)
    refuse("{}: lora_dropout must be from 0 to below 1", settings.origin());
  config.rslora = !adalora && settings.find<bool>("use_rslora").value_or(false);  // PEFT's AdaLoRA ignores it
  read_targets(settings, config);
  if (adalora) config.adalora = read_adalora_config(settings, config.rank);
  return config;
}

AdapterState read_adapter_weights(const fs::path& folder, const AdapterConfig& config) {
  if (!fs::exists(folder / kAdapterWeightsFile) && fs::exists(folder / "adapter_model.bin")) {
    refuse(
        "{} has only a pickled adapter_model.bin, which can run code when loaded. Convert it in Python: "
        "safetensors.torch.save_file(torch.load(\"adapter_model.bin\", weights_only=True), \"{}\")",
        folder.string(), kAdapterWeightsFile);
  }
  const SafetensorsFile file(folder / kAdapterWeightsFile);
  AdapterState state;
  int64_t room = kMaxAdapterValues / config.rank;
  for (const std::string& module : saved_modules(file, config)) {
    const std::vector<int64_t> kept = kept_ranks(config, module);
    const int64_t ranks = std::ssize(kept);
    const SavedMatrix a = read_saved_matrix(file, peft_key(config, module, 'A'), 0, ranks);
    const SavedMatrix b = read_saved_matrix(file, peft_key(config, module, 'B'), 1, ranks);
    if (a.width > room || b.width > room - a.width) refuse("{}: over 2^32 adapter values are not read", file.origin());
    room -= a.width + b.width;

    AdapterWeights& weights = state[module] = {.in = a.width, .out = b.width};
    weights.a.resize(config.rank * weights.in);
    weights.b.resize(weights.out * config.rank);
    for (int64_t i = 0; i < ranks; ++i) {
      std::copy_n(&a.values[i * weights.in], weights.in, &weights.a[kept[i] * weights.in]);
      for (int64_t row = 0; row < weights.out; ++row)
        weights.b[row * config.rank + kept[i]] = b.values[row * ranks + i];
    }
    if (!is_adalora(config)) continue;
    const SavedMatrix e = read_saved_matrix(file, peft_key(config, module, 'E'), 0, ranks);
    if (e.width != 1) refuse("{}: {} must have one column", file.origin(), peft_key(config, module, 'E'));
    weights.e.resize(config.rank);
    for (int64_t i = 0; i < ranks; ++i) weights.e[kept[i]] = e.values[i];
  }
  return state;
}

void write_adapter(const fs::path& folder, const AdapterConfig& config, const AdapterState& state,
                   const AdapterBase& base) {
  std::vector<TensorSpec> specs;
  for (const auto& [module, weights] : state) {
    FLOE_CHECK(std::ssize(weights.a) == config.rank * weights.in && std::ssize(weights.b) == weights.out * config.rank);
    FLOE_CHECK(!is_adalora(config) || std::ssize(weights.e) == config.rank);
    const int64_t ranks = std::ssize(kept_ranks(config, module));
    specs.push_back({peft_key(config, module, 'A'), DType::F32, {ranks, weights.in}});
    specs.push_back({peft_key(config, module, 'B'), DType::F32, {weights.out, ranks}});
    if (is_adalora(config)) specs.push_back({peft_key(config, module, 'E'), DType::F32, {ranks, 1}});
  }

  SafetensorsWriter writer(folder / kAdapterWeightsFile, std::move(specs));
  for (const auto& [module, weights] : state) {
    const std::vector<int64_t> kept = kept_ranks(config, module);
    const int64_t ranks = std::ssize(kept);
    std::vector<float> a(ranks * weights.in), b(weights.out * ranks), e(ranks);
    for (int64_t i = 0; i < ranks; ++i) {
      std::copy_n(&weights.a[kept[i] * weights.in], weights.in, &a[i * weights.in]);
      for (int64_t row = 0; row < weights.out; ++row) b[row * ranks + i] = weights.b[row * config.rank + kept[i]];
      if (is_adalora(config)) e[i] = weights.e[kept[i]];
    }
    writer.write(peft_key(config, module, 'A'), std::as_bytes(std::span(a)));
    writer.write(peft_key(config, module, 'B'), std::as_bytes(std::span(b)));
    if (is_adalora(config)) writer.write(peft_key(config, module, 'E'), std::as_bytes(std::span(e)));
  }
  writer.commit();
  const nlohmann::json json = peft_config_json(config, state, base);
  write_file(folder / kAdapterConfigFile, json.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n");
}

}  // namespace floe

#pragma once

// What the command line can say. Each field is named after its flag; tools/flags.cpp describes them.

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "kernels/quant.h"
#include "model/adapter_config.h"

namespace floe {

struct ModelOptions {
  std::string model, shape;
  std::optional<Quant> quant;
  bool no_double_quant = false;
  std::optional<DType> dtype;  // of what convert and merge write
};

struct AdapterOptions {
  AdapterConfig::Kind adapter = AdapterConfig::Kind::Lora;
  int lora_r = 16;
  double lora_alpha = 16, lora_dropout = 0;
  bool rslora = false;
  std::vector<std::string> target_modules;
  int adalora_init_r = 12, adalora_target_r = 8;
  std::optional<int64_t> adalora_tinit, adalora_tfinal, adalora_delta_t;
  double adalora_orth_weight = 0.5;
  std::filesystem::path init_adapter;
};

struct DataOptions {
  std::filesystem::path data, eval_data, mmlu_data, chat_template;
  double eval_split = 0;
  std::optional<int64_t> seq_len;
  bool packing = false, train_on_prompt = false, no_shuffle = false;
  std::string prompt_template, completion_template, chosen_template, rejected_template;
  std::string language;
  bool translate = false;
};

enum class Scheduler : uint8_t { Constant, Linear, Cosine };

struct TrainingOptions {
  bool dpo = false;
  double dpo_beta = 0.1;
  int64_t batch_size = 16;
  double epochs = 1;
  std::optional<int64_t> max_steps;
  double learning_rate = 2e-4;
  Scheduler lr_scheduler = Scheduler::Linear;
  int64_t warmup_steps = 0;
  double warmup_ratio = 0, weight_decay = 0, max_grad_norm = 1;
  uint64_t seed = 42;
};

enum class Device : uint8_t { Auto, Cpu, Cuda };
enum class Recompute : uint8_t { Auto, None, Full };
enum class Compute : uint8_t { Auto, Fp32, Bf16, Fp16, Fp8 };

struct PlacementOptions {
  Device device = Device::Auto;
  std::vector<int> gpus;
  std::optional<int> pp, interleave;
  std::vector<int> cuts;
  std::optional<int64_t> micro_batch_size, gpu_memory;
  Recompute recompute = Recompute::Auto;
  Compute compute = Compute::Auto;
  std::optional<int> threads;
  bool deterministic = false;
  std::optional<int> num_gpus;  // plan and bench: a machine to project
  double link_speed = 25;       // GB/s
};

enum class ProgressStyle : uint8_t { Auto, Bar, Lines };
enum class Metric : uint8_t { Loss, Wer, Mmlu };

struct RunOptions {
  std::filesystem::path output, trace;
  int64_t save_steps = 0, keep_checkpoints = 2, eval_steps = 0;
  bool eval_on_start = false, resume = false;
  double timeout = 600;
  ProgressStyle progress = ProgressStyle::Auto;
  Metric metric = Metric::Loss;
  bool json = false, profile = false;
};

struct GenerationOptions {
  std::optional<std::string> prompt;
  bool chat = false;
  double temperature = 0, top_p = 1;
  int64_t top_k = 0, min_new_tokens = 0;
  std::optional<int64_t> max_new_tokens;
  std::vector<std::string> stop_tokens;
};

struct Options : ModelOptions,
                 AdapterOptions,
                 DataOptions,
                 TrainingOptions,
                 PlacementOptions,
                 RunOptions,
                 GenerationOptions {};

}  // namespace floe

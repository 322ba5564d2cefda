#include "tools/flags.h"

#include <CLI/CLI.hpp>
#include <charconv>
#include <cmath>

#include "model/model.h"
#include "runtime/io/peft.h"
#include "tools/arguments.h"

namespace floe {
namespace {

// Declares flags under a heading of --help. Values are parsed here, so that every flag refuses in the same words.
class Flags {
 public:
  explicit Flags(CLI::App& app) : app_(app) {}

  void heading(const char* title) { title_ = title; }

  CLI::Option* add(const std::string& name, const std::string& type, const std::string& help,
                   const std::function<void(const std::string&)>& take) {
    return app_.add_option_function<std::string>(name, take, help)->type_name(type)->group(title_)->take_last();
  }

  template <class Text>
  void text(const std::string& name, const std::string& type, Text& target, const std::string& help) {
    add(name, type, help, [&target](const std::string& value) { target = value; });
  }

  void toggle(const std::string& name, bool& target, const std::string& help) {
    app_.add_flag(name, target, help)->group(title_);
  }

  template <class Target>
  void whole(const std::string& name, Target& target, int64_t least, int64_t most, const std::string& help) {
    add(name, "N", help, [=, &target](const std::string& value) { target = whole_number(name, value, least, most); });
  }

  void real(const std::string& name, double& target, double least, double most, const std::string& help) {
    add(name, "X", help, [=, &target](const std::string& value) {
      if (!CLI::detail::lexical_cast(value, target) || !(target >= least && target <= most)) {
        refuse("{} is '{:.40}'; it must be a number from {:g} to {:g}", name, value, least, most);
      }
    });
  }

  template <class Value, class Target>
  void choice(const std::string& name, Target& target, const std::vector<std::pair<std::string, Value>>& choices,
              const std::string& help) {
    std::string names;
    for (const auto& entry : choices) names += (names.empty() ? "" : "|") + entry.first;
    add(name, names, help, [=, &target](const std::string& value) {
      const auto found =
          std::ranges::find(choices, CLI::detail::to_lower(value), &std::pair<std::string, Value>::first);
      if (found == choices.end()) refuse("{} is '{:.40}'; it must be one of {}", name, value, names);
      target = found->second;
    });
  }

  void list(const std::string& name, std::vector<std::string>& target, const std::string& help) {
    app_.add_option(name, target, help)->allow_extra_args(false)->delimiter(',')->type_name("A,B")->group(title_);
  }

  void numbers(const std::string& name, std::vector<int>& target, const std::string& help) {
    const auto take = [name, &target](const std::vector<std::string>& values) {
      for (const std::string& value : values) target.push_back(static_cast<int>(whole_number(name, value, 0, 1 << 20)));
    };
    app_.add_option_function<std::vector<std::string>>(name, take, help)
        ->allow_extra_args(false)
        ->delimiter(',')
        ->type_name("N,M")
        ->group(title_);
  }

  static int64_t whole_number(const std::string& name, const std::string& value, int64_t least, int64_t most) {
    int64_t number = 0;
    const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), number);
    if (error != std::errc() || end != value.data() + value.size() || number < least || number > most) {
      refuse("{} is '{:.40}'; it must be a whole number from {} to {}", name, value, least, most);
    }
    return number;
  }

 private:
  CLI::App& app_;
  std::string title_;
};

constexpr int64_t kMostSteps = 1'000'000'000, kMostRows = 1 << 20;

int64_t parse_size(const std::string& value) {
  const std::map<std::string, double> units{{"", 1},     {"b", 1},        {"kb", 1e3},     {"mb", 1e6},
                                            {"gb", 1e9}, {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}};
  char* end = nullptr;
  const double number = std::strtod(value.c_str(), &end);
  const auto unit = units.find(CLI::detail::to_lower(CLI::detail::trim_copy(end)));
  if (unit == units.end() || !(number * unit->second >= 1024 && number * unit->second < 1e15)) {
    refuse("--gpu-memory is '{:.40}'; give a size such as 23GiB or 16GB", value);
  }
  return std::llround(number * unit->second);
}

void model_flags(Flags& flags, Options& o, int groups) {
  flags.heading("Model");
  flags.text("--model", "DIR|ID", o.model, "A Hugging Face folder or Hub id");
  if ((groups & kSizingFlags) != 0) {
    std::vector<std::pair<std::string, std::string>> shapes;
    for (const std::string& name : shape_names()) shapes.emplace_back(name, name);
    flags.choice("--shape", o.shape, shapes, "Instead of --model: random weights of this shape");
  }
  flags.choice<Quant>(
      "--quant", o.quant, {{"nf4", Quant::Nf4}, {"fp4", Quant::Fp4}, {"int8", Quant::Int8}, {"none", Quant::None}},
      "The frozen weights' format (the checkpoint's own, else nf4 for text and int8 for Whisper; none for merge)");
  flags.toggle("--no-double-quant", o.no_double_quant, "Keep 4-bit weights' scales in fp32");
  flags.text("--init-adapter", "DIR", o.init_adapter,
             "A PEFT adapter to apply or start from; it brings its own settings");
  flags.whole("--threads", o.threads, 1, 1024, "CPU threads for each rank (its share of the cores)");
  flags.choice<ProgressStyle>(
      "--progress", o.progress,
      {{"auto", ProgressStyle::Auto}, {"bar", ProgressStyle::Bar}, {"lines", ProgressStyle::Lines}},
      "How progress is shown (a bar on a terminal)");
}

void row_flags(Flags& flags, Options& o) {
  flags.heading("Data");
  flags.text("--data", "FILE", o.data, "JSON Lines, JSON, CSV or TSV; or a folder of clips with metadata.csv");
  flags.whole("--seq-len", o.seq_len, 2, kMaxPositions,
              "The most tokens in a row, or labels in a clip (2048, or the model's limit)");
  flags.toggle("--packing", o.packing, "Fill blocks of --seq-len tokens with whole rows");
  flags.toggle("--train-on-prompt", o.train_on_prompt, "Learn the prompt's tokens too");
  flags.text("--prompt-template", "TEXT", o.prompt_template, "Builds the prompt from {column} fields");
  flags.text("--completion-template", "TEXT", o.completion_template, "Builds the answer likewise");
  flags.text("--chosen-template", "TEXT", o.chosen_template, "Builds DPO's preferred answer");
  flags.text("--rejected-template", "TEXT", o.rejected_template, "Builds DPO's other answer");
  flags.text("--chat-template", "FILE", o.chat_template, "A Jinja template, instead of the checkpoint's own");
  flags.text("--language", "NAME", o.language, "Whisper: a code or name, for rows that give none");
  flags.choice<bool>("--task", o.translate, {{"transcribe", false}, {"translate", true}},
                     "Whisper's task (transcribe)");
  flags.choice<bool>("--objective", o.dpo, {{"sft", false}, {"dpo", true}},
                     "Learn answers, or preferences between them (sft)");
}

void placement_flags(Flags& flags, Options& o, int groups) {
  flags.heading("Placement");
  if ((groups & kGenerationFlags) != 0) o.batch_size = 64;
  flags.whole("--batch-size", o.batch_size, 1, kMostRows,
              fmt::format("Rows in one step, over all GPUs ({})", o.batch_size));
  flags.choice<Device>("--device", o.device, {{"auto", Device::Auto}, {"cpu", Device::Cpu}, {"cuda", Device::Cuda}},
                       "Where to run (GPUs if there are any)");
  flags.numbers("--gpus", o.gpus, "The GPUs that a host's ranks take in turn (all)");
  flags.add("--pp", "N|auto", "Pipeline stages; the other ranks are replicas (the fewest that fit)",
            [&](const std::string& value) {
              if (value != "auto") o.pp = Flags::whole_number("--pp", value, 1, 4096);
            });
  flags.whole("--interleave", o.interleave, 1, 64,
              "Slices of the model on each stage (what is predicted to be fastest)");
  flags.numbers("--cuts", o.cuts, "The layers at which slices start, from the second on (chosen by cost and memory)");
  flags.add("--micro-batch-size", "N|auto", "The most rows in a micro-batch (by tokens and memory)",
            [&](const std::string& value) {
              if (value != "auto") o.micro_batch_size = Flags::whole_number("--micro-batch-size", value, 1, kMostRows);
            });
  flags.choice<Recompute>("--recompute", o.recompute,
                          {{"auto", Recompute::Auto}, {"none", Recompute::None}, {"full", Recompute::Full}},
                          "Gradient checkpointing (the least that fits)");
  flags.add("--gpu-memory", "SIZE", "The most that a rank may take, such as 23GiB (what is free)",
            [&](const std::string& value) { o.gpu_memory = parse_size(value); });
  flags.choice<Compute>("--compute", o.compute,
                        {{"auto", Compute::Auto},
                         {"bf16", Compute::Bf16},
                         {"fp16", Compute::Fp16},
                         {"fp8", Compute::Fp8},
                         {"fp32", Compute::Fp32}},
                        "Arithmetic (bf16; fp16 on a T4; fp32 on the CPU)");
  flags.real("--link-speed", o.link_speed, 0.001, 1e4, "GB/s between stages, for predictions (25)");
  flags.toggle("--deterministic", o.deterministic, "Repeat bit for bit on the same layout, as the CPU always does");
  flags.real("--timeout", o.timeout, 1, 1e7, "Seconds that a rank waits for another (600)");
  flags.whole("--seed", o.seed, 0, INT64_MAX, "Keys the order of rows, new adapters, dropout and sampling (42)");
}

void training_flags(Flags& flags, Options& o) {
  flags.heading("Adapter");
  flags.choice<AdapterConfig::Kind>("--adapter", o.adapter,
                                    {{"lora", AdapterConfig::Kind::Lora}, {"adalora", AdapterConfig::Kind::AdaLora}},
                                    "The kind of adapter (lora)");
  flags.whole("--lora-r", o.lora_r, 1, kMaxAdapterRank, "LoRA's rank (16)");
  flags.real("--lora-alpha", o.lora_alpha, 1e-6, 1e6, "The update is scaled by alpha / rank (16)");
  flags.real("--lora-dropout", o.lora_dropout, 0, 0.99, "Dropout on the adapters' input (0)");
  flags.toggle("--rslora", o.rslora, "Scale by alpha / sqrt(rank)");
  flags.list("--target-modules", o.target_modules, "The projections to adapt (all)");
  flags.whole("--adalora-init-r", o.adalora_init_r, 1, ops::AdaLoraModules::kMaxRank, "Each module's first rank (12)");
  flags.whole("--adalora-target-r", o.adalora_target_r, 1, ops::AdaLoraModules::kMaxRank, "The mean final rank (8)");
  flags.whole("--adalora-tinit", o.adalora_tinit, 0, kMostSteps, "Steps before pruning starts (a tenth of all)");
  flags.whole("--adalora-tfinal", o.adalora_tfinal, 0, kMostSteps, "Steps after it ends (a fifth of all)");
  flags.whole("--adalora-delta-t", o.adalora_delta_t, 1, kMostSteps, "Steps between prunings (up to 10)");
  flags.real("--adalora-orth-weight", o.adalora_orth_weight, 0, 1e6, "The orthogonality penalty's weight (0.5)");

  flags.heading("Optimiser");
  flags.real("--epochs", o.epochs, 1e-6, 1e6, "Passes over the data (1)");
  flags.whole("--max-steps", o.max_steps, 1, kMostSteps, "Steps, instead of --epochs; the data repeats");
  flags.real("--learning-rate", o.learning_rate, 0, 1e3, "The peak rate (2e-4)");
  flags.choice<Scheduler>(
      "--lr-scheduler", o.lr_scheduler,
      {{"constant", Scheduler::Constant}, {"linear", Scheduler::Linear}, {"cosine", Scheduler::Cosine}},
      "The rate after warm-up (linear)");
  flags.whole("--warmup-steps", o.warmup_steps, 0, kMostSteps, "Steps over which the rate rises from 0 (0)");
  flags.real("--warmup-ratio", o.warmup_ratio, 0, 1, "The same, as a share of all steps");
  flags.real("--weight-decay", o.weight_decay, 0, 1e3, "AdamW's decay (0)");
  flags.real("--max-grad-norm", o.max_grad_norm, 0, 1e9, "Clips the gradient's norm; 0 is off (1)");
  flags.real("--dpo-beta", o.dpo_beta, 1e-6, 1e3, "DPO's beta (0.1)");
  flags.toggle("--no-shuffle", o.no_shuffle, "Take rows in the file's order");

  flags.heading("Run");
  flags.text("--output", "DIR", o.output, "The folder for the adapter, metrics and checkpoints");
  flags.text("--eval-data", "FILE", o.eval_data, "Held-out rows");
  flags.real("--eval-split", o.eval_split, 0, 1e12,
             "Instead: the share, or from 1 up the number, of --data's rows to hold out");
  flags.text("--mmlu-data", "FILE", o.mmlu_data, "Multiple-choice questions to score at each evaluation");
  flags.whole("--eval-steps", o.eval_steps, 0, kMostSteps, "Steps between evaluations (only after the last)");
  flags.toggle("--eval-on-start", o.eval_on_start, "Evaluate before the first step too");
  flags.text("--trace", "FILE", o.trace, "Write every rank's passes and waits for Perfetto or chrome://tracing");
}

void checkpoint_flags(Flags& flags, Options& o) {
  flags.heading("Checkpoints");
  flags.whole("--save-steps", o.save_steps, 0, kMostSteps,
              "Steps between checkpoints (0: every 10 minutes). The last step and a signal also save one");
  flags.whole("--keep-checkpoints", o.keep_checkpoints, 1, kMostSteps, "How many of the newest to keep (2)");
  flags.toggle("--resume", o.resume, "Go on from the newest whole checkpoint in --output, or start if there is none");
}

void generation_flags(Flags& flags, Options& o) {
  flags.heading("Generation");
  flags.text("--prompt", "TEXT", o.prompt, "One prompt, instead of --data");
  flags.toggle("--chat", o.chat, "Put --prompt in the chat template, as the user's turn");
  flags.text("--output", "FILE", o.output, "JSON Lines: each row of --data again, with `prediction` (standard output)");
  flags.whole("--max-new-tokens", o.max_new_tokens, 1, kMaxPositions,
              "The most tokens to generate (128; Whisper's own limit)");
  flags.whole("--min-new-tokens", o.min_new_tokens, 0, kMaxPositions, "No stop token comes before this many (0)");
  flags.real("--temperature", o.temperature, 0, 1e3, "0 takes the likeliest token; above it, tokens are sampled (0)");
  flags.whole("--top-k", o.top_k, 0, kMaxVocabulary, "Sample among this many likeliest tokens (0: all)");
  flags.real("--top-p", o.top_p, 0, 1, "Sample among the likeliest tokens with this much probability (1)");
  flags.list("--stop-tokens", o.stop_tokens, "Tokens or ids that end a row, besides the model's end tokens");
}

void declare(Flags& flags, Options& o, int groups) {
  model_flags(flags, o, groups);
  if ((groups & kRowFlags) != 0) row_flags(flags, o);
  if ((groups & kPlacementFlags) != 0) placement_flags(flags, o, groups);
  if ((groups & kTrainingFlags) != 0) training_flags(flags, o);
  if ((groups & kRunFlags) != 0) checkpoint_flags(flags, o);
  if ((groups & kGenerationFlags) != 0) generation_flags(flags, o);
  flags.heading("Result");
  if ((groups & kExportFlags) != 0) {
    flags.text("--output", "DIR", o.output, "A new folder for the model");
    flags.choice<DType>("--dtype", o.dtype, {{"bf16", DType::BF16}, {"fp16", DType::F16}, {"fp32", DType::F32}},
                        "The unquantised tensors' type (the checkpoint's own; merge halves fp32)");
  }
  if ((groups & kEvalFlags) != 0) {
    flags.choice<Metric>("--metric", o.metric, {{"loss", Metric::Loss}, {"wer", Metric::Wer}, {"mmlu", Metric::Mmlu}},
                         "What to score (loss)");
  }
  if ((groups & kSizingFlags) != 0) {
    flags.whole("--num-gpus", o.num_gpus, 1, 4096, "The machine to plan for, or for bench, to project from one GPU");
    flags.toggle("--profile", o.profile, "bench: a step's time by kind of kernel, beside its floor on an H100");
  }
  if ((groups & (kSizingFlags | kEvalFlags)) != 0) flags.toggle("--json", o.json, "Print one JSON object");
}

std::map<std::string, FlagKind> kinds_of(const CLI::App& app) {
  std::map<std::string, FlagKind> kinds;
  for (const CLI::Option* option : app.get_options()) {
    kinds[option->get_name()] = option->get_expected_min() == 0  ? FlagKind::Toggle
                                : option->get_delimiter() == ',' ? FlagKind::List
                                                                 : FlagKind::Value;
  }
  return kinds;
}

bool is_any_commands_flag(const std::string& name) {
  return std::ranges::any_of(all_commands(), [&](const Command& command) {
    CLI::App app;
    Flags flags(app);
    Options unused;
    declare(flags, unused, command.flags);
    return kinds_of(app).contains(name);
  });
}

void check_combinations(const Options& o) {
  if (!o.model.empty() && !o.shape.empty()) refuse("--model and --shape both name the model; leave out one");
  if (!o.shape.empty() && !o.data.empty())
    refuse("--shape has no tokenizer for --data; use --model, or leave out --data");
  if (!o.eval_data.empty() && o.eval_split > 0)
    refuse("--eval-data and --eval-split both name the held-out rows; leave out one");
  if (o.warmup_steps > 0 && o.warmup_ratio > 0)
    refuse("--warmup-steps and --warmup-ratio both set the warm-up; leave out one");
  if (o.temperature == 0 && (o.top_k > 0 || o.top_p < 1))
    refuse("--top-k and --top-p need sampling; add --temperature 1");
}

}  // namespace

ParsedFlags parse_flags(const Command& command, std::vector<std::string> arguments) {
  ParsedFlags parsed;
  CLI::App app(command.summary, fmt::format("floe {}", command.name));
  app.footer(fmt::format("Examples:\n{}", command.examples));
  app.add_option("--config")->description("A TOML file of flags, which the command line overrides")->type_name("FILE");
  Flags flags(app);
  declare(flags, parsed.options, command.flags);
  arguments = plain_arguments(arguments, {command.name, kinds_of(app), is_any_commands_flag}, parsed.notes);
  std::ranges::reverse(arguments);  // as CLI11 takes them
  try {
    app.parse(arguments);
  } catch (const CLI::CallForHelp&) {
    parsed.help = app.help();
  } catch (const CLI::ParseError& error) {
    refuse("{:.300}. See `floe {} --help`", error.what(), command.name);
  }
  check_combinations(parsed.options);
  parsed.settings = fmt::format("floe {}\n", command.name);
  for (const CLI::Option* option : app.get_options()) {
    const std::string name = option->get_name();
    if (name == "--gpus" || name == "--threads" || name == "--gpu-memory" || name == "--config") continue;
    parsed.settings +=
        fmt::format("{} {}\n", name, option->empty() ? "not given" : CLI::detail::join(option->results()));
  }
  return parsed;
}

}  // namespace floe

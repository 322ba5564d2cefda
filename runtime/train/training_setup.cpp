#include "runtime/train/training_setup.h"

#include <cmath>

#include "kernels/random.h"
#include "runtime/generate/transcription.h"

namespace floe {
namespace {

// Full-length rows of random tokens, all labelled.
class RandomRows final : public Dataset {
 public:
  RandomRows(const Model& model, int64_t count, int64_t length, bool pairs)
      : count_(count), length_(length + (model.speech() ? 1 : 0)), pairs_(pairs), speech_(model.speech()) {
    for (int64_t i = 0; i < length_ + 2 * count; ++i)
      tokens_.push_back(static_cast<int32_t>(subkey(0, i) % model.vocabulary));
  }

  int64_t size() const override { return count_; }
  Example at(int64_t index) const override {
    Example example{{}, speech_ ? "random" : "", index};
    for (int64_t first = 2 * index; first <= 2 * index + (pairs_ ? 1 : 0); ++first) {
      const std::span<const int32_t> tokens = std::span(tokens_).subspan(first, length_);
      example.sequences.push_back({tokens, tokens});
    }
    return example;
  }
  uint64_t fingerprint() const override { return subkey(count_, length_); }
  std::string summary() const override { return ""; }

 private:
  int64_t count_, length_;
  bool pairs_, speech_;
  std::vector<int32_t> tokens_;  // rows are windows on it
};

}  // namespace

TextOptions text_options(const Job& job, const std::filesystem::path& folder, int64_t seq_len, int64_t vocabulary) {
  const Options& options = job.options;
  // One rank tokenises for its whole host.
  return {folder,
          seq_len,
          vocabulary,
          options.train_on_prompt,
          options.packing,
          options.dpo,
          options.prompt_template,
          options.completion_template,
          options.chosen_template,
          options.rejected_template,
          options.chat_template,
          options.threads.value_or(0)};
}

std::shared_ptr<const SpeechDataset> load_speech(const Job& job, const std::filesystem::path& folder,
                                                 const std::filesystem::path& file, SpeechPurpose purpose) {
  const Group& all = job.world.all();
  const auto sum = [&](std::span<double> values) {
    job.world.require_same(fmt::format("{} rows", values.size()), "data in " + file.string());
    all.sum(values, "checking clips");
  };
  return load_speech_dataset(file, {folder, purpose, job.options.language,
                                    job.options.translate ? SpeechTask::Translate : SpeechTask::Transcribe,
                                    job.options.seq_len.value_or(0), true, job.threads(), all.rank(), all.size(), sum});
}

std::shared_ptr<const Dataset> load_labelled(const Job& job, const BaseModel& base, const std::filesystem::path& file,
                                             int64_t seq_len) {
  std::shared_ptr<const Dataset> data;
  if (base.model.speech()) {
    data = load_speech(job, base.folder, file, SpeechPurpose::Train);
  } else {
    data = load_text_dataset(file, text_options(job, base.folder, seq_len, base.model.vocabulary));
  }
  job.world.require_same(fmt::format("{} rows, hash {:016x}", data->size(), data->fingerprint()),
                         "data in " + file.string());
  job.console.say(data->summary());
  return data;
}

Demand demand_of(Purpose purpose, int64_t batch_size, const std::vector<const Split*>& splits) {
  Demand demand{purpose, batch_size};
  for (const Split* split : splits) {
    for (const int64_t index : split->indices) {
      const Example example = split->data->at(index);
      int64_t longest = 0;
      for (const Sequence& sequence : example.sequences)
        longest = std::max(longest, std::ssize(read_tokens(example, sequence)));
      demand.add(token_count(example), longest);
    }
  }
  return demand;
}

// Returns the number of steps.
int64_t TrainingSetup::load_data(const Job& job) {
  const Options& options = job.options;
  if (base.model.speech() && (options.dpo || options.packing || !options.mmlu_data.empty())) {
    refuse("--objective dpo, --packing and --mmlu-data are for text models; leave them out for Whisper");
  }
  if (options.data.empty()) {
    constexpr int64_t kImaginedSteps = 1000;
    train = whole(std::make_shared<RandomRows>(base.model, options.batch_size, seq_len, options.dpo));
    return kImaginedSteps;
  }
  train = whole(load_labelled(job, base, options.data, seq_len));
  if (!options.eval_data.empty()) held_out = whole(load_labelled(job, base, options.eval_data, seq_len));
  if (options.eval_split > 0) {
    const int64_t count =
        std::llround(std::ceil(options.eval_split * (options.eval_split < 1 ? static_cast<double>(train.size()) : 1)));
    if (count >= train.size()) refuse("--eval-split holds out all {} rows; lower it", train.size());
    held_out = hold_out(train, count, options.seed);
  }
  transcribed = std::dynamic_pointer_cast<const SpeechDataset>(held_out.data);
  if (transcribed && !transcribed->has_tokenizer()) transcribed = nullptr;
  if (!options.mmlu_data.empty()) {
    mmlu = std::make_unique<Mmlu>(options.mmlu_data, text_options(job, base.folder, seq_len, base.model.vocabulary));
  }
  const auto per_epoch = static_cast<double>(ceil_div(train.size(), options.batch_size));
  return options.max_steps.value_or(std::llround(std::ceil(options.epochs * per_epoch)));
}

TrainingSetup::TrainingSetup(const Job& job, const Machine& machine, ModelFiles needed)
    : base(job, needed),
      seq_len(base.sequence_length(job)),
      total_steps(load_data(job)),
      adapter(job, base.model, total_steps),
      blueprint(make_blueprint(base, adapter, machine, {true, job.options.dpo})),
      demands{demand_of(Purpose::Train, job.options.batch_size, {&train, &held_out})} {
  if (transcribed) demands.push_back(Transcription(*transcribed, held_out.indices).demand(job.options.batch_size));
  if (mmlu) demands.push_back(mmlu->demand(job.options.batch_size));
}

}  // namespace floe

#include "runtime/train/training_run.h"

#include <cmath>

#include "runtime/generate/transcription.h"
#include "runtime/io/durable.h"
#include "runtime/io/peft.h"
#include "runtime/train/metrics.h"
#include "runtime/train/trainer.h"

namespace floe {
namespace {

class TrainingRun {
 public:
  TrainingRun(const Job& job, const TrainingSetup& setup, const Engine& engine)
      : job_(job), options_(job.options), setup_(setup), engine_(engine), trainer_(job, setup, engine) {
    if (!job.world.leads()) return;
    std::filesystem::create_directories(options_.output);
    log_.emplace(options_.output, 0);
  }

  void run() {
    job_.console.say(fmt::format("Training {} parameters for {} steps",
                                 format_count(setup_.adapter.trainable_parameters()),
                                 format_count(setup_.total_steps)));
    if (options_.eval_on_start) evaluate(0);
    for (int64_t step = 1; step <= setup_.total_steps; ++step) {
      report(step, trainer_.step(step - 1));
      if (step == setup_.total_steps || (options_.eval_steps > 0 && step % options_.eval_steps == 0)) evaluate(step);
    }
    if (trainer_.optimizer.state.updates == 0)
      fail("the gradient was not finite in any step, so no adapter is written");
    finish();
  }

 private:
  void report(int64_t step, const StepResult& result) {
    const char* unit = engine_.model.speech() ? "clips" : "tokens";
    const double rate = static_cast<double>(result.work) / result.seconds;
    Metrics metrics = result.scores.named();
    metrics.insert(metrics.end(), {{"grad_norm", result.grad_norm},
                                   {"learning_rate", result.learning_rate},
                                   {fmt::format("{}_per_second", unit), rate}});
    if (log_) log_->write(step, metrics);
    if (!std::isfinite(result.grad_norm))
      job_.console.say(fmt::format("Step {} is skipped: its gradient is not finite", step));
    step_seconds_ += (result.seconds - step_seconds_) / static_cast<double>(std::min<int64_t>(++timed_steps_, 20));
    job_.console.progress(
        "step", step, setup_.total_steps,
        fmt::format("loss {:.4f}  {:.{}f} {}/s  {} left", result.scores.loss, rate, rate < 100 ? 1 : 0, unit,
                    format_duration(step_seconds_ * static_cast<double>(setup_.total_steps - step))));
  }

  // The best adapter is the one with the lowest WER, or else the lowest loss.
  void evaluate(int64_t step) {
    Metrics metrics;
    std::optional<double> score;
    if (setup_.held_out.size() > 0) {
      metrics = trainer_.scorer.evaluate(setup_.held_out).named();
      score = metrics[0].second;
    }
    if (setup_.transcribed) {
      const WerCounts wer = Transcription(*setup_.transcribed, setup_.held_out.indices).score(engine_, trainer_.clips);
      metrics.insert(metrics.end(), {{"wer", wer.raw.percent()}, {"normalized_wer", wer.normalized.percent()}});
      score = wer.raw.percent();
    }
    if (setup_.mmlu) metrics.emplace_back("mmlu_accuracy", setup_.mmlu->score(engine_).mean);
    if (metrics.empty()) return;
    std::string line = fmt::format("Evaluation at step {}:", step);
    for (auto& [name, value] : metrics) {
      line += fmt::format("  {} {:.4f}", name, value);
      name.insert(0, "eval_");
    }
    job_.console.say(line);
    if (log_) log_->write(step, metrics);
    if (step == 0 || !score || !(*score <= best_score_)) return;
    best_score_ = *score;
    const AdapterState state = engine_.gather(engine_.adapters().parameters);
    if (!job_.world.leads()) return;
    StagedFolder best(options_.output / "best", StagedFolder::IfExists::Replace);
    save(best.path(), state);
    best.commit();
  }

  void save(const std::filesystem::path& folder, const AdapterState& state) const {
    AdapterConfig config = setup_.adapter.config;
    if (trainer_.optimizer.ranks) config.adalora.rank_pattern = trainer_.optimizer.ranks->pattern;
    write_adapter(
        folder, config, state,
        {options_.model, engine_.model.speech() ? AdapterBase::Family::Whisper : AdapterBase::Family::CausalLm});
  }

  void finish() {
    const AdapterState state = engine_.gather(engine_.adapters().parameters);
    if (job_.world.leads()) save(options_.output, state);
    if (!options_.trace.empty()) trainer_.activity.write_trace(engine_.grid, options_.trace);
    if (trainer_.optimizer.ranks) job_.console.say(trainer_.optimizer.ranks->describe());
    std::string shares = "Busy share by rank:";
    for (const double share : trainer_.activity.busy_shares(engine_.grid.all))
      shares += fmt::format(" {:.0f}%", 100 * share);
    job_.console.say(shares);
    job_.console.say(fmt::format("The adapter is in {}", options_.output.string()));
  }

  const Job& job_;
  const Options& options_;
  const TrainingSetup& setup_;
  const Engine& engine_;
  Trainer trainer_;
  std::optional<MetricsLog> log_;  // on the leading rank
  double best_score_ = INFINITY, step_seconds_ = 0;
  int64_t timed_steps_ = 0;
};

}  // namespace

void run_training(const Job& job) {
  const std::filesystem::path& output = job.options.output;
  if (job.world.leads() &&
      (std::filesystem::exists(output / "metrics.jsonl") || std::filesystem::exists(output / kAdapterWeightsFile))) {
    refuse("{} holds an earlier run; choose another --output", output.string());
  }
  const Machine machine = Machine::open(job);
  const TrainingSetup setup(job, machine, ModelFiles::Weights);
  const Engine engine(job, machine, setup.blueprint, setup.adapter,
                      make_plan(setup.blueprint, setup.demands, machine, job.options));
  TrainingRun(job, setup, engine).run();
}

}  // namespace floe

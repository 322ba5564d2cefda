#include "runtime/train/trainer.h"

#include "kernels/random.h"

namespace floe {

Trainer::Trainer(const Job& job, const TrainingSetup& setup, const Engine& engine)
    : clips(job, engine, job.options.data.empty()),
      scorer(engine, job.options, clips, setup.adapter.config.dropout > 0),
      optimizer(engine, setup.adapter, job.options),
      activity(engine.backend(), !job.options.trace.empty()),
      options_(job.options),
      setup_(setup),
      engine_(engine),
      order_(setup.train, job.options.batch_size,
             job.options.no_shuffle ? std::nullopt : std::optional(job.options.seed)) {}

StepResult Trainer::step(int64_t index) {
  const double start = wall_seconds();
  activity.begin_step();
  const std::vector<Example> examples = order_.batch(index);
  if (announced_ < index) scorer.announce(examples);
  scorer.announce(order_.batch(announced_ = index + 1));

  const Scorer::Training training{subkey(subkey(options_.seed, "dropout"), index), optimizer.state.loss_scale,
                                  [this](const Task& task) { activity.note(task); }};
  const Tally own = scorer.run(examples, &training);
  double squared_norm = optimizer.finish_gradients();
  engine_.grid.all.sum({&squared_norm, 1}, "summing the gradient's norm");

  StepResult result{scorer.mean(sum_over(engine_.grid.all, own), scorer.count(examples))};
  result.learning_rate = learning_rate_at(options_, index, setup_.total_steps);
  result.grad_norm = optimizer.update(squared_norm, index, result.learning_rate);
  for (const Example& example : examples) result.work += engine_.model.speech() ? 1 : token_count(example);
  activity.end_step(index);
  result.seconds = wall_seconds() - start;
  return result;
}

}  // namespace floe

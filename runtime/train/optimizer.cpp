#include "runtime/train/optimizer.h"

#include <cmath>
#include <numbers>

namespace floe {
namespace {

// A skipped step halves the loss scale, and a long run of good ones doubles it.
constexpr double kFirstLossScale = 0x1p14, kMostLossScale = 0x1p24;
constexpr int64_t kUpdatesToDouble = 200;
constexpr int64_t kMostSkipped = 5, kMostSkippedWhileScaling = 25;

}  // namespace

double learning_rate_at(const TrainingOptions& options, int64_t step, int64_t total_steps) {
  const auto total = static_cast<double>(total_steps), now = static_cast<double>(step);
  const double warmup =
      options.warmup_steps > 0 ? static_cast<double>(options.warmup_steps) : std::ceil(options.warmup_ratio * total);
  if (now < warmup) return options.learning_rate * now / warmup;
  const double done = std::min(1., (now - warmup) / std::max(1., total - warmup));
  if (options.lr_scheduler == Scheduler::Linear) return options.learning_rate * (1 - done);
  if (options.lr_scheduler == Scheduler::Cosine)
    return options.learning_rate * (1 + std::cos(std::numbers::pi * done)) / 2;
  return options.learning_rate;
}

Optimizer::Optimizer(const Engine& engine, const AdapterSetup& setup, const TrainingOptions& options)
    : engine_(engine), setup_(setup), options_(options), scales_loss_(engine.backend().dtype() == DType::F16) {
  if (scales_loss_) state.loss_scale = kFirstLossScale;
  if (engine.adapters().adalora()) ranks.emplace(engine, setup);
}

void Optimizer::resume(const OptimizerState& saved) {
  const bool scaled = saved.loss_scale > 1 || saved.updates_at_scale > 0;
  state = scaled == scales_loss_ ? saved : OptimizerState{saved.updates, state.loss_scale};
}

double Optimizer::finish_gradients() {
  const Adapters& adapters = engine_.adapters();
  Backend& backend = engine_.backend();
  engine_.transport->sum_over_replicas(adapters.gradients);
  if (ranks) {
    const double weight = setup_.config.adalora.orth_reg_weight / static_cast<double>(2 * setup_.modules.size());
    backend.run(ops::AdaLoraGradient{adapters.adalora_modules, adapters.parameters, adapters.gradients,
                                     static_cast<float>(weight * state.loss_scale)});
  }
  backend.run(ops::Zero{adapters.total});
  backend.run(ops::Sum{adapters.gradients, true, adapters.total, adapters.partial_sums});
  engine_.transport->finish();
  return engine_.grid.replica() == 0 ? backend.download_floats(adapters.total)[0] : 0;
}

double Optimizer::update(double squared_norm, int64_t step, double learning_rate) {
  const Adapters& adapters = engine_.adapters();
  const double norm = std::sqrt(squared_norm) / state.loss_scale;
  if (std::isfinite(norm)) {
    const double clip = options_.max_grad_norm > 0 ? std::min(1., options_.max_grad_norm / (norm + 1e-6)) : 1;
    const auto correction = [updates = static_cast<double>(++state.updates)](double beta) {
      return static_cast<float>(1 - std::pow(beta, updates));
    };
    ops::AdamW adam{adapters.parameters,
                    adapters.gradients,
                    adapters.momentum,
                    adapters.variance,
                    adapters.working,
                    static_cast<float>(clip / state.loss_scale),
                    static_cast<float>(learning_rate),
                    static_cast<float>(options_.weight_decay),
                    correction(0.9),
                    correction(0.999)};
    const AdaLoraConfig& schedule = setup_.config.adalora;
    if (ranks && step < schedule.total_step - schedule.tfinal) {
      adam.importance = adapters.importance;
      adam.uncertainty = adapters.uncertainty;
      adam.importance_beta = static_cast<float>(schedule.beta1);
      adam.uncertainty_beta = static_cast<float>(schedule.beta2);
    }
    engine_.backend().run(adam);
    state.skipped_in_a_row = 0;
    if (scales_loss_ && ++state.updates_at_scale == kUpdatesToDouble) {
      state = {state.updates, std::min(kMostLossScale, state.loss_scale * 2)};
    }
  } else {
    engine_.backend().run(ops::Zero{adapters.gradients});
    state = {state.updates, std::max(1., state.loss_scale / 2), 0, state.skipped_in_a_row + 1};
    if (state.skipped_in_a_row >= (scales_loss_ ? kMostSkippedWhileScaling : kMostSkipped)) {
      fail(
          "the gradient was not finite in {} steps in a row, up to step {}. Lower --learning-rate{}, or check the "
          "weights",
          state.skipped_in_a_row, step + 1, scales_loss_ ? ", use a GPU with bf16" : "");
    }
  }
  if (ranks) ranks->prune(step);
  return norm;
}

}  // namespace floe

#include "runtime/train/rank_allocator.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace floe {

std::optional<int64_t> rank_budget(const AdaLoraConfig& schedule, int64_t initial_rank, int64_t modules, int64_t step) {
  const int64_t last = schedule.total_step - schedule.tfinal, target = schedule.target_r * modules;
  if (step == last) return target;
  if (step <= schedule.tinit || step > last || step % schedule.delta_t != 0) return std::nullopt;
  const double left = 1 - static_cast<double>(step - schedule.tinit) / static_cast<double>(last - schedule.tinit);
  return static_cast<int64_t>(static_cast<double>(initial_rank * modules - target) * std::pow(left, 3) +
                              static_cast<double>(target));
}

RankAllocator::RankAllocator(const Engine& engine, const AdapterSetup& setup)
    : pattern(setup.config.adalora.rank_pattern), engine_(engine), setup_(setup) {}

std::map<std::string, std::vector<bool>> RankAllocator::select(int64_t budget) const {
  const Adapters& adapters = engine_.adapters();
  const int64_t rank = adapters.rank();
  engine_.backend().run(
      ops::AdaLoraScores{adapters.adalora_modules, adapters.importance, adapters.uncertainty, adapters.by_rank});
  const std::vector<float> own = engine_.backend().download_floats(adapters.by_rank);
  std::vector<float> scores(setup_.modules.size() * rank);
  for (size_t index = 0; index < adapters.modules().size() && engine_.grid.replica() == 0; ++index) {
    const auto place = std::ranges::find(setup_.modules, adapters.modules()[index]) - setup_.modules.begin();
    std::copy_n(own.begin() + static_cast<int64_t>(index) * rank, rank, scores.begin() + place * rank);
  }
  engine_.grid.all.sum(scores, "comparing AdaLoRA's scores");

  std::vector<int64_t> best_first(scores.size());
  std::iota(best_first.begin(), best_first.end(), 0);
  std::ranges::stable_sort(best_first, std::greater(), [&](int64_t index) { return scores[index]; });
  std::map<std::string, std::vector<bool>> kept;
  for (const Projection* projection : setup_.modules) kept[projection->module].resize(rank);
  for (int64_t i = 0; i < std::min(budget, std::ssize(best_first)); ++i) {
    kept[setup_.modules[best_first[i] / rank]->module][best_first[i] % rank] = true;
  }
  return kept;
}

void RankAllocator::prune(int64_t step) {
  const Adapters& adapters = engine_.adapters();
  const AdaLoraConfig& schedule = setup_.config.adalora;
  // Until the last pruning a zeroed E may grow back, so only that one fixes the pattern.
  const int64_t last = schedule.total_step - schedule.tfinal;
  const std::optional<int64_t> budget = rank_budget(schedule, adapters.rank(), std::ssize(setup_.modules), step);
  const auto kept = pattern.empty() && budget ? select(*budget) : pattern;
  if (step == last) pattern = kept;
  std::vector<float> keep;
  for (size_t index = 0; index < adapters.modules().size() && !kept.empty(); ++index) {
    const std::vector<bool>& flags = kept.at(adapters.modules()[index]->module);
    keep.insert(keep.end(), flags.begin(), flags.end());
  }
  if (!keep.empty()) engine_.backend().upload(keep.data(), adapters.by_rank);
  engine_.backend().run(ops::GateAdaLora{adapters.adalora_modules, adapters.parameters, adapters.working,
                                         keep.empty() ? Tensor{} : adapters.by_rank});
}

std::string RankAllocator::describe() const {
  if (pattern.empty()) return "AdaLoRA's schedule did not reach its last pruning, so every rank is kept.\n";
  std::string text = "Final ranks:", block;
  int64_t total = 0;
  for (const Projection* projection : setup_.modules) {
    const std::string& module = projection->module;
    const size_t split = module.find('.', module.find(".layers.") + 8);
    if (module.substr(0, split) != block) text += fmt::format("\n  {}:", block = module.substr(0, split));
    const int64_t kept = std::ranges::count(pattern.at(module), true);
    text += fmt::format(" {} {}", module.substr(split + 1), kept);
    total += kept;
  }
  return fmt::format("{}\n  {} in all\n", text, total);
}

}  // namespace floe

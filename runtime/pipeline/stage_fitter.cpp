#include "runtime/pipeline/stage_fitter.h"

#include <algorithm>

#include "kernels/gpu.h"

namespace floe {
namespace {

// Of the counts between one that fits and one that does not, the last that fits.
template <class Fits>
size_t nearest_that_fits(size_t fitting, size_t failing, const Fits& fits) {
  while (std::max(fitting, failing) - std::min(fitting, failing) > 1) {
    const size_t middle = (fitting + failing) / 2;
    (fits(middle) ? fitting : failing) = middle;
  }
  return fitting;
}

}  // namespace

template <class Search>
void StageFitter::with_stage(Plan& plan, int index, const Search& search) const {
  CountingBackend backend(blueprint_.dtype, machine_.slowdown(blueprint_.model));
  Arena persistent = Arena::counting(), loading = Arena::counting(), host = Arena::counting();
  const Stage stage(backend, blueprint_, plan.placement, index, persistent, loading, {&host});
  search([&] {
    StageMemory& memory = plan.stages[index] = {persistent.peak(), loading.peak(), stage.parameters.gradients.bytes()};
    memory.host_weights = host.peak();
    memory.adapter_values = stage.parameters.values.size();
    std::vector<SliceTime> unused = plan.times;
    for (const Capacity& capacity : plan.capacities) {
      const Footprint& footprint = memory.footprints.emplace_back(
          Executor::measure(stage, plan.placement, capacity, memory.footprints.empty() ? plan.times : unused));
      memory.working = std::max(memory.working, footprint.total);
      memory.host_activations = std::max(memory.host_activations, footprint.host_total);
    }
    memory.peak = memory.persistent + memory.working + (machine_.gpu ? kGpuWorkspaceBytes : 0);
    return memory.peak <= machine_.memory;
  });
}

bool StageFitter::measure(Plan& plan, int stage) const {
  bool fits = false;
  with_stage(plan, stage, [&](const auto& size_it) { fits = size_it(); });
  return fits;
}

std::vector<int> StageFitter::blocks_of(const Plan& plan, int stage) const {
  std::vector<int> blocks;
  for (const int layer : plan.placement.layers_of(stage)) {
    const int block = blueprint_.model.layers[layer]->block;
    if (block >= 0 && (blocks.empty() || blocks.back() != block)) blocks.push_back(block);
  }
  return blocks;
}

// As few blocks as will fit, the first ones first: they are held the longest.
void StageFitter::choose_recomputation(Plan& plan, int stage) const {
  const std::vector<int> layers = plan.placement.layers_of(stage), blocks = blocks_of(plan, stage);
  with_stage(plan, stage, [&](const auto& size_it) {
    const auto fits_with = [&](size_t count) {
      for (const int layer : layers) {
        const int block = blueprint_.model.layers[layer]->block;
        plan.placement.recomputed[layer] = block >= 0 && count > 0 && block <= blocks[count - 1];
      }
      return size_it();
    };
    const bool all =
        options_.recompute == Recompute::Full || (plan.placement.parks && options_.offload != Offload::Auto);
    if (plan.trains() && all) return void(fits_with(blocks.size()));
    if (fits_with(0) || !plan.trains() || options_.recompute == Recompute::None || !fits_with(blocks.size())) return;
    fits_with(nearest_that_fits(blocks.size(), 0, fits_with));
  });
}

// Evenly spread, so that each has the longest time in which to arrive.
void StageFitter::offload_blocks(Plan& plan, int stage, size_t count) const {
  const std::vector<int> blocks = blocks_of(plan, stage);
  std::set<int> chosen;
  for (size_t i = 0; i < count; ++i) chosen.insert(blocks[(2 * i + 1) * blocks.size() / (2 * count)]);
  for (const int layer : plan.placement.layers_of(stage)) {
    if (chosen.contains(blueprint_.model.layers[layer]->block)) {
      plan.placement.offloaded.insert(layer);
    } else {
      plan.placement.offloaded.erase(layer);
    }
  }
}

void StageFitter::fit(Plan& plan, int stage) const {
  plan.placement.parks = offload_ == Offload::Activations || offload_ == Offload::All;
  const size_t blocks = offload_ == Offload::Weights || offload_ == Offload::All ? blocks_of(plan, stage).size() : 0;
  offload_blocks(plan, stage, blocks);
  choose_recomputation(plan, stage);
  if (blocks == 0 || options_.offload != Offload::Auto || plan.stages[stage].peak > machine_.memory) return;
  const auto fits_with = [&](size_t count) {
    offload_blocks(plan, stage, count);
    return measure(plan, stage);
  };
  const auto offload_fewest = [&] {
    if (!fits_with(0)) fits_with(nearest_that_fits(blocks, 0, fits_with));
  };
  offload_fewest();
  const bool may_recompute = plan.trains() && options_.recompute != Recompute::None;
  if (plan.host_bytes(machine_.ranks_on_host) <= machine_.host_memory || !may_recompute) return;
  // That leaves more room for weights, and so fewer on the host.
  for (const int layer : plan.placement.layers_of(stage))
    plan.placement.recomputed[layer] = blueprint_.model.layers[layer]->block >= 0;
  offload_fewest();
}

void StageFitter::hold_replayed_weights(Plan& plan, int stage) const {
  const std::set<int> on_other_stages = plan.placement.held;
  for (const int layer : plan.placement.layers_of(stage)) {
    if (plan.placement.recomputed[layer]) plan.placement.held.insert(layer);
  }
  if (measure(plan, stage)) return;
  plan.placement.held = on_other_stages;
  measure(plan, stage);
}

// That changes d_q's last bits, which --deterministic must not let depend on how much memory is free.
void StageFitter::keep_scores(Plan& plan, int stage) const {
  if (!plan.trains() || machine_.architecture != 90 || options_.deterministic) return;
  plan.placement.keeping_scores.insert(stage);
  if (!measure(plan, stage)) plan.placement.keeping_scores.erase(stage);
}

void StageFitter::expand_weights(Plan& plan, int stage) const {
  Placement& placement = plan.placement;
  const std::vector<int> layers = placement.layers_of(stage);
  if (std::ranges::any_of(layers, [&](int layer) { return placement.offloaded.contains(layer); })) return;
  if (std::ranges::any_of(layers, [&](int layer) { return placement.recomputed[layer]; }))
    return hold_replayed_weights(plan, stage);
  keep_scores(plan, stage);  // first, since a byte saves more there
  const auto fits_with = [&](size_t count) {
    for (const int layer : layers) placement.expanded.erase(layer);
    placement.expanded.insert(layers.begin(), layers.begin() + static_cast<ptrdiff_t>(count));
    return measure(plan, stage);
  };
  if (!fits_with(layers.size())) fits_with(nearest_that_fits(0, layers.size(), fits_with));
}

}  // namespace floe

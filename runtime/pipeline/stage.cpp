#include "runtime/pipeline/stage.h"

namespace floe {
namespace {

FrozenWeights::Form form_of(const Blueprint& blueprint, const Placement& placement, int stage,
                            const WeightStream::Host& host) {
  const Model& model = blueprint.model;
  FrozenWeights::Form form{blueprint.products,
                           model.spare_columns,
                           blueprint.uses.optimizer_buffers > 0,
                           model.handles_of({placement.expanded.begin(), placement.expanded.end()}).stacks,
                           {},
                           host};
  std::map<int, std::vector<int>> by_block;
  std::vector<int> uncoded;
  for (const int layer : placement.layers_of(stage)) {
    const int block = model.layers[layer]->block;
    if (placement.offloaded.contains(layer)) by_block[block].push_back(layer);
    if (blueprint.products == Products::Fp8 && block >= 0 && block < model.blocks_without_fp8) uncoded.push_back(layer);
  }
  form.uncoded = model.handles_of(uncoded).stacks;
  for (const auto& [block, layers] : by_block) form.offloaded.push_back(model.handles_of(layers).stacks);
  return form;
}

}  // namespace

Stage::Stage(Backend& backend, const Blueprint& blueprint, const Placement& placement, int index, Arena& persistent,
             Arena& scratch, const WeightStream::Host& host)
    : backend(backend),
      model(blueprint.model),
      index(index),
      handles(model.handles_of(placement.layers_of(index))),
      weights({backend, persistent, scratch, blueprint.weights}, model.declared, handles,
              form_of(blueprint, placement, index, host)),
      parameters(backend, persistent, model.declared, handles.parameters,
                 {blueprint.uses.optimizer_buffers > 0, blueprint.uses.reference}),
      sum(backend, persistent),
      expert_loads(persistent.take(DType::F32, model.expert_layers, model.experts)),
      optimizer_memory(
          persistent.split(blueprint.uses.optimizer_buffers * round_up(parameters.values.bytes(), Arena::kAlignment))) {
  for (const auto& adapter : model.adapters)
    hooks.push_back(adapter->hooks({backend, weights, parameters}, persistent));
}

void Stage::refresh() const {
  backend.run(ops::Copy{parameters.values, parameters.working});
  for (const auto& hook : hooks) hook->refresh();
}

}  // namespace floe

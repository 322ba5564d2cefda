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
  for (const int layer : placement.layers_of(stage)) {
    if (placement.offloaded.contains(layer)) by_block[model.layers[layer]->block].push_back(layer);
  }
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

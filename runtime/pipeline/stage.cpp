#include "runtime/pipeline/stage.h"

namespace floe {

std::vector<Linear*> linears_in(const Model& model, const std::vector<int>& layers) {
  std::vector<Linear*> linears;
  for (const int layer : layers) {
    for (Linear* linear : model.layers[layer]->linears()) linears.push_back(linear);
  }
  return linears;
}

std::vector<int> Placement::layers_of(int stage) const {
  std::vector<int> layers;
  for (int slice = stage; slice < shape.slices(); slice += shape.stages) {
    for (int layer = cuts[slice]; layer < cuts[slice + 1]; ++layer) layers.push_back(layer);
  }
  return layers;
}

Stage::Stage(Backend& backend, const Blueprint& blueprint, const Placement& placement, int index, Arena& persistent,
             Arena& scratch)
    : backend(backend),
      model(blueprint.model),
      index(index),
      adapters(backend, persistent, linears_in(model, placement.layers_of(index)), blueprint.adapter, blueprint.uses) {
  WeightLoader loader(backend, persistent, scratch, blueprint.weights);
  for (const int layer : placement.layers_of(index)) model.layers[layer]->load(loader);
}

}  // namespace floe

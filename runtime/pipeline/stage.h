#pragma once

#include "model/adapters.h"
#include "model/model.h"
#include "runtime/pipeline/schedule.h"
#include "runtime/pipeline/slice.h"

namespace floe {

// Which layers run where, and which are recomputed.
struct Placement {
  PipelineShape shape;
  std::vector<int> cuts;         // slice s is layers cuts[s]...cuts[s + 1]
  std::vector<bool> recomputed;  // by layer

  std::vector<int> layers_of(int stage) const;
};

std::vector<Linear*> linears_in(const Model& model, const std::vector<int>& layers);

// A model whose adapted projections are marked, and what to fill it with.
struct Blueprint {
  Model& model;
  WeightSource weights;
  AdapterConfig adapter;
  Adapters::Uses uses;
  DType dtype = DType::F32;
};

// What one rank holds for the whole run: its layers' weights and adapters. A model serves one stage at a time.
class Stage {
 public:
  // `scratch` is needed only while loading.
  Stage(Backend& backend, const Blueprint& blueprint, const Placement& placement, int index, Arena& persistent,
        Arena& scratch);

  Backend& backend;
  const Model& model;
  const int index;
  const Adapters adapters;
};

}  // namespace floe

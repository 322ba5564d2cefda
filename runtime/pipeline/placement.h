#pragma once

#include <set>

#include "runtime/pipeline/schedule.h"

namespace floe {

// Which layers run where, and how each trades memory for time.
struct Placement {
  PipelineShape shape;
  std::vector<int> cuts;         // slice s is layers cuts[s]...cuts[s + 1]
  std::vector<bool> recomputed;  // by layer. Of such a block, only the input is kept
  std::set<int> expanded;        // layers that also hold their weights as products read them
  std::set<int> held;            // recomputed layers that expand their weights once for the replay and backward
  std::set<int> offloaded;       // layers whose weights wait on the host
  std::set<int> keeping_scores;  // stages whose attention has room for its scores' gradient
  bool parks = false;            // whether recomputed blocks' inputs wait on the host
  int64_t chunk_rows = 16'384;   // the most that a row-wise layer takes at once, where nothing of it is kept

  std::vector<int> layers_of(int stage) const {
    std::vector<int> layers;
    for (int slice = stage; slice < shape.slices(); slice += shape.stages) {
      for (int layer = cuts[slice]; layer < cuts[slice + 1]; ++layer) layers.push_back(layer);
    }
    return layers;
  }
};

}  // namespace floe

#pragma once

#include "runtime/pipeline/schedule.h"

namespace floe {

// The part of a plan that decides the order of a step's sums, and so its last bits.
struct PlanChoice {
  int replicas = 1;
  PipelineShape shape;
  std::vector<int> cuts;
  int64_t examples = 1, tokens = 1;  // in a training micro-batch, at most
};

}  // namespace floe

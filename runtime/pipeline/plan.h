#pragma once

#include "runtime/pipeline/executor.h"
#include "runtime/pipeline/plan_choice.h"

namespace floe {

struct StageMemory {
  int64_t persistent = 0;  // weights, adapters and optimiser state
  int64_t working = 0;     // shared by loading and every executor
  int64_t gradients = 0;   // of `persistent`: what the replicas sum
  int64_t peak = 0;        // with the back end's own
  int64_t host_weights = 0, host_activations = 0;
  int64_t adapter_values = 0;
  std::vector<Footprint> footprints;  // by executor
};

struct Plan {
  int replicas = 1;
  Placement placement;
  std::vector<Capacity> capacities;  // by executor
  std::vector<StageMemory> stages;
  bool fits = false;
  // The first executor's step, predicted at the machine's rates. These three are for the fullest replica, with full
  // micro-batches and no more of them than are worth simulating.
  int micro_batches = 1;
  std::vector<SliceTime> times;
  Timeline timeline;
  int64_t step_examples = 1;  // over all replicas
  double step_seconds = 0;    // with rows of the mean length, and with the sum of gradients

  bool trains() const { return capacities[0].purpose == Purpose::Train; }
  // The replicas' mean share of the rows over the fullest one's: a half where every second replica gets none.
  double occupancy() const;
  double idle_fraction() const { return 1 - timeline.busy_share() * occupancy(); }
  int64_t peak_bytes() const;
  // Messages and tables count a stage's adapter values in 32 bits.
  bool adapter_fits() const;
  // The most that offloading takes on a host with this many ranks. A stage's replicas there share its weights.
  int64_t host_bytes(int ranks_on_host) const;
  bool offloads() const { return host_bytes(1) > 0; }
  PlanChoice choice() const;
};

}  // namespace floe

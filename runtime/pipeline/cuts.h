#pragma once

#include "runtime/pipeline/simulator.h"

namespace floe {

// The times of the slices that `cuts` makes, from those of single layers.
std::vector<SliceTime> slice_times(const std::vector<SliceTime>& layers, const std::vector<int>& cuts);

// The cuts, from 0 to the number of layers, that make the slices' times most even.
std::vector<int> even_cuts(const std::vector<SliceTime>& layers, int slices);

// The cuts with which a step of `micro_batches` ends soonest: the most even split,
// then single moves for as long as the simulator finds a gain.
std::vector<int> fastest_cuts(const std::vector<SliceTime>& layers, const PipelineShape& shape, int micro_batches);

}  // namespace floe

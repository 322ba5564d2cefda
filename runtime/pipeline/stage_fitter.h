#pragma once

#include "runtime/job/machine.h"
#include "runtime/pipeline/plan.h"

namespace floe {

// Makes one stage of a plan fit its memory. Sizes and times come from running the real stage against the counting back
// end, and are left in the plan.
class StageFitter {
 public:
  // `offload` is what may go to the host, and not Auto. Weights go only as far as they must, unless the options say so.
  StageFitter(const Blueprint& blueprint, const Machine& machine, const PlacementOptions& options, Offload offload)
      : blueprint_(blueprint), machine_(machine), options_(options), offload_(offload) {}

  // As the plan is. Returns whether it fits.
  bool measure(Plan& plan, int stage) const;
  // Chooses what is recomputed and what is offloaded.
  void fit(Plan& plan, int stage) const;
  // Makes room for attention's kept scores, then expands as many layers' weights as fit. Where blocks are recomputed,
  // it only holds each one's weights from its replay to its backward pass, and where they are offloaded it does
  // nothing.
  void expand_weights(Plan& plan, int stage) const;

 private:
  // Builds the stage once, and hands `search` a function that sizes it for the plan as it then is and says if it fits.
  template <class Search>
  void with_stage(Plan& plan, int index, const Search& search) const;
  std::vector<int> blocks_of(const Plan& plan, int stage) const;
  void choose_recomputation(Plan& plan, int stage) const;
  void offload_blocks(Plan& plan, int stage, size_t count) const;
  void hold_replayed_weights(Plan& plan, int stage) const;
  void keep_scores(Plan& plan, int stage) const;

  const Blueprint& blueprint_;
  const Machine& machine_;
  const PlacementOptions& options_;
  Offload offload_;
};

}  // namespace floe

#pragma once

#include "model/model.h"
#include "runtime/pipeline/placement.h"

namespace floe {

// The rows of what crosses the cut before `layer`. A gradient leaves out what no parameter needs.
struct FlowRows {
  int64_t hidden = 0, memory = 0;
};

// Consecutive layers of the model, run forward and backward with or without recomputation.
class Slice {
 public:
  Slice(const Model& model, Placement placement, int index);

  // What one micro-batch leaves behind for its backward pass.
  struct Tape {
    std::vector<Flow> inputs;  // by layer; a parked one is on the host
    std::vector<std::any> saved;
  };
  struct Memory {
    Arena& slot;    // lasts until this micro-batch's backward pass
    Arena& replay;  // what one recomputed block keeps
    Arena& host;    // the slot's part there
  };

  // `inbox` and `outbox` are dense matrices with the hidden rows, then the memory rows. `caches` is by layer, or empty.
  Tape forward(Pass pass, Memory memory, const Tensor& inbox, const Tensor& outbox,
               std::span<const Tensor> caches) const;
  void backward(const Pass& pass, Arena& replay, Tape& tape, const Tensor& inbox, const Tensor& outbox) const;

  // The rows in the message that crosses the cut before `layer`, given the rows of each stream.
  FlowRows crossing(int layer, bool backward, int64_t tokens, int64_t frames) const;

  const int first, end;

 private:
  FlowRows crossing(int layer, bool backward, const Batch& batch) const {
    return crossing(layer, backward, batch.text.count, batch.encoder.count);
  }
  // Whether this layer's input is rebuilt by replaying the one before it.
  bool chained(int layer) const;
  bool parked(int layer) const;
  // The layer from which backward replays nothing, or `end`.
  int first_spared_replay(const Pass& pass) const;
  // Whether a layer takes this batch in chunks. It keeps nothing then, and its backward pass prepares each chunk again.
  bool in_chunks(const Pass& pass, int layer) const;
  // Calls body(the pass, first row, rows) for each chunk. What it takes from the scratch and `keep` is given back.
  template <class Body>
  void for_each_chunk(const Pass& pass, const Layer& layer, Arena& keep, const Body& body) const;
  std::any prepare(const Pass& pass, int index, const Flow& in, Arena& keep) const;
  void output(const Pass& pass, int index, const Tape& tape, const Flow& in, const Flow& out, Arena& keep) const;
  void layer_backward(const Pass& pass, int index, const Tape& tape, Flow& gradient, Arena& replay) const;
  void replay_block(Pass pass, Arena& replay, Tape& tape, int start, int last) const;

  const Model& model_;
  Placement placement_;
  int first_trained_;
  bool memory_learns_;  // whether any parameter may come before what the memory holds
};

}  // namespace floe

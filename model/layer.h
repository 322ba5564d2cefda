#pragma once

#include <any>

#include "model/batch.h"
#include "model/weight_loader.h"

namespace floe {

class Linear;

// What passes between layers, or its gradient. `memory` is the encoder's output, from Whisper's bridge on.
struct Flow {
  Tensor hidden, memory;
};

// One micro-batch's way through a layer.
struct Pass {
  Backend& backend;
  Arena& scratch;  // cleared after each layer
  const Batch& batch;
  Tensor adapters, gradients;  // flat: the working copy at the compute type, and F32 (absent if no backward follows)
  Tensor cache;                // this layer's keys and values, when generating

  void run(const ops::Op& op) const { backend.run(op); }
  Tensor take(Arena& arena, int64_t rows, int64_t cols, int64_t spare = 0) const {
    return arena.take(backend.dtype(), rows, cols, spare);
  }
};

class Layer {
 public:
  virtual ~Layer() = default;

  virtual void load(WeightLoader& loader) = 0;
  // The projections that may be adapted.
  virtual std::vector<Linear*> linears() { return {}; }

  // Forward comes in two parts. prepare() computes what backward reads, into `keep`, and is all that recomputation
  // repeats. output() follows it within the same scratch; out.hidden may be in.hidden.
  virtual std::any prepare(const Pass&, const Flow& /*in*/, Arena& /*keep*/) const { return {}; }
  virtual void output(const Pass& pass, const Flow& in, const std::any& saved, const Flow& out) const = 0;
  // Turns the output's gradient into the input's, in place, and adds to the adapters' gradients. It may use up `saved`.
  // Without `propagate` no earlier layer learns, and only the adapters' gradients are needed.
  virtual void backward(const Pass&, const Flow& /*in*/, const std::any& /*saved*/, Flow& /*gradient*/,
                        bool /*propagate*/) const {}

  // The columns that generation caches for each row of `cached_stream`.
  virtual int64_t cache_width() const { return 0; }

  std::string name;              // for plans and traces
  Stream stream = Stream::Text;  // the rows of the output's hidden
  Stream cached_stream = Stream::Text;
  bool has_memory = false;  // whether the output has memory
  int block = -1;           // the transformer block that it is part of, if any; blocks are recomputed whole
};

}  // namespace floe

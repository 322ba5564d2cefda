#pragma once

// What layers declare by name and shape. They keep only handles; a stage's tables turn those into memory.

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace floe {

template <class Declaration>
struct Handle {
  int index = -1;

  explicit operator bool() const { return index >= 0; }
  bool operator==(const Handle&) const = default;
};

// A frozen tensor that is never quantised.
struct FrozenTensor {
  std::string name;  // empty for zeros
  std::vector<int64_t> shape;
  int64_t zero_rows = 0;  // added below it
  // If one is given, these in F32 or I32 instead of the checkpoint's tensor.
  std::vector<float> constants;
  std::vector<int32_t> indices;
  bool exact = false;  // held in F32, in any shape. For small ones

  bool operator==(const FrozenTensor&) const = default;
};

// A Hugging Face nn.Linear; or one of the matrices of all of a layer's experts, each below the one before.
struct Projection {
  std::string module;
  int64_t in = 0, out = 0;
  bool has_bias = false;
  bool never_quantised = false;
  int64_t zero_rows = 0;  // the last of `out`, which no file holds. Only where it is never quantised
  int64_t experts = 0;
  bool stored_turned = false;  // as [experts, in, rows]
  bool avoids_fp8 = false;     // whose rounding would harm training. A stack goes by its first
};
// Frozen projections of one input, which are multiplied as one matrix.
using ProjectionStack = std::vector<Projection>;

// A trained tensor.
struct Parameter {
  std::string name;            // "model.layers.0.mlp.up_proj.lora_A"
  std::vector<int64_t> shape;  // as files hold it
  int64_t reserved = 0;        // values in the flat buffers: its own, then zeros. A multiple of 8
  bool transposed = false;     // in the flat buffers
  // An element's value in a new adapter, from random bits of its own. Absent for zeros.
  std::function<float(uint64_t key)> initial;

  int64_t row_stride = 0;  // there, if it is not the rows' length
  // Each has an equal part of the reserved values. As in PEFT, files have the rows of each together; or if it is
  // transposed, take a column from each in turn.
  int64_t experts = 1;

  int64_t size() const;
  std::vector<float> initial_values(uint64_t seed) const;
};

using TensorId = Handle<FrozenTensor>;
using StackId = Handle<ProjectionStack>;
using ParameterId = Handle<Parameter>;

// What some layers use, each once and in the order declared.
struct Handles {
  std::vector<TensorId> tensors;
  std::vector<StackId> stacks;
  std::vector<ParameterId> parameters;

  void add(const Handles& more);
};

// A whole model's. What is tied is declared by each layer that uses it, and gets one handle.
class Declarations {
 public:
  TensorId declare(const FrozenTensor& tensor);
  StackId declare(const ProjectionStack& stack);
  ParameterId declare(const Parameter& parameter);
  // Those declared since the last call.
  Handles take_recent();

  const FrozenTensor& operator[](TensorId id) const { return tensors_[id.index]; }
  const ProjectionStack& operator[](StackId id) const { return stacks_[id.index]; }
  const Parameter& operator[](ParameterId id) const { return parameters_[id.index]; }
  const std::vector<FrozenTensor>& tensors() const { return tensors_; }
  const std::vector<Parameter>& parameters() const { return parameters_; }
  std::vector<Projection> projections() const;

 private:
  std::vector<FrozenTensor> tensors_;
  std::vector<ProjectionStack> stacks_;
  std::vector<Parameter> parameters_;
  Handles recent_;
};

// Values for parameters, on the host and as files hold them.
struct HostTensor {
  std::vector<int64_t> shape;
  std::vector<float> values;
};
using NamedTensors = std::map<std::string, HostTensor>;

}  // namespace floe

#pragma once

#include "model/adapter_config.h"
#include "model/linear.h"

namespace floe {

// The adapters of some linear layers, in flat buffers that all have one layout. B is held transposed, and ranks are
// padded with zeros, so the layers read the working copy as it is.
class Adapters {
 public:
  struct Uses {
    bool training = false;
    bool reference = false;  // DPO: also keep the working copy that training starts from
  };
  // Gives each adapted projection its place. All buffers start at zero.
  Adapters(Backend& backend, Arena& persistent, const std::vector<Linear*>& linears, const AdapterConfig& config,
           Uses uses);

  const std::vector<const Projection*>& modules() const { return modules_; }
  int64_t rank() const { return rank_; }
  bool adalora() const { return static_cast<bool>(adalora_modules.table); }

  // Between one flat F32 buffer and PEFT's shapes. `state` may hold other stages' modules too.
  void write(const AdapterState& state, const Tensor& flat) const;
  AdapterState read(const Tensor& flat) const;
  // Brings the working copy up to date with the parameters.
  void refresh() const;

  Tensor parameters, gradients, momentum, variance, importance, uncertainty;  // F32
  Tensor working, reference;                                                  // the compute type
  Tensor total, partial_sums;                                                 // F32, for ops::Sum
  ops::AdaLoraModules adalora_modules;
  Tensor by_rank;  // F32 [modules, rank], for AdaLoRA's scores and masks

 private:
  Backend& backend_;
  int64_t rank_;
  std::vector<const Projection*> modules_;
  std::vector<ops::AdaLoraModule> places_;
};

// What PEFT starts from, keyed by the seed and the module's name.
AdapterWeights initial_weights(const Projection& projection, const AdapterConfig& config, uint64_t seed);

AdapterShape shape_of(const AdapterConfig& config);
int64_t parameter_count(const Projection& projection, const AdapterConfig& config);

}  // namespace floe

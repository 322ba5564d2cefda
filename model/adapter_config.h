#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace floe {

// AdaLoRA's rank schedule and penalty, under PEFT's names.
struct AdaLoraConfig {
  int target_r = 8;
  int64_t tinit = 0, tfinal = 0, delta_t = 1, total_step = 0;
  double beta1 = 0.85, beta2 = 0.85, orth_reg_weight = 0.5;
  // By module, init_r flags for the ranks kept. Empty before the first pruning.
  std::map<std::string, std::vector<bool>> rank_pattern;
};

// What adapter_config.json says. A module is named as in transformers: "model.layers.0.self_attn.q_proj".
struct AdapterConfig {
  enum class Kind { Lora, AdaLora };
  Kind kind = Kind::Lora;
  int rank = 16;  // r, or AdaLoRA's init_r
  double alpha = 16;
  double dropout = 0;
  bool rslora = false;
  std::vector<std::string> target_modules;  // name suffixes; with no regex either, every projection
  std::string target_regex;                 // matches a whole module name
  AdaLoraConfig adalora;
};

// One module's adapter on the host, row-major as PEFT shapes it, with every rank present, pruned or not.
struct AdapterWeights {
  int64_t in = 0, out = 0;
  std::vector<float> a;  // [rank, in]
  std::vector<float> b;  // [out, rank]
  std::vector<float> e;  // [rank]; AdaLoRA only
};
using AdapterState = std::map<std::string, AdapterWeights>;  // by module

}  // namespace floe

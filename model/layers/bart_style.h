#pragma once

// Layers as transformers names them in BART's descendants, Whisper and OPT. `at` is a block's prefix, with its dot.

#include "model/layers/attention.h"
#include "model/layers/mlp.h"

namespace floe {

inline Norm layer_norm(const std::string& module, int64_t width) { return {module, width, true, 1e-5F}; }

inline std::unique_ptr<Layer> bart_self_attention(const std::string& at, int64_t width, bool key_bias,
                                                  const SelfAttention::Options& options) {
  const Linear qkv({{at + "self_attn.q_proj", width, width, true},
                    {at + "self_attn.k_proj", width, width, key_bias},
                    {at + "self_attn.v_proj", width, width, true}});
  return std::make_unique<SelfAttention>(NormedLinear{layer_norm(at + "self_attn_layer_norm", width), qkv},
                                         Linear({{at + "self_attn.out_proj", width, width, true}}), options);
}

inline std::unique_ptr<Layer> bart_mlp(const std::string& at, int64_t width, int64_t inner,
                                       ops::Activation activation) {
  const NormedLinear up{layer_norm(at + "final_layer_norm", width), Linear({{at + "fc1", width, inner, true}})};
  return std::make_unique<Mlp>(up, activation, Linear({{at + "fc2", inner, width, true}}));
}

}  // namespace floe

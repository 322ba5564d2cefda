#pragma once

#include "model/model.h"

namespace floe {

// Llama, and the families that differ from it by a switch: Mistral, Qwen2 (biases) and Qwen3 (norms on q and k).
void build_llama(const Settings& config, Model& model);

// One for each pair of a head's columns, from either spelling of the RoPE settings.
std::vector<float> rope_frequencies(const Settings& config, int64_t head_size);

}  // namespace floe

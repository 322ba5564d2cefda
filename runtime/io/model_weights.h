#pragma once

#include <filesystem>
#include <memory>
#include <set>

#include "model/tensor_store.h"

namespace floe {

constexpr const char* kWeightsFile = "model.safetensors";
constexpr const char* kWeightsIndexFile = "model.safetensors.index.json";

// The weights of a Hugging Face model folder: one file, or the shards that the index lists. All are mapped and
// checked on opening.
std::unique_ptr<TensorStore> open_model_weights(const std::filesystem::path& folder);

// The files that a shard index lists. Refuses any that is not a plain .safetensors name in the index's folder.
std::set<std::string> shard_names(const std::filesystem::path& index_file);

// Says how to convert a checkpoint that is pickled; `model` is a folder or a Hub id.
[[noreturn]] void refuse_pickled_weights(const std::string& model);

}  // namespace floe

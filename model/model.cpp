#include "model/model.h"

#include <map>

#include "model/bitsandbytes.h"
#include "model/llama/llama.h"
#include "model/opt/opt.h"
#include "model/whisper/whisper.h"

namespace floe {
namespace {

const std::map<std::string, std::string> kShapes{
    {"llama-2-7b", R"({"model_type": "llama", "hidden_size": 4096, "intermediate_size": 11008, "vocab_size": 32000,
      "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 4096})"},
    {"llama-3-8b", R"({"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256,
      "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "rope_theta": 500000.0,
      "max_position_embeddings": 8192})"},
    {"llama-2-70b", R"({"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 32000,
      "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 4096})"},
    {"whisper-large-v2", R"({"model_type": "whisper", "d_model": 1280, "vocab_size": 51865, "num_mel_bins": 80,
      "encoder_layers": 32, "encoder_attention_heads": 20, "encoder_ffn_dim": 5120,
      "decoder_layers": 32, "decoder_attention_heads": 20, "decoder_ffn_dim": 5120})"}};

}  // namespace

std::vector<Linear*> Model::linears() const {
  std::vector<Linear*> all;
  for (const auto& layer : layers) {
    for (Linear* linear : layer->linears()) all.push_back(linear);
  }
  return all;
}

int Model::first_adapted() const {
  for (int index = 0; index < size(); ++index) {
    for (const Linear* linear : layers[index]->linears()) {
      if (linear->slots() > 0) return index;
    }
  }
  return size();
}

void Model::add(std::unique_ptr<Layer> layer, std::string name, int block, Stream stream, bool has_memory) {
  layer->name = std::move(name);
  layer->block = block;
  layer->stream = stream;
  layer->has_memory = has_memory;
  layers.push_back(std::move(layer));
}

Model build_model(const Settings& config) {
  const std::map<std::string, void (*)(const Settings&, Model&)> builders{
      {"llama", build_llama}, {"mistral", build_llama}, {"qwen2", build_llama},
      {"qwen3", build_llama}, {"opt", build_opt},       {"whisper", build_whisper}};
  Model model{config.get<std::string>("model_type")};
  const auto builder = builders.find(model.family);
  if (builder == builders.end()) {
    refuse("{}: model_type \"{:.40}\" is not supported; Floe runs llama, mistral, qwen2, qwen3, opt and whisper",
           config.origin(), model.family);
  }
  model.vocabulary = read_count(config, "vocab_size", kMaxVocabulary);
  model.checkpoint_format = checkpoint_format(config);
  builder->second(config, model);
  return model;
}

Settings shape_config(const std::string& shape) { return Settings::parse(kShapes.at(shape), "--shape " + shape); }

std::vector<std::string> shape_names() {
  std::vector<std::string> names;
  names.reserve(kShapes.size());
  for (const auto& shape : kShapes) names.push_back(shape.first);
  return names;
}

int64_t read_count(const Settings& config, const std::string& key, int64_t most, std::optional<int64_t> otherwise) {
  const int64_t value = otherwise ? config.find<int64_t>(key).value_or(*otherwise) : config.get<int64_t>(key);
  if (value < 1 || value > most) refuse("{}: \"{}\" is {}; Floe supports 1 to {}", config.origin(), key, value, most);
  return value;
}

int64_t read_width(const Settings& config, const std::string& key, int64_t most) {
  const int64_t value = read_count(config, key, most);
  if (value % kVector != 0) refuse("{}: \"{}\" is {}; Floe needs a multiple of 8", config.origin(), key, value);
  return value;
}

int64_t head_size_of(const Settings& config, int64_t width, const std::string& heads_key) {
  const int64_t heads = read_count(config, heads_key, width);
  if (width % heads != 0)
    refuse("{}: \"{}\" ({}) does not divide the width ({})", config.origin(), heads_key, heads, width);
  return width / heads;
}

}  // namespace floe

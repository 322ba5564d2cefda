#pragma once

#include <memory>
#include <optional>

#include "model/linear.h"
#include "model/settings.h"

namespace floe {

// A list of layers that ends with the head, and the facts about it that a run needs. It holds no weights until a stage
// loads some of its layers.
struct Model {
  std::string family;  // config.json's model_type
  std::vector<std::unique_ptr<Layer>> layers;
  int64_t width = 0, vocabulary = 0, head_size = 0;
  int64_t positions = 0;             // the length it was trained for
  int64_t longest_sequence = 0;      // beyond which it cannot run
  int64_t frames = 0, mel_bins = 0;  // for speech: a clip's rows in the encoder, and its features
  std::optional<QuantFormat> checkpoint_format;

  bool speech() const { return frames > 0; }
  int size() const { return static_cast<int>(layers.size()); }
  std::vector<Linear*> linears() const;
  // The first layer with an adapter: backward stops there. size() if there is none.
  int first_adapted() const;

  // For a family's builder: appends a layer.
  void add(std::unique_ptr<Layer> layer, std::string name, int block = -1, Stream stream = Stream::Text,
           bool has_memory = false);
};

// From config.json. Refuses, by name, a family or a variant that is not implemented.
Model build_model(const Settings& config);

// The config.json of a well-known model, for `--shape`.
Settings shape_config(const std::string& shape);
std::vector<std::string> shape_names();

// For the families' builders. Each refuses a value that is missing, or beyond what Floe supports.
int64_t read_count(const Settings& config, const std::string& key, int64_t most, std::optional<int64_t> otherwise = {});
int64_t read_width(const Settings& config, const std::string& key, int64_t most);
// Refuses a setting that is present with any other value than `implemented`.
template <class T>
void require_setting(const Settings& config, const std::string& key, const T& implemented) {
  const T value = config.find<T>(key).value_or(implemented);
  if (value != implemented) {
    refuse("{}: \"{}\": {} is not supported; only {} is", config.origin(), key, value, implemented);
  }
}
int64_t head_size_of(const Settings& config, int64_t width, const std::string& heads_key);

constexpr int64_t kMaxBlocks = 512, kMaxInnerWidth = 131072, kMaxVocabulary = 1 << 20, kMaxPositions = 1 << 24;

}  // namespace floe

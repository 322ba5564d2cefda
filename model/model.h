#pragma once

#include <memory>
#include <optional>

#include "model/adapter.h"
#include "model/layer.h"

namespace floe {

constexpr int64_t kMaxBlocks = 512, kMaxInnerWidth = 131072, kMaxVocabulary = 1 << 20, kMaxPositions = 1 << 24;

constexpr int64_t padded_vocabulary(int64_t vocabulary) { return round_up(vocabulary, 64); }

// What reading a model's rows depends on.
struct ModelInput {
  bool speech = false;
  int64_t vocabulary = 0;                // 0 if that is unknown
  std::optional<int32_t> decoder_start;  // where an encoder reads the prompt: the token that the answer follows
};

// A list of layers that ends with the head, and the facts about it that a run needs. It is built once from config.json
// and the adapter's settings, holds no weights, and knows nothing of devices, files or ranks.
struct Model {
  std::string family;  // config.json's model_type
  int64_t width = 0, vocabulary = 0;
  int64_t head_size = 0;                     // the largest
  int64_t positions = 0;                     // the length it was trained for
  int64_t longest_sequence = kMaxPositions;  // beyond which it cannot run
  int64_t frames = 0, mel_bins = 0;          // a clip's rows in the encoder, and their features
  int64_t experts = 0, expert_layers = 0;    // in each layer that has any, and those layers
  bool has_encoder = false;
  int64_t memory_width = 0;  // Flow::memory has a row for each of the encoder's, or else for each token
  // Modules, as transformers names them. If `tied`, the head uses the embedding's table.
  std::string embedding_module, head_module;
  bool tied = false;
  std::string text_module;  // in a multimodal checkpoint, the part that Floe runs

  std::optional<QuantFormat> checkpoint_format;
  Quant default_quant = Quant::Nf4;
  DType half_type = DType::BF16;  // that an fp32 checkpoint is best halved to
  bool overflows_fp16 = false;
  std::string peft_task = "CAUSAL_LM";
  std::string auto_class;  // of transformers, where PEFT has no task for it

  std::vector<std::unique_ptr<const Layer>> layers;
  Declarations declared;
  std::vector<std::unique_ptr<const Adapter>> adapters;
  bool dropout = false;
  int64_t spare_columns = 0;  // the most that any linear layer needs beside its operands

  int size() const { return static_cast<int>(layers.size()); }
  // The first layer with a parameter: backward stops there. size() if there is none.
  int first_trained() const;
  // The rows of `width` that hold a Flow with these rows.
  int64_t message_rows(int64_t hidden, int64_t memory) const { return hidden + ceil_div(memory * memory_width, width); }
  Handles handles_of(const std::vector<int>& layer_numbers) const;
  int64_t trainable_parameters() const;
};

}  // namespace floe

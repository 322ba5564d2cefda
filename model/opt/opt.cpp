#include "model/opt/opt.h"

#include "model/layers/bart_style.h"
#include "model/layers/vocabulary.h"

namespace floe {

void build_opt(const Settings& config, Model& model) {
  const int64_t width = model.width = read_width(config, "hidden_size", ops::kMaxNormWidth);
  require_setting(config, "do_layer_norm_before", true);  // opt-350m differs in this and the next
  require_setting(config, "word_embed_proj_dim", width);
  require_setting<std::string>(config, "activation_function", "relu");
  require_setting(config, "enable_bias", true);
  require_setting(config, "layer_norm_elementwise_affine", true);
  require_setting(config, "_remove_final_layer_norm", false);
  const int64_t inner = read_width(config, "ffn_dim", kMaxInnerWidth);
  model.head_size = head_size_of(config, width, "num_attention_heads");
  model.positions = model.longest_sequence = read_count(config, "max_position_embeddings", kMaxPositions, 2048);

  const std::string embeddings = "model.decoder.embed_tokens.weight";
  const Embedding::Positions positions{"model.decoder.embed_positions.weight", model.positions, 2};
  model.add(std::make_unique<Embedding>(embeddings, model.vocabulary, width, positions), "embedding");
  for (int block = 0; block < read_count(config, "num_hidden_layers", kMaxBlocks); ++block) {
    const std::string at = fmt::format("model.decoder.layers.{}.", block);
    model.add(bart_self_attention(at, width, true, {model.head_size}), fmt::format("attention {}", block), block);
    model.add(bart_mlp(at, width, inner, ops::Activation::Relu), fmt::format("mlp {}", block), block);
  }
  const bool tied = config.find<bool>("tie_word_embeddings").value_or(true);
  model.add(std::make_unique<Head>(layer_norm("model.decoder.final_layer_norm", width),
                                   tied ? embeddings : "lm_head.weight", model.vocabulary),
            "head");
}

}  // namespace floe

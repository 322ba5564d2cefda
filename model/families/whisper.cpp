#include "model/families/bart_style.h"

namespace floe {
namespace {

// From log-mel features to the encoder's rows: two convolutions with GELU, the second halving the frames, then
// positions.
class Stem final : public Layer {
 public:
  explicit Stem(ModelBuilder& builder)
      : mel_bins_(builder.model.mel_bins),
        width_(builder.model.width),
        frames_(builder.model.frames),
        first_{builder.tensor("model.encoder.conv1.weight", {width_, mel_bins_, 3}),
               builder.tensor("model.encoder.conv1.bias", {width_}), 1},
        second_{builder.tensor("model.encoder.conv2.weight", {width_, width_, 3}),
                builder.tensor("model.encoder.conv2.bias", {width_}), 2},
        positions_(builder.tensor("model.encoder.embed_positions.weight", {frames_, width_})) {}

  // A few clips at a time, so that the host readies the next ones while the device works.
  void output(const Pass& pass, const Flow&, const std::any&, const Flow& out) const override {
    constexpr int64_t kClipsAtOnce = 4;
    const int64_t clips = out.hidden.rows / frames_, mel_frames = 2 * frames_;
    for (int64_t first = 0; first < clips; first += kClipsAtOnce) {
      const Arena::Scope scope(pass.scratch);
      const int64_t count = std::min(kClipsAtOnce, clips - first);
      const Tensor mel = pass.take(pass.scratch, count * mel_frames, mel_bins_),
                   wide = pass.take(pass.scratch, count * mel_frames, width_);
      for (int64_t clip = 0; clip < count; ++clip) {
        if (const ClipFeatures& read = pass.batch.features[first + clip])
          pass.backend.upload(pass.backend.await_input(read), mel.row_range(clip * mel_frames, mel_frames));
      }
      convolve(pass, first_, mel, wide);
      convolve(pass, second_, wide, out.hidden.row_range(first * frames_, count * frames_));
    }
    pass.run(ops::GatherRows{pass.weights[positions_], pass.batch.encoder.positions, out.hidden, true});
  }

 private:
  struct Convolution {
    TensorId weight, bias;  // [width, 3 * channels], [1, width]
    int64_t step = 1;
  };

  void convolve(const Pass& pass, const Convolution& convolution, const Tensor& x, const Tensor& y) const {
    const Tensor windows = pass.take(pass.scratch, y.rows, 3 * x.cols);
    pass.run(ops::Unfold{x, 2 * frames_, convolution.step, windows});
    pass.run(ops::Matmul{windows, pass.weights[convolution.weight], y, false, pass.weights[convolution.bias]});
    pass.run(ops::Activate{ops::Activation::Gelu, y, y});
  }

  int64_t mel_bins_, width_, frames_;
  Convolution first_, second_;
  TensorId positions_;
};

}  // namespace

void build_whisper(const Settings& config, ModelBuilder& builder) {
  Model& model = builder.model;
  require_setting<std::string>(config, "activation_function", "gelu");
  require_setting(config, "scale_embedding", false);
  require_setting<int64_t>(config, "max_source_positions", 1500);
  model.vocabulary = read_count(config, "vocab_size", kMaxVocabulary);
  const int64_t width = model.width = read_width(config, "d_model", ops::kMaxNormWidth);
  model.head_size = head_size_of(config, width, "encoder_attention_heads");
  require_setting(config, "decoder_attention_heads", width / model.head_size);
  model.positions = model.longest_sequence = read_count(config, "max_target_positions", 1 << 16, 448);
  model.frames = 1500;
  model.mel_bins = read_width(config, "num_mel_bins", 256);
  model.default_quant = Quant::Int8;
  model.half_type = DType::F16;  // it was trained in fp16, so that type holds its fp32 checkpoints exactly
  const int64_t encoder_blocks = read_count(config, "encoder_layers", kMaxBlocks);
  model.auto_class = "WhisperForConditionalGeneration";
  model.embedding_module = "model.decoder.embed_tokens";
  model.head_module = "proj_out";
  model.tied = config.find<bool>("tie_word_embeddings").value_or(true);
  // FP8 is kept from the first encoder blocks, which would cause most of its error in the gradient, and from the text's
  // few rows, where it would raise the loss and save no time. Cross-attention's keys and values are the audio's.
  const auto attention = [&](const std::string& module, bool causal, bool avoids_fp8) {
    AttentionDescription description = bart_attention(module, model, false, causal);
    description.qkv[0].avoids_fp8 = description.output.avoids_fp8 = avoids_fp8;
    return description;
  };
  const auto mlp = [&](const std::string& at, const char* inner_key, bool avoids_fp8) {
    Mlp::Description description =
        bart_mlp(at, width, read_width(config, inner_key, kMaxInnerWidth), ops::Activation::Gelu);
    description.up[0].avoids_fp8 = description.down.avoids_fp8 = avoids_fp8;
    return description;
  };

  int block = 0;
  builder.add<Stem>({.name = "stem", .stream = Stream::Encoder});
  for (int index = 0; index < encoder_blocks; ++index, ++block) {
    const std::string at = fmt::format("model.encoder.layers.{}.", index);
    const auto place = [&](std::string_view part) {
      return LayerPlace{fmt::format("encoder {} {}", part, index), block, Stream::Encoder};
    };
    const bool early = index < std::min<int64_t>(2, encoder_blocks / 2);
    builder.add<SelfAttention>(place("attention"), attention(at + "self_attn", false, early));
    builder.add<Mlp>(place("mlp"), mlp(at, "encoder_ffn_dim", early));
  }
  builder.add<Bridge>({.name = "bridge", .has_memory = true}, layer_norm("model.encoder.layer_norm", width),
                      Embedding::Positions{"model.decoder.embed_positions.weight", model.positions});
  for (int index = 0; index < read_count(config, "decoder_layers", kMaxBlocks); ++index, ++block) {
    const std::string at = fmt::format("model.decoder.layers.{}.", index);
    const auto place = [&](std::string_view part) {
      return LayerPlace{.name = fmt::format("decoder {} {}", part, index), .block = block, .has_memory = true};
    };
    builder.add<SelfAttention>(place("attention"), attention(at + "self_attn", true, true));
    builder.add<CrossAttention>(place("cross-attention"), attention(at + "encoder_attn", false, true));
    builder.add<Mlp>(place("mlp"), mlp(at, "decoder_ffn_dim", true));
  }
  builder.add<Head>({"head"}, Head::Description{layer_norm("model.decoder.layer_norm", width)});
}

}  // namespace floe

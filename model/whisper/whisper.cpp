#include "model/whisper/whisper.h"

#include "model/layers/bart_style.h"
#include "model/layers/vocabulary.h"

namespace floe {
namespace {

// From log-mel features to the encoder's rows: two convolutions with GELU, the second halving the frames, then
// positions.
class Stem final : public Layer {
 public:
  explicit Stem(const Model& model) : mel_bins_(model.mel_bins), width_(model.width), frames_(model.frames) {}

  void load(WeightLoader& loader) override {
    first_ = {loader.dense("model.encoder.conv1.weight", {width_, mel_bins_, 3}),
              loader.dense("model.encoder.conv1.bias", {width_}), 1};
    second_ = {loader.dense("model.encoder.conv2.weight", {width_, width_, 3}),
               loader.dense("model.encoder.conv2.bias", {width_}), 2};
    positions_ = loader.dense("model.encoder.embed_positions.weight", {frames_, width_});
  }

  // A clip at a time, so that the host readies the next one while the device works.
  void output(const Pass& pass, const Flow&, const std::any&, const Flow& out) const override {
    for (int64_t clip = 0; clip < out.hidden.rows / frames_; ++clip) {
      const Arena::Scope scope(pass.scratch);
      const Tensor features = pass.scratch.take(DType::F32, 2 * frames_, mel_bins_);
      const Tensor mel = pass.take(pass.scratch, 2 * frames_, mel_bins_),
                   wide = pass.take(pass.scratch, 2 * frames_, width_);
      if (pass.batch.features) pass.backend.upload(pass.batch.features(clip).data(), features);
      pass.run(ops::Copy{features, mel});
      convolve(pass, first_, mel, wide);
      convolve(pass, second_, wide, out.hidden.row_range(clip * frames_, frames_));
    }
    pass.run(ops::GatherRows{positions_, pass.batch.audio.positions, out.hidden, true});
  }

 private:
  struct Convolution {
    Tensor weight, bias;  // [width, 3 * channels], [1, width]
    int64_t step = 1;
  };

  static void convolve(const Pass& pass, const Convolution& convolution, const Tensor& x, const Tensor& y) {
    const Tensor windows = pass.take(pass.scratch, y.rows, 3 * x.cols);
    pass.run(ops::Unfold{x, x.rows, convolution.step, windows});
    pass.run(ops::Matmul{windows, convolution.weight, y, false, convolution.bias});
    pass.run(ops::Activate{ops::Activation::Gelu, y, y});
  }

  int64_t mel_bins_, width_, frames_;
  Convolution first_, second_;
  Tensor positions_;
};

// Ends the encoder and starts the decoder: memory = norm(hidden), and hidden = the embedded tokens.
class Bridge final : public Layer {
 public:
  Bridge(Norm norm, Embedding embedding) : norm_(std::move(norm)), embedding_(std::move(embedding)) {}

  void load(WeightLoader& loader) override {
    norm_.load(loader);
    embedding_.load(loader);
  }

  void output(const Pass& pass, const Flow& in, const std::any& saved, const Flow& out) const override {
    pass.run(ops::Norm{norm_.weights, in.hidden, out.memory});
    embedding_.output(pass, in, saved, out);
  }

  void backward(const Pass& pass, const Flow& in, const std::any&, Flow& gradient, bool) const override {
    pass.run(ops::NormBackward{norm_.weights, in.hidden, gradient.memory, gradient.memory});
    gradient = {gradient.memory};
  }

 private:
  Norm norm_;
  Embedding embedding_;
};

std::unique_ptr<Layer> cross_attention(const std::string& at, int64_t width, int64_t head_size) {
  const NormedLinear q{layer_norm(at + "encoder_attn_layer_norm", width),
                       Linear({{at + "encoder_attn.q_proj", width, width, true}})};
  const Linear kv(
      {{at + "encoder_attn.k_proj", width, width, false}, {at + "encoder_attn.v_proj", width, width, true}});
  return std::make_unique<CrossAttention>(q, kv, Linear({{at + "encoder_attn.out_proj", width, width, true}}),
                                          head_size);
}

}  // namespace

void build_whisper(const Settings& config, Model& model) {
  require_setting<std::string>(config, "activation_function", "gelu");
  require_setting(config, "scale_embedding", false);
  require_setting<int64_t>(config, "max_source_positions", 1500);
  const int64_t width = model.width = read_width(config, "d_model", ops::kMaxNormWidth);
  model.head_size = head_size_of(config, width, "encoder_attention_heads");
  require_setting(config, "decoder_attention_heads", width / model.head_size);
  model.positions = model.longest_sequence = read_count(config, "max_target_positions", 1 << 16, 448);
  model.frames = 1500;
  model.mel_bins = read_width(config, "num_mel_bins", 256);

  int block = 0;
  model.add(std::make_unique<Stem>(model), "stem", -1, Stream::Audio);
  for (int index = 0; index < read_count(config, "encoder_layers", kMaxBlocks); ++index, ++block) {
    const std::string at = fmt::format("model.encoder.layers.{}.", index);
    model.add(bart_self_attention(at, width, false, {model.head_size, false}),
              fmt::format("encoder attention {}", index), block, Stream::Audio);
    model.add(bart_mlp(at, width, read_width(config, "encoder_ffn_dim", kMaxInnerWidth), ops::Activation::Gelu),
              fmt::format("encoder mlp {}", index), block, Stream::Audio);
  }

  const std::string embeddings = "model.decoder.embed_tokens.weight";
  const Embedding embedding(embeddings, model.vocabulary, width,
                            {"model.decoder.embed_positions.weight", model.positions});
  model.add(std::make_unique<Bridge>(layer_norm("model.encoder.layer_norm", width), embedding), "bridge", -1,
            Stream::Text, true);
  for (int index = 0; index < read_count(config, "decoder_layers", kMaxBlocks); ++index, ++block) {
    const std::string at = fmt::format("model.decoder.layers.{}.", index);
    const auto add = [&](std::unique_ptr<Layer> layer, std::string_view part) {
      model.add(std::move(layer), fmt::format("decoder {} {}", part, index), block, Stream::Text, true);
    };
    add(bart_self_attention(at, width, false, {model.head_size}), "attention");
    add(cross_attention(at, width, model.head_size), "cross-attention");
    add(bart_mlp(at, width, read_width(config, "decoder_ffn_dim", kMaxInnerWidth), ops::Activation::Gelu), "mlp");
  }
  const bool tied = config.find<bool>("tie_word_embeddings").value_or(true);
  model.add(std::make_unique<Head>(layer_norm("model.decoder.layer_norm", width), tied ? embeddings : "proj_out.weight",
                                   model.vocabulary),
            "head");
}

}  // namespace floe

#include <cmath>
#include <numeric>

#include "tests/model/whole_model.h"
#include "tests/support/test_families.h"
#include "tests/support/test_program.h"

namespace floe::test {
namespace {

const AdapterConfig kDroppingLora{.rank = 4, .alpha = 8, .dropout = 0.25};
const AdapterConfig kDroppingDora{.kind = AdapterConfig::Kind::Dora, .rank = 4, .alpha = 8, .dropout = 0.25};
const AdapterConfig kDroppingAdaLora{.kind = AdapterConfig::Kind::AdaLora, .rank = 5, .alpha = 8, .dropout = 0.25};

// |M M' - I|, where M(i, k) is values[i * row_step + k * column_step].
double distance_from_orthogonal(const std::vector<float>& values, int64_t rank, int64_t row_step, int64_t column_step) {
  double squares = 0;
  for (int64_t i = 0; i < rank; ++i) {
    for (int64_t j = 0; j < rank; ++j) {
      double product = i == j ? -1 : 0;
      for (int64_t k = 0; k < std::ssize(values) / rank; ++k) {
        product += double{values[i * row_step + k * column_step]} * values[j * row_step + k * column_step];
      }
      squares += product * product;
    }
  }
  return std::sqrt(squares);
}

double penalty_of(const std::string& name, const HostTensor& matrix) {
  if (name.ends_with(".lora_A")) return distance_from_orthogonal(matrix.values, matrix.shape[0], matrix.shape[1], 1);
  if (name.ends_with(".lora_B")) return distance_from_orthogonal(matrix.values, matrix.shape[1], 1, matrix.shape[1]);
  return 0;
}

// Moves each tensor both ways along a random direction. The change that its gradient predicts is of the order of
// |gradient| * step, so that is the scale of the tolerance.
void check_gradients(const TempFolder& folder, const WholeModel::Choices& choices, const std::vector<int>& rows,
                     float penalty_weight = 0, float step = 4e-3F) {
  constexpr double kLossRounding = 4e-6;
  WholeModel model(folder.path(), choices);
  const NamedTensors first_state = model.state, first_norms = model.started();
  // DoRA takes its norms for constants, which is the same as magnitudes that move with them.
  const auto follow_norms = [&](const std::string& moved) {
    for (const auto& [name, norms] : model.started()) {
      if (!name.ends_with("magnitude_vector") || name == moved) continue;
      for (size_t i = 0; i < norms.values.size(); ++i) {
        model.state[name].values[i] = first_state.at(name).values[i] * norms.values[i] / first_norms.at(name).values[i];
      }
    }
  };
  for (const auto& entry : model.gradient(rows, penalty_weight)) {
    const std::string& name = entry.first;
    HostTensor& tensor = model.state.at(name);
    const std::vector<float> start = tensor.values, &gradient = entry.second.values;
    const std::vector<float> direction = normal_values(start.size(), subkey(start.size(), name), step);
    const auto objective = [&](float distance) {
      for (size_t i = 0; i < start.size(); ++i) tensor.values[i] = start[i] + distance * direction[i];
      follow_norms(name);
      const std::vector<double> losses = model.losses(rows);
      return std::accumulate(losses.begin(), losses.end(), penalty_weight * penalty_of(name, tensor));
    };
    const double measured = (objective(1) - objective(-1)) / 2;
    tensor.values = start;
    const double predicted = std::inner_product(gradient.begin(), gradient.end(), direction.begin(), 0.);
    const double size = std::sqrt(std::inner_product(gradient.begin(), gradient.end(), gradient.begin(), 0.));
    INFO(name, ": measured ", measured, ", predicted ", predicted, ", norm ", size);
    CHECK(size > 0);
    CHECK(std::abs(measured - predicted) < 0.01 * size * step + kLossRounding);
  }
}

std::vector<double> flattened(const NamedTensors& tensors) {
  std::vector<double> values;
  for (const auto& entry : tensors) values.insert(values.end(), entry.second.values.begin(), entry.second.values.end());
  return values;
}

}  // namespace

TEST_CASE("gradients: Llama's equal finite differences") {
  const TempFolder folder;
  write_tiny_llama(folder.path());
  SUBCASE("plain") { check_gradients(folder, {}, {7, 12}); }
  SUBCASE("dropout and recomputation") { check_gradients(folder, {kDroppingLora, Quant::Int8, true}, {7, 12}); }
  SUBCASE("DoRA") { check_gradients(folder, {kDroppingDora, Quant::Nf4, true}, {7, 12}); }
  SUBCASE("AdaLoRA and its penalty") { check_gradients(folder, {kDroppingAdaLora, Quant::None}, {7, 12}, 2); }
}

TEST_CASE("gradients: Qwen's equal finite differences") {
  const TempFolder folder;
  SUBCASE("biases") { write_tiny_llama(folder.path(), R"({"model_type": "qwen2"})"); }
  SUBCASE("norms on q and k") {
    write_tiny_llama(folder.path(), R"({"model_type": "qwen3", "tie_word_embeddings": true})");
  }
  check_gradients(folder, {kDroppingLora, Quant::Fp4, true}, {7, 12});
}

TEST_CASE("gradients: the other families' equal finite differences") {
  for (const auto& family : kTinyFamilies) {
    if (family.first == "t5") continue;  // ReLU has kinks
    CAPTURE(family.first);
    const TempFolder folder;
    write_tiny_family(folder.path(), family.second);
    check_gradients(folder, {kDroppingLora, Quant::None, true}, {7, 12}, 0, 2e-4F);
  }
}

TEST_CASE("gradients: OPT's equal finite differences") {
  const TempFolder folder;
  write_tiny_opt(folder.path());
  check_gradients(folder, {kDroppingLora, Quant::Int8, true}, {3}, 0, 2e-4F);  // short of ReLU's kinks
}

TEST_CASE("gradients: Whisper's equal finite differences") {
  const TempFolder folder;
  write_tiny_whisper(folder.path(), R"({"d_model": 32, "num_mel_bins": 8, "decoder_layers": 2})");
  SUBCASE("plain") { check_gradients(folder, {.quant = Quant::Int8}, {9}); }
  SUBCASE("DoRA, beside biases") { check_gradients(folder, {kDroppingDora, Quant::Int8}, {9}); }
  SUBCASE("AdaLoRA, dropout and recomputation") {
    check_gradients(folder, {kDroppingAdaLora, Quant::Int8, true}, {9}, 0.01F);
  }
  SUBCASE("dropout, and rows wide enough for the fused ops") {
    write_tiny_whisper(folder.path(), R"({"num_mel_bins": 8})");
    check_gradients(folder, {kDroppingLora, Quant::Int8}, {9});
  }
}

TEST_CASE("gradients: the 8-bit paths differ from fp32 by their rounding alone") {
  const TempFolder folder;
  SUBCASE("Llama") { write_tiny_llama(folder.path(), R"({"intermediate_size": 128})"); }
  SUBCASE("Whisper") {
    write_tiny_whisper(folder.path(), R"({"d_model": 32, "num_mel_bins": 8, "encoder_layers": 2})");
  }
  SUBCASE("Gemma") { write_tiny_llama(folder.path(), R"({"model_type": "gemma2", "intermediate_size": 128})"); }
  for (const AdapterConfig& adapter : {WholeModel::Choices{}.adapter, kDroppingLora, kDroppingDora}) {
    WholeModel exact(folder.path(), {adapter});
    const std::vector<double> losses = exact.losses({7, 12});
    const auto gradient = flattened(exact.gradient({7, 12}));
    for (const auto& [products, tolerance] : {std::pair{Products::Fp8, 0.3}, std::pair{Products::Int8, 0.1}}) {
      WholeModel rounded(folder.path(), {adapter, Quant::Nf4, true, products});
      CHECK(relative_distance(rounded.losses({7, 12}), losses) < tolerance / 10);
      const double distance = relative_distance(flattened(rounded.gradient({7, 12})), gradient);
      CHECK(distance < tolerance);
      CHECK(distance > 1e-3);
    }
  }
}

TEST_CASE("gradients: Whisper's first two blocks and its text stay out of FP8, but not out of int8") {
  const TempFolder folder;
  write_tiny_whisper(folder.path(), R"({"d_model": 32, "num_mel_bins": 8, "encoder_layers": 4})");
  std::set<std::string> of_audio{"model.decoder.layers.0.encoder_attn.k_proj"};
  for (const int block : {2, 3}) {
    for (const char* module : {"self_attn.q_proj", "self_attn.out_proj", "fc1", "fc2"})
      of_audio.insert(fmt::format("model.encoder.layers.{}.{}", block, module));
  }
  CHECK(WholeModel(folder.path(), {.products = Products::Fp8}).stacks_in_eight_bits() == of_audio);
  CHECK(WholeModel(folder.path(), {.products = Products::Int8}).stacks_in_eight_bits().size() == 4 * 4 + 7);
}

TEST_CASE("gradients: keeping weights expanded changes no bit") {
  const TempFolder folder;
  write_tiny_llama(folder.path());
  for (const Products products : {Products::ComputeType, Products::Fp8, Products::Int8}) {
    for (const AdapterConfig& adapter : {WholeModel::Choices{}.adapter, kDroppingLora}) {
      WholeModel each_time(folder.path(), {adapter, Quant::Nf4, false, products}),
          kept(folder.path(), {adapter, Quant::Nf4, false, products, true});
      for (const int length : {7, 12})
        CHECK(flattened(kept.gradient({length})) == flattened(each_time.gradient({length})));
    }
  }
}

TEST_CASE("gradients: holding a replay's expanded weights changes no bit") {
  const auto check = [](const TempFolder& folder, const AdapterConfig& adapter) {
    WholeModel each_time(folder.path(), {.adapter = adapter, .recompute = true}),
        held(folder.path(), {.adapter = adapter, .recompute = true, .hold = true});
    CHECK(flattened(held.gradient({7, 12})) == flattened(each_time.gradient({7, 12})));
  };
  for (const auto& family : kTinyFamilies) {
    CAPTURE(family.first);
    const TempFolder folder;
    write_tiny_family(folder.path(), family.second);
    check(folder, WholeModel::Choices{}.adapter);
  }
  const TempFolder whisper;
  write_tiny_whisper(whisper.path(), R"({"d_model": 32, "num_mel_bins": 8})");
  for (const AdapterConfig& adapter : {kDroppingLora, kDroppingDora}) check(whisper, adapter);
}

TEST_CASE("gradients: offloading changes no bit, whether copies are made at the first moment or the last") {
  const TempFolder folder;
  SUBCASE("an odd number of blocks") { write_tiny_llama(folder.path(), R"({"num_hidden_layers": 5})"); }
  SUBCASE("an even number") { write_tiny_llama(folder.path(), R"({"num_hidden_layers": 4})"); }
  SUBCASE("Whisper") {
    write_tiny_whisper(folder.path(), R"({"d_model": 32, "num_mel_bins": 8, "decoder_layers": 2})");
  }
  for (WholeModel::Choices choices :
       {WholeModel::Choices{}, {kDroppingDora, Quant::Int8, true}, {kDroppingLora, Quant::Nf4, true, Products::Int8}}) {
    WholeModel resident(folder.path(), choices);
    const auto expected = flattened(resident.gradient({7, 12}));
    const std::vector<double> losses = resident.losses({9});
    CHECK(resident.moved_bytes() == 0);
    choices.offload = true;
    for (const CopyTiming copies : {CopyTiming::Early, CopyTiming::Late}) {
      choices.copies = copies;
      WholeModel offloaded(folder.path(), choices);
      for (int pass = 0; pass < 2; ++pass) {
        const int64_t moved_before = offloaded.moved_bytes();
        CHECK(flattened(offloaded.gradient({7, 12})) == expected);
        CHECK(offloaded.losses({9}) == losses);
        CHECK(offloaded.moved_bytes() > moved_before);
      }
    }
  }
}

TEST_CASE("gradients: an MLP in chunks of rows gives the same, with dropout too") {
  const TempFolder folder;
  SUBCASE("Llama") { write_tiny_llama(folder.path()); }
  SUBCASE("Whisper") { write_tiny_whisper(folder.path(), R"({"d_model": 32, "num_mel_bins": 8})"); }
  for (const AdapterConfig& adapter : {WholeModel::Choices{}.adapter, kDroppingLora, kDroppingDora}) {
    WholeModel whole(folder.path(), {adapter, Quant::Nf4, true});
    WholeModel chunked(folder.path(), {.adapter = adapter, .recompute = true, .offload = true, .chunk_rows = 8});
    CHECK(relative_distance(chunked.losses({7, 12}), whole.losses({7, 12})) < 1e-6);
    const double distance = relative_distance(flattened(chunked.gradient({7, 12})), flattened(whole.gradient({7, 12})));
    CHECK(distance < 1e-5);
    CHECK(distance > 0);  // the sums were taken in another order
  }
}

TEST_CASE("gradients: each family's are the same with its MLPs and experts in chunks of rows") {
  for (const auto& family : kTinyFamilies) {
    CAPTURE(family.first);
    const TempFolder folder;
    write_tiny_family(folder.path(), family.second);
    WholeModel whole(folder.path(), {});
    WholeModel chunked(folder.path(), {.recompute = true, .offload = true, .chunk_rows = 8});
    CHECK(relative_distance(chunked.losses({7, 12}), whole.losses({7, 12})) < 1e-6);
    CHECK(relative_distance(flattened(chunked.gradient({7, 12})), flattened(whole.gradient({7, 12}))) < 1e-4);
  }
}

TEST_CASE("a row's loss does not depend on its batch mates, with dropout too") {
  const TempFolder folder;
  SUBCASE("Llama") { write_tiny_llama(folder.path()); }
  SUBCASE("Whisper") { write_tiny_whisper(folder.path(), R"({"d_model": 32, "num_mel_bins": 128})"); }
  WholeModel model(folder.path(), {kDroppingLora});
  std::vector<double> apart = model.losses({12});
  for (const double loss : model.losses({7})) apart.push_back(loss);
  CHECK(relative_distance(model.losses({12, 7}), apart) < 1e-6);
  CHECK(relative_distance(WholeModel(folder.path(), {}).losses({12, 7}), apart) > 1e-4);
}

}  // namespace floe::test

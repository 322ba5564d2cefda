// Trials of the ops that work on rows, and of the optimiser.

#include <array>

#include "kernels/trials/op_trials.h"

namespace floe {
namespace {

void try_copies(const AddTrial& add) {
  add({"copying, gathering and unfolding", ""}, [](OpRig& rig) {
    const Tensor table = rig.random(37, 72, 1, 8), copy = rig.blank(37, 72), wide = rig.floats(37, 72);
    rig.backend.run(ops::Copy{table, copy});
    rig.backend.run(ops::Copy{table, wide});
    rig.backend.run(ops::ScatterRows{rig.random(3, 72), rig.integers({36, 0, 5}), copy});
    const Tensor gathered = rig.blank(101, 72, 16);
    rig.backend.run(ops::GatherRows{table, rig.integers_below(101, 37, -3), gathered});
    rig.backend.run(ops::GatherRows{table, rig.integers_below(101, 37, -3), gathered, true, rig.floats(1, 101)});
    rig.backend.run(ops::Zero{gathered.columns(8, 16)});
    const Tensor noise = rig.blank(5, 40);
    rig.backend.run(ops::RandomNormal{noise, 7, 0.5F});
    rig.backend.run(ops::Scale{table, copy, 0.5F, copy, rig.floats(1, 1)});
    rig.backend.run(ops::Scale{.x = wide, .out = wide, .factor = 3, .soft_cap = 2});
    for (const Tensor& output : {copy, wide, gathered, noise}) rig.keep(output);
    for (const int64_t step : {1, 2}) {
      const Tensor windows = rig.blank(42 / step, 240);
      rig.backend.run(ops::Unfold{rig.random(42, 80), 14, step, windows});
      rig.keep(windows);
    }
  });
}

void try_token_rows(const AddTrial& add) {
  add({"token rows", ""}, [](OpRig& rig) {
    const Tensor tokens = rig.integers({5, 0, 71, 9, 2, -1, -1, -1}), matches = rig.blank(301, 8),
                 picked = rig.blank(33, 8);
    const Tensor wide = rig.random(33, 72, 1, 8), logits = rig.floats(33, 72);
    rig.backend.run(ops::MatchTokens{rig.integers_below(301, 10), tokens, matches});
    rig.backend.run(ops::PickColumns{wide, tokens, picked});
    for (const Tensor& onto : {wide, logits}) rig.backend.run(ops::AddColumns{rig.random(33, 8), tokens, onto});
    for (const Tensor& output : {matches, picked, wide, logits}) rig.keep(output);
  });
}

void try_norms(const AddTrial& add) {
  for (const int64_t width : {72, 128, 1280, 4096, 8200}) {
    for (const bool centred : {false, true}) {
      add({"norms", fmt::format("{} wide{}", width, centred ? ", centred" : "")}, [=](OpRig& rig) {
        const int64_t cols = width == 128 ? 3 * width : width;
        const ops::NormWeights weights{rig.random(1, width), centred ? rig.random(1, width) : Tensor{}, 1e-5F,
                                       centred ? 0.F : 1.F};
        const Tensor x = rig.random(13, cols, 2), out = rig.blank(13, cols, 16), d_out = rig.random(13, cols);
        const Tensor d_x = rig.random(13, cols, 1, 8), in_place = rig.random(13, cols);
        rig.backend.run(ops::Norm{weights, x, out});
        rig.backend.run(ops::Norm{weights, d_out, out, {}, out});
        rig.backend.run(ops::NormBackward{weights, x, d_out, d_x, true, d_out});
        rig.backend.run(ops::NormBackward{weights, x, in_place, in_place});
        rig.backend.run(ops::NormBackward{weights, x, rig.random(13, cols), x});
        for (const Tensor& output : {out, d_x, d_out, in_place, x}) rig.keep(output);
      });
    }
  }
  add({"norms", "of many rows"}, [](OpRig& rig) {
    for (const int64_t width : {384, 1280}) {
      const Tensor out = rig.blank(1027, width, 8);
      rig.backend.run(ops::Norm{{rig.random(1, width), rig.random(1, width), 1e-5F}, rig.random(1027, width, 2), out});
      rig.keep(out);
    }
  });
}

void try_elementwise(const AddTrial& add) {
  add({"RoPE, activations and the loss", ""}, [](OpRig& rig) {
    for (const int64_t half : {32, 64, 20, 160}) {
      const Tensor x = rig.random(19, 80 * half, 1, 8);
      rig.backend.run(ops::Rope{x, rig.integers_below(19, 100001), rig.floats(1, half, 0.3F, true)});
      rig.keep(x);
    }
    for (const int64_t pairs : {24, 30, 256}) {
      const Tensor x = rig.random(19, 1024);
      rig.backend.run(ops::Rope{x, rig.integers_below(19, 300), rig.floats(1, pairs, 0.3F, true),
                                pairs < 256 ? 64 : 512, pairs == 24, 1.2F, 0.3F, 100, rig.floats(1, pairs, 0.1F, true),
                                rig.integers_below(19, 200)});
      rig.keep(x);
    }
    // After a norm of each head, whole or in part, or of all heads together.
    for (const auto& [pairs, head_size, group] :
         {std::array{32, 64, 64}, {64, 128, 128}, {256, 512, 512}, {32, 256, 256}, {48, 96, 96}, {32, 64, 35 * 64}}) {
      const Tensor x = rig.blank(19, 35 * head_size, 8);
      rig.backend.run(ops::Rope{.x = x,
                                .positions = rig.integers_below(19, 300),
                                .frequencies = rig.floats(1, pairs, 0.3F, true),
                                .head_size = head_size,
                                .norm = {{rig.random(1, group), {}, 1e-2F, 1}, rig.random(19, x.cols, 3, 16), x}});
      rig.keep(x);
    }
    for (const auto kind :
         {ops::Activation::SwiGlu, ops::Activation::GeGlu, ops::Activation::Gelu, ops::Activation::Relu}) {
      const Tensor x = rig.random(23, is_gated(kind) ? 656 : 328, 3, 8);
      const Tensor out = rig.blank(23, 328, 8), d_out = rig.random(23, 328);
      rig.backend.run(ops::Activate{kind, x, out});
      rig.backend.run(ops::ActivateBackward{kind, x, d_out, true});
      for (const Tensor& output : {out, x, d_out}) rig.keep(output);
    }
    for (const int32_t vocabulary : {515, 51865, 777}) {
      const Tensor logits = rig.random(7, round_up(vocabulary, 64), 3), losses = rig.floats(1, 7);
      rig.backend.run(ops::CrossEntropy{logits, vocabulary, rig.integers_below(7, vocabulary), losses, true,
                                        vocabulary == 777 ? 4.F : 0.F});
      rig.keep(logits);
      rig.keep(losses);
    }
  });
  // Rounded to 16 bits, the values tie in some rows. The slack is too small for a miss by one column.
  add({"the likeliest token", "", 1e-5}, [](OpRig& rig) {
    for (const int64_t vocabulary : {3, 515, 51865}) {
      const ops::FindLargest op{rig.floats(40, round_up(vocabulary, 64)).columns(0, vocabulary), rig.floats(1, 40)};
      rig.backend.run(op);
      rig.keep(op.columns);
    }
  });
}

void try_optimizer(const AddTrial& add) {
  add({"the optimiser and AdaLoRA", ""}, [](OpRig& rig) {
    constexpr int64_t kCount = 20008;
    const ops::AdamW step{rig.floats(1, kCount, 0.1F),
                          rig.floats(1, kCount),
                          rig.floats(1, kCount),
                          rig.floats(1, kCount, 1, true),
                          rig.blank(1, kCount),
                          0.5F,
                          0.1F,
                          0.2F,
                          0.3F,
                          0.01F,
                          rig.floats(1, kCount, 1, true),
                          rig.floats(1, kCount, 1, true),
                          0.85F,
                          0.8F};
    const ops::AdaLoraModules modules{rig.integers({0, 1152, 6400, 72, 328, 6416, 11664, 12816, 328, 72}, 5), 12};
    const Tensor total = rig.floats(1, 1), scores = rig.floats(2, 12);
    rig.backend.run(ops::AdaLoraGradient{modules, step.parameters, step.gradients, 3});
    rig.keep(step.gradients);
    rig.backend.run(ops::Sum{step.gradients, true, total, rig.floats(1, ops::Sum::kPartials)});
    rig.backend.run(step);
    rig.backend.run(ops::AdaLoraScores{modules, step.importance, step.uncertainty, scores});
    rig.backend.run(ops::GateAdaLora{modules, step.parameters, step.working, rig.floats(2, 12)});
    for (const Tensor& output : {total, scores, step.parameters, step.gradients, step.momentum, step.variance,
                                 step.working, step.importance, step.uncertainty}) {
      rig.keep(output);
    }
  });
}

}  // namespace

void add_row_trials(const AddTrial& add) {
  try_copies(add);
  try_token_rows(add);
  try_norms(add);
  try_elementwise(add);
  try_optimizer(add);
}

}  // namespace floe

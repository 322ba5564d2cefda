// Trials of the frozen weights' and the adapters' products.

#include <array>

#include "kernels/trials/op_trials.h"

namespace floe {
namespace {

void try_quantising(const AddTrial& add) {
  for (const QuantFormat& format : kTriedFormats) {
    add({"quantising and dequantising", std::string(name_of(format.quant))}, [=](OpRig& rig) {
      const std::array stack{rig.quantised(format, 264, 200), rig.quantised(format, 24, 200),
                             rig.quantised({Quant::Int8}, 40, 200)};
      const Tensor beside = rig.blank(328, 216, 8), below = rig.blank(344, 200);
      rig.backend.run(ops::Dequantize{stack, {beside, rig.adapters(8, {{0, 264}, {288, 40}})}});
      rig.backend.run(ops::Dequantize{stack, {below, rig.adapters(8, {{0, 200}, {0, 200}}), true}});
      rig.keep(beside);
      rig.keep(below);
    });
  }
}

void try_products(const AddTrial& add) {
  add({"products", ""}, [](OpRig& rig) {
    for (const int64_t rows : {1, 77, 333}) {
      const Tensor x = rig.random(rows, 136, 1, 8), out = rig.blank(rows, 200, 8), back = rig.random(rows, 72);
      rig.backend.run(ops::Matmul{x, rig.random(200, 136), out, false, rig.random(1, 200), rig.random(rows, 200)});
      const Tensor logits = rig.floats(rows, 64), w = rig.random(136, 72);
      rig.backend.run(ops::Matmul{x, rig.random(64, 136), logits});
      rig.backend.run(ops::Matmul{x, w, back, true, {}, back});
      for (const Tensor& output : {out, back, logits}) rig.keep(output);
    }
    const Tensor x = rig.random(300, 256), w = rig.random(512, 256), out = rig.blank(300, 512);
    for (int call = 0; call < 70; ++call) {  // long enough to try every candidate
      rig.backend.run(ops::Matmul{x, w, out});
      if (call >= 32 && call < 40) rig.keep(out);
    }
    rig.keep(out);
  });
  add({"products", "in a deep tile for each of an H100's multiprocessors"}, [](OpRig& rig) {
    constexpr int64_t kRows = 2390, kWidth = 2808;
    const Tensor x = rig.random(kRows, kWidth), w = rig.random(kWidth, kWidth, 0.02F);
    const Tensor out = rig.blank(kRows, kWidth), sum = rig.random(kRows, kWidth);
    rig.backend.run(ops::Matmul{x, w, out});
    rig.backend.run(ops::Matmul{x, w, sum, true, {}, sum});
    rig.keep(out);
    rig.keep(sum);
  });
}

void try_quantised_products(const AddTrial& add) {
  for (const QuantFormat& format : kTriedFormats) {
    add({"products from quantised weights", std::string(name_of(format.quant))}, [=](OpRig& rig) {
      for (const auto& [rows, depth] : {std::pair{1, 1152}, {7, 1152}, {19, 384}, {32, 1152}, {69, 384}}) {
        const std::array stack{rig.quantised(format, 72, depth), rig.quantised(format, 24, depth),
                               rig.quantised({Quant::None}, 8, depth)};
        const Tensor out = rig.blank(rows, 104);
        ops::QuantMatmul op{rig.random(rows, depth, 1, 8), stack, out, rig.random(1, 104), rig.random(rows, 104)};
        if (rows > 1) {
          op.a = rig.random(144, depth, 0.1F);
          op.b = rig.adapters(72, {{0, 72}, {96, 8}});
          op.scale = 0.7F;
        }
        op.workspace = op.take_workspace(rig.arena);
        rig.backend.run(op);
        rig.keep(out);
      }
    });
  }
  for (const QuantFormat& format : kTriedFormats) {
    if (!format.four_bit()) continue;
    add({"products from quantised weights", fmt::format("{}, by whole rows", name_of(format.quant))}, [=](OpRig& rig) {
      for (const auto& [rows, depth, tall] : {std::tuple{1, 4352, 2144}, {2, 256, 4400}, {8, 768, 48}, {35, 512, 96}}) {
        const std::array stack{rig.quantised(format, 80, depth), rig.quantised(format, tall, depth),
                               rig.quantised(format, 16, depth)};
        for (const int64_t rank : {0, 8, 40}) {
          ops::QuantMatmul op{rig.random(rows, depth, 1, 8), stack, rig.blank(rows, tall + 96, 8)};
          if (rank > 0) {
            op.bias = rig.random(1, op.out.cols);
            op.addend = rig.random(rows, op.out.cols);
            op.a = rig.random(2 * rank, depth, 0.1F);
            op.b = rig.adapters(rank, {{0, 80}, {tall + 80, 16}});
            op.scale = 0.7F;
          }
          op.workspace = op.take_workspace(rig.arena);
          rig.backend.run(op);
          rig.keep(op.out);
        }
      }
    });
  }
  for (const Quant quant : {Quant::Int8, Quant::Nf4}) {
    add({"products from quantised weights", fmt::format("{}, in long chunks", name_of(quant))}, [=](OpRig& rig) {
      const QuantMatrix matrix = rig.quantised({quant, quant == Quant::Nf4}, 520, 14'464);
      const std::array stack{matrix, matrix, matrix};
      for (const int64_t rows : {3, 30}) {
        ops::QuantMatmul op{rig.random(rows, matrix.cols), stack, rig.blank(rows, 3 * matrix.rows)};
        op.workspace = op.take_workspace(rig.arena);
        rig.backend.run(op);
        rig.keep(op.out);
      }
    });
  }
  // So many rows make the whole depth one chunk, which no GPU has the shared memory for at once.
  add({"products from quantised weights", "in several stretches"}, [](OpRig& rig) {
    const QuantMatrix tall = rig.quantised({Quant::Int8}, 8328, 1664);
    const std::array stack{rig.quantised({Quant::Nf4, true}, 264, tall.cols), tall, tall};
    for (const int64_t rows : {2, 9}) {
      ops::QuantMatmul op{rig.random(rows, tall.cols), stack, rig.blank(rows, 264 + 2 * tall.rows)};
      op.workspace = op.take_workspace(rig.arena);
      FLOE_CHECK(op.tiling().chunks == 1);
      rig.backend.run(op);
      rig.keep(op.out.columns(0, 264));
      rig.keep(op.out.columns(264, 2 * tall.rows));
    }
  });
}

void try_adapter_products(const AddTrial& add) {
  for (const int64_t rank : {8, 16, 24, 48, 72}) {
    for (const int64_t rows : {5, 643}) {
      add({"adapter products", fmt::format("rank {}, {} rows", rank, rows)}, [=](OpRig& rig) {
        const Tensor x = rig.random(rows, 1416, 1, 8);
        for (const int mode : {0, 1, 2, 3, 4}) {  // projection and gradient, without and with dropout; then both
          const bool projects = mode % 2 == 0, accumulates = mode % 2 == 1 || mode == 4;
          const auto adapters =
              mode == 4 ? rig.adapters(rank, {{0, 1144}, {1280, 136}}) : rig.adapters(rank, {{0, 1416}, {0, 1416}});
          ops::Project op{x, adapters, rig.dropout(mode / 2 == 1, rows), 0.7F};
          if (accumulates) op.coefficients = rig.random(rows, 2 * rank);
          if (projects) {
            op.projected = rig.blank(rows, 2 * rank, 8);
            op.kept = rig.blank(rows, 2 * rank);
          }
          if (mode == 0) op.fold = {rig.random(328, 200 + 2 * rank, 1, 8), rig.adapters(rank, {{0, 264}, {288, 40}})};
          if (mode == 4) op.fold = {rig.random(40 + 2 * rank, 1416), rig.adapters(2 * rank, {{0, 1416}}), true};
          op.workspace = rig.arena.take(DType::F32, 1, op.tiling().workspace);
          rig.backend.run(op);
          for (const Tensor& output :
               {op.projected, op.kept, op.fold.out, adapters[0].gradient, adapters[1].gradient}) {
            if (output) rig.keep(output);
          }
        }
        const Tensor coefficients = rig.random(rows, 2 * rank, 1, 8), fresh = rig.blank(rows, 328, 8),
                     sum = rig.random(rows, 328);
        rig.backend.run(ops::Expand{coefficients, rig.adapters(rank, {{0, 72}, {136, 192}}), {}, fresh});
        rig.backend.run(ops::Expand{coefficients, rig.adapters(rank, {{0, 328}, {0, 328}}), rig.dropout(true, rows),
                                    sum, sum, rig.random(rows, 328, 1, 8)});
        rig.keep(fresh);
        rig.keep(sum);
      });
    }
  }
}

void try_fused_swiglu(const AddTrial& add) {
  for (const int64_t rank : {8, 16}) {
    for (const int64_t rows : {5, 1643}) {
      add({"SwiGLU with its adapters", fmt::format("rank {}, {} rows", rank, rows)}, [=](OpRig& rig) {
        constexpr int64_t kInner = 808;
        const ops::Activation kind = (rank == 8) == (rows == 5) ? ops::Activation::SwiGlu : ops::Activation::GeGlu;
        const Tensor raised = rig.random(rows, 2 * kInner, 1, 8), activated = rig.blank(rows, kInner, 8);
        const auto ready = [&](ops::Project op) {
          op.workspace = rig.arena.take(DType::F32, 1, op.strip_tiling().workspace);
          return op;
        };
        const ops::Project forward = ready(
            {activated, rig.adapters(rank, {{0, kInner}}), {}, 0.7F, rig.blank(rows, rank, 8), rig.blank(rows, rank)});
        rig.backend.run(ops::AdaptedSwiGlu{{kind, raised, activated}, forward});
        const Tensor d_out = rig.random(rows, kInner);
        const ops::Project down =
            ready({.x = d_out, .adapters = forward.adapters, .coefficients = rig.random(rows, rank, 1, 8)});
        const ops::Project up = ready({raised,
                                       rig.adapters(rank, {{0, kInner}, {kInner, kInner}}),
                                       {},
                                       0.7F,
                                       rig.blank(rows, 2 * rank, 8),
                                       {},
                                       rig.random(rows, 2 * rank)});
        rig.backend.run(ops::AdaptedSwiGluBackward{{kind, raised, d_out, true}, down, up});
        for (const Tensor& output : {activated, forward.projected, forward.kept, raised, down.adapters[0].gradient,
                                     up.projected, up.adapters[0].gradient, up.adapters[1].gradient}) {
          rig.keep(output);
        }
      });
    }
  }
}

void try_magnitudes(const AddTrial& add) {
  for (const QuantFormat& format : kTriedFormats) {
    add({"DoRA's norms", std::string(name_of(format.quant))}, [=](OpRig& rig) {
      ops::MagnitudeGain op{rig.quantised(format, 72, 2184), rig.random(24, 2184, 0.1F), rig.random(24, 72, 0.1F), 1.5F,
                            rig.floats(1, 72, 9, true),      rig.floats(1, 72),          rig.blank(1, 72)};
      const Tensor gradient = rig.floats(1, 72);
      rig.backend.run(op);
      rig.backend.run(ops::MagnitudeGradient{gradient, op.norms});
      for (const Tensor& output : {op.norms, op.gain, gradient}) rig.keep(output);
      op.start = true;
      rig.backend.run(op);
      rig.keep(op.magnitudes);
    });
  }
  add({"DoRA's scaling", ""}, [](OpRig& rig) {
    for (const int64_t rows : {3, 1111}) {
      const Tensor x = rig.random(rows, 584, 1, 8), gain = rig.random(1, 584, 0.3F), d_gain = rig.floats(1, 584);
      const Tensor sum = rig.random(rows, 584), copy = rig.blank(rows, 584, 8);
      rig.backend.run(ops::ScaleColumns{x, gain, rig.random(1, 584), sum, sum});
      rig.backend.run(ops::ScaleColumns{.x = x, .out = copy});
      rig.backend.run(ops::ScaleColumnsBackward{x, rig.random(rows, 584, 1, 16), gain, d_gain,
                                                rig.floats(ops::ScaleColumnsBackward::kPartials, 584)});
      for (const Tensor& output : {sum, copy, x, d_gain}) rig.keep(output);
    }
  });
}

}  // namespace

void add_product_trials(const AddTrial& add) {
  try_quantising(add);
  try_products(add);
  try_quantised_products(add);
  try_adapter_products(add);
  try_fused_swiglu(add);
  try_magnitudes(add);
}

}  // namespace floe

// Trials of 8-bit codes and their products.

#include "kernels/trials/op_trials.h"

namespace floe {
namespace {

// The same codes on every back end, none of them E4M3's NaN.
ops::CodedRows random_codes(OpRig& rig, DType type, int64_t rows, int64_t cols) {
  const Tensor codes = ops::CodedRows::take_codes(rig.arena, type, rows, cols);
  std::vector<uint8_t> bytes(codes.size());
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = subkey(rows, i) & (type == DType::I8 ? 0xff : 0xdf);
  rig.backend.upload(bytes.data(), codes);
  return {codes, rig.floats(1, rows, type == DType::I8 ? 4e-3F : 0.04F, true)};
}

void keep_product(OpRig& rig, ops::CodedMatmul op) {
  op.sums = rig.arena.take(DType::I32, op.workspace_rows(), op.update.out.cols);
  rig.backend.run(op);
  rig.keep(op.update.out);
  if (op.largest) rig.keep(op.largest);
}

void try_coding(const AddTrial& add, DType type, const std::string& name) {
  for (const int64_t cols : {24, 1416, 4096, 9000, 26'008}) {
    add({name + " codes of rows", fmt::format("{} columns", cols), kCodingSlack, type}, [=](OpRig& rig) {
      const ops::CodedRows coded = room_for_codes(rig, type, 37, cols);
      rig.backend.run(ops::CodeRows{rig.random(37, cols, 1, 8), coded});
      keep_codes(rig, coded);
    });
  }
  for (const QuantFormat& format : kTriedFormats) {
    add({name + " codes of weights", std::string(name_of(format.quant)), kCodingSlack, type}, [=](OpRig& rig) {
      const std::array stack{rig.quantised(format, 264, 328), rig.quantised(format, 24, 328),
                             rig.quantised({Quant::Int8}, 168, 328)};
      for (const bool transposed : {false, true}) {
        const ops::CodedRows coded = room_for_codes(rig, type, transposed ? 328 : 456, transposed ? 456 : 328);
        for (const bool measure : {true, false}) rig.backend.run(ops::CodeWeights{stack, coded, transposed, measure});
        keep_codes(rig, coded);
      }
    });
  }
}

void try_coded_results(const AddTrial& add, DType type, const std::string& name) {
  for (const int64_t cols : {200, 5128}) {
    add({name + " codes of norms and activations", fmt::format("{} columns", cols), kCodingSlack, type},
        [=](OpRig& rig) {
          for (const bool only : {false, true}) {
            const Tensor x = rig.random(21, cols, 1, 8), out = rig.blank(21, cols, 8), d_out = rig.random(21, cols);
            const ops::AlsoCoded coded{room_for_codes(rig, type, 21, cols), only};
            const ops::Activation kind = only ? ops::Activation::Gelu : ops::Activation::Relu;
            const auto run_and_keep = [&](const ops::Op& op, const Tensor& result) {
              rig.backend.run(op);
              keep_codes(rig, coded);
              if (!only) rig.keep(result);
            };
            run_and_keep(ops::Norm{{rig.random(1, cols), only ? rig.random(1, cols) : Tensor{}, 1e-5F}, x, out, coded},
                         out);
            run_and_keep(ops::Activate{kind, x, out, coded}, out);
            run_and_keep(ops::ActivateBackward{kind, x, d_out, !only, coded}, x);
            rig.keep(d_out);
          }
        });
  }
}

void try_coded_swiglu(const AddTrial& add) {
  add({"FP8 codes of SwiGLU", "", kCodingSlack, DType::E4M3}, [](OpRig& rig) {
    constexpr int64_t kRows = 333, kInner = 832;
    const Tensor x = rig.random(kRows, 2 * kInner, 1, 8), out = rig.blank(kRows, kInner),
                 d_out = rig.random(kRows, kInner);
    const auto bounds_from = [&](float least) {
      std::vector<float> bounds(kRows);
      for (size_t row = 0; row < bounds.size(); ++row) bounds[row] = least + static_cast<float>(row % 11);
      const Tensor tensor = rig.floats(1, kRows);
      rig.backend.upload(bounds.data(), tensor);
      return tensor;
    };
    const auto ready = [&](ops::Project op) {
      op.workspace = rig.arena.take(DType::F32, 1, op.strip_tiling().workspace);
      return op;
    };
    const ops::AlsoCoded coded{room_for_codes(rig, DType::E4M3, kRows, kInner), true},
        coded_gradient{room_for_codes(rig, DType::E4M3, kRows, 2 * kInner), true};
    const ops::Project forward = ready({out, rig.adapters(16, {{0, kInner}}), {}, 1, rig.blank(kRows, 16)});
    const ops::Project up = ready(
        {x, rig.adapters(16, {{0, kInner}, {kInner, kInner}}), {}, 1, rig.blank(kRows, 32), {}, rig.random(kRows, 32)});
    rig.backend.run(ops::AdaptedSwiGlu{{ops::Activation::SwiGlu, x, out, coded}, forward, bounds_from(5)});
    rig.backend.run(ops::AdaptedSwiGluBackward{
        {ops::Activation::SwiGlu, x, d_out, true, coded_gradient},
        ready({.x = d_out, .adapters = forward.adapters, .coefficients = rig.random(kRows, 16)}),
        up,
        bounds_from(5),
        bounds_from(6)});
    keep_codes(rig, coded);
    keep_codes(rig, coded_gradient);
    rig.keep(forward.projected);
    rig.keep(up.projected);
  });
}

void try_coded_products(const AddTrial& add, DType type, const std::string& name) {
  for (const int64_t rank : {8, 24, 72}) {
    for (const int64_t rows : {5, rank == 8 ? 643 : rank == 24 ? 1443 : 3403}) {  // each width of an H100's tiles
      add({name + " products", fmt::format("rank {}, {} rows", rank, rows), 1, type}, [=](OpRig& rig) {
        const ops::CodedRows x = random_codes(rig, type, rows, 576), w = random_codes(rig, type, 840, 576);
        const Tensor coefficients = rig.random(rows, 2 * rank, 1, 8), sum = rig.random(rows, 840);
        keep_product(rig, {x,
                           w,
                           rig.random(1, 840),
                           {coefficients, rig.adapters(rank, {{0, 72}, {520, 320}}), {}, rig.blank(rows, 840, 8)},
                           rig.floats(1, rows, 0)});
        keep_product(
            rig,
            {x, w, {}, {coefficients, rig.adapters(rank, {{0, 840}, {0, 840}}), rig.dropout(true, rows), sum, sum}});
      });
    }
  }
  for (const int64_t cols : {2408, 4104}) {
    add({name + " products", fmt::format("several tiles for each block, {} columns", cols), 1, type}, [=](OpRig& rig) {
      constexpr int64_t kRows = 2400;
      const Tensor sum = rig.random(kRows, cols);
      keep_product(rig, {random_codes(rig, type, kRows, 128),
                         random_codes(rig, type, cols, 128),
                         {},
                         {rig.random(kRows, 16), rig.adapters(16, {{1024, 1280}}), {}, sum, sum}});
    });
  }
}

}  // namespace

ops::CodedRows room_for_codes(OpRig& rig, DType type, int64_t rows, int64_t cols) {
  return {ops::CodedRows::take_codes(rig.arena, type, rows, cols), rig.floats(1, rows, 0)};
}

void keep_codes(OpRig& rig, const ops::CodedRows& coded) {
  const Tensor& codes = coded.codes;
  keep_product(rig, {coded, random_codes(rig, codes.dtype, 40, codes.cols), {}, {.out = rig.blank(codes.rows, 40)}});
  rig.keep(coded.scales);
}

void add_eight_bit_trials(const AddTrial& add) {
  for (const auto& [type, name] : {std::pair{DType::I8, "int8"}, std::pair{DType::E4M3, "FP8"}}) {
    try_coding(add, type, name);
    try_coded_results(add, type, name);
    try_coded_products(add, type, name);
  }
  try_coded_swiglu(add);
}

}  // namespace floe

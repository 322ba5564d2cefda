// Trials of the fused ops on either side of a frozen product.

#include "kernels/trials/op_trials.h"

namespace floe {
namespace {

enum class NormKind : uint8_t { None, Rms, Layer };

// Adapters that each read the whole row.
struct InputShape {
  int64_t rows, cols, adapters, rank;
  bool masked;
  NormKind norm;

  std::string name() const {
    return fmt::format("{} x {}, {} of rank {}{}", rows, cols, adapters, rank, masked ? ", masked" : "");
  }
  ops::Project project(OpRig& rig, const Tensor& x) const {
    return {x, rig.adapters(rank, {static_cast<size_t>(adapters), {0, cols}}), rig.dropout(masked, rows), 0.7F};
  }
  ops::NormWeights weights(OpRig& rig) const {
    return {rig.random(1, cols), norm == NormKind::Layer ? rig.random(1, cols) : Tensor{}, 1e-5F, 0.5F};
  }
};

template <class Op>
void run_fused(OpRig& rig, Op op) {
  op.project.workspace = rig.arena.take(DType::F32, 1, std::max(op.tiling().workspace, op.project.tiling().workspace));
  rig.backend.run(op);
}

void run_ready(OpRig& rig, ops::ReadyOperand op, std::optional<DType> codes) {
  const int64_t rows = op.project.x.rows, slots = op.project.adapters.slots();
  op.project.projected = rig.blank(rows, slots, 8);
  op.project.kept = rig.blank(rows, slots);
  if (codes) op.coded = {room_for_codes(rig, *codes, rows, op.project.x.cols)};
  run_fused(rig, op);
  rig.keep(op.project.projected);
  rig.keep(op.project.kept);
  codes ? keep_codes(rig, op.coded) : rig.keep(op.project.x);
}

void try_inputs(const AddTrial& add, const OpTrial::Terms& terms) {
  for (const InputShape& shape : {InputShape{5, 64, 1, 8, false, NormKind::Layer},
                                  {443, 4096, 1, 48, false, NormKind::Rms},
                                  {601, 1280, 2, 32, true, NormKind::Layer},
                                  {17'403, 128, 2, 8, true, NormKind::Layer},  // several steps for each warp
                                  {77, 1472, 3, 8, true, NormKind::None},
                                  {37, 5120, 1, 64, false, NormKind::Rms},
                                  {333, 576, 1, 24, false, NormKind::None}}) {
    if (!terms.codes && shape.norm == NormKind::None && shape.adapters == 1) continue;  // a Project alone
    add({terms.kind, "input " + shape.name(), terms.slack, terms.codes}, [=](OpRig& rig) {
      const Tensor x = rig.random(shape.rows, shape.cols, 1, 8, 0.5F), normed = rig.blank(shape.rows, shape.cols, 8);
      ops::ReadyOperand op{.project = shape.project(rig, shape.norm == NormKind::None ? x : normed)};
      if (shape.norm != NormKind::None) op.norm = {shape.weights(rig), x, normed};
      run_ready(rig, op, terms.codes);
    });
  }
}

void try_output_gradients(const AddTrial& add, const OpTrial::Terms& terms) {
  struct Shape {
    int64_t rows, cols, rank;
    std::vector<std::pair<int64_t, int64_t>> ranges;
  };
  for (const Shape& shape : {Shape{5, 64, 8, {{0, 64}}},
                             {301, 12'288, 16, {{0, 4096}, {4096, 4096}, {8192, 4096}}},
                             {1843, 3840, 32, {{0, 1280}, {2560, 1280}}},
                             {99, 1472, 24, {{64, 200}, {1024, 448}}},
                             {99, 1472, 8, {{128, 200}, {384, 640}, {1024, 448}}}}) {
    if (!terms.codes && shape.ranges.size() == 1) continue;
    const std::string detail = fmt::format("output's gradient {} x {}, rank {}", shape.rows, shape.cols, shape.rank);
    add({terms.kind, detail, terms.slack, terms.codes}, [=](OpRig& rig) {
      ops::Project project{rig.random(shape.rows, shape.cols, 1, 8), rig.adapters(shape.rank, shape.ranges), {}, 0.7F};
      project.coefficients = rig.random(shape.rows, project.adapters.slots(), 1, 8);
      run_ready(rig, {.project = project}, terms.codes);
      for (const ops::LowRank& adapter : project.adapters) rig.keep(adapter.gradient);
    });
  }
}

void try_input_gradient(OpRig& rig, const InputShape& shape, bool updates) {
  const bool has_norm = shape.norm != NormKind::None;
  const Tensor x = rig.random(shape.rows, shape.cols, 1, 8, 0.5F), d_x = rig.random(shape.rows, shape.cols, 1, 16);
  const Tensor d_out = rig.random(shape.rows, shape.cols, 1, 0, 0.3F), updated = has_norm ? d_out : d_x;
  ops::InputGradient op{.project = shape.project(rig, has_norm ? d_out : x)};
  ops::Project& a = op.project;
  a.coefficients = rig.random(shape.rows, shape.adapters * shape.rank, 1, 8);
  if (has_norm) op.norm = {shape.weights(rig), x, d_out, d_x, true, d_out};
  if (updates) op.update = {a.coefficients, a.adapters, a.dropout, updated, updated, has_norm ? Tensor{} : d_out};
  run_fused(rig, op);
  rig.keep(d_x);
  for (const ops::LowRank& adapter : a.adapters) rig.keep(adapter.gradient);
}

void try_input_gradients(const AddTrial& add) {
  for (const InputShape& shape : {InputShape{1025, 64, 1, 8, false, NormKind::Layer},
                                  {1243, 4096, 1, 48, false, NormKind::Rms},
                                  {1099, 704, 1, 24, false, NormKind::Layer},
                                  {1029, 512, 1, 64, false, NormKind::Rms},
                                  {2403, 1280, 2, 32, true, NormKind::Layer},
                                  {5403, 128, 1, 32, true, NormKind::None},
                                  {77, 3008, 3, 8, true, NormKind::Rms},
                                  {333, 576, 2, 16, true, NormKind::None},
                                  {333, 192, 1, 16, true, NormKind::Layer}}) {
    add({"fused operands", "input's gradient " + shape.name()}, [=](OpRig& rig) {
      if (shape.norm != NormKind::None) try_input_gradient(rig, shape, false);
      if (shape.masked) try_input_gradient(rig, shape, true);
    });
  }
}

}  // namespace

void add_operand_trials(const AddTrial& add) {
  for (const OpTrial::Terms& terms :
       {OpTrial::Terms{"fused operands"}, {"FP8 codes of fused operands", "", kCodingSlack, DType::E4M3}}) {
    try_inputs(add, terms);
    try_output_gradients(add, terms);
  }
  try_input_gradients(add);
}

}  // namespace floe

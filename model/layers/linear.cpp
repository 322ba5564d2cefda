#include "model/layers/linear.h"

namespace floe {

Linear::Linear(ModelBuilder& builder, const ProjectionStack& projections)
    : frozen_(builder.model.declared.declare(projections)), terms_(builder.adapt(frozen_)), in_(projections[0].in) {
  for (const Projection& projection : projections) out_ += projection.out;
}

// Whether these are the few rows of a generation step, whose product reads the quantised weights and does all the rest.
bool Linear::decodes(const Pass& pass, int64_t rows) const {
  return pass.batch.cache_rows && rows <= pass.weights.most_rows_from_codes(frozen_) &&
         in() % ops::QuantMatmul::kDepthStep == 0;
}

ops::AlsoCoded Linear::take_codes(const Pass& pass, const Tensor& wide) const {
  if (!pass.weights.in_eight_bits(frozen_) || decodes(pass, wide.rows) || wide.cols > ops::AlsoCoded::kMaxColumns)
    return {};
  return {ops::CodedRows::take(pass.scratch, pass.weights.code_type(), wide.rows, wide.cols), spare() == 0};
}

int64_t Linear::adapters_in_coded_strips(const Pass& pass, const Rows& rows) const {
  const bool suits =
      pass.weights.in_eight_bits(frozen_) && pass.weights.code_type() == DType::E4M3 && !decodes(pass, rows.count) &&
      !has_gains() &&
      ops::Project{.adapters = terms_.low_rank.b_parts(pass), .dropout = terms_.low_rank.mask(rows)}.suits_strips();
  return suits ? std::ssize(terms_.low_rank.modules) : 0;
}

Linear::Operand Linear::input(const Pass& pass, const Tensor& x, Arena& keep) const {
  const Kept kept{pass.take(keep, x.rows, spare()), has_gains() ? pass.take(keep, x.rows, out(), spare()) : Tensor{},
                  pass.holds_weights ? pass.weights.hold(frozen_, keep) : Tensor{}};
  return {x, kept};
}

ops::Project Linear::forward_projection(const Pass& pass, const Rows& rows, const Operand& x) const {
  if (decodes(pass, x.wide.rows)) return {};
  return {.x = x.wide,
          .adapters = terms_.low_rank.a_parts(pass, rows),
          .dropout = terms_.low_rank.mask(rows),
          .scale = terms_.low_rank.scale_for(rows),
          .projected = x.wide.columns(in(), spare()),
          .kept = x.kept.low_rank,
          .fold = pass.weights.ready_fold(frozen_, false, terms_.low_rank.b_parts(pass), x.kept.weights)};
}

// A mask cannot ride in the frozen product.
ops::LowRanks Linear::folded_backward(const Pass& pass, const Rows& rows) const {
  return terms_.low_rank.mask(rows).token_keys ? ops::LowRanks{} : terms_.low_rank.a_parts(pass, rows);
}

ops::Project Linear::b_projection(const Pass& pass, const Rows& rows, const Operand& dy) const {
  return {.x = dy.wide,
          .adapters = terms_.low_rank.b_parts(pass),
          .scale = terms_.low_rank.scale_for(rows),
          .projected = dy.wide.columns(out(), spare()),
          .coefficients = dy.kept.low_rank,
          .fold = pass.weights.ready_fold(frozen_, true, folded_backward(pass, rows), dy.kept.weights)};
}

ops::Project Linear::a_projection(const Pass& pass, const Rows& rows, const Tensor& x, const Operand& dy) const {
  return {.x = x,
          .adapters = terms_.low_rank.a_parts(pass, rows),
          .dropout = terms_.low_rank.mask(rows),
          .coefficients = dy.wide.columns(out(), spare())};
}

// Codes that would take a pass of their own are left to the product, which may not come.
void Linear::make_ready(const Pass& pass, ops::ReadyOperand op, Operand& operand) const {
  const auto fuses_with_codes = [&] {
    const Arena::Scope scope(pass.scratch);
    return ops::ReadyOperand{op.norm, op.project, take_codes(pass, operand.wide)}.fuses();
  };
  if (op.norm.x || fuses_with_codes()) op.coded = operand.coded = take_codes(pass, operand.wide);
  pass.run_fused(op);
}

Linear::Operand Linear::prepare(const Pass& pass, const Rows& rows, const Tensor& x, Arena& keep,
                                const ops::Norm& norm) const {
  Operand operand = input(pass, x, keep);
  make_ready(pass, {norm, forward_projection(pass, rows, operand)}, operand);
  keep_unscaled(pass, operand);
  return operand;
}

Linear::Operand Linear::backward(const Pass& pass, const Rows& rows, const Kept& kept, const Tensor& dy,
                                 const Tensor& dx) const {
  Operand operand = output_gradient(dy, kept);
  unscale(pass, dy, kept);
  make_ready(pass, {.project = b_projection(pass, rows, operand)}, operand);
  if (dx) propagate(pass, rows, operand, dx);
  return operand;
}

void Linear::finish_backward(const Pass& pass, const Rows& rows, const ops::NormWeights& norm, const Tensor& x,
                             const Operand& dy, const Tensor& dx) const {
  const Arena::Scope scope(pass.scratch);
  const bool has_norm = static_cast<bool>(norm.weight);
  const Tensor input = has_norm ? pass.take(pass.scratch, x.rows, x.cols) : x;
  ops::InputGradient op{.project = a_projection(pass, rows, input, dy)};
  if (!dx) {
    if (has_norm) pass.run(ops::Norm{norm, x, input});
    return pass.project(op.project);
  }
  const Tensor d_input = has_norm ? input : dx;  // until the norm rebuilds its output there
  if (has_norm) op.norm = {norm, x, d_input, dx, true, spare() > 0 ? input : Tensor{}};
  const ops::Project& a = op.project;
  if (a.dropout.token_keys && !pass.weights.in_eight_bits(frozen_))
    op.update = {a.coefficients, a.adapters, a.dropout, d_input, d_input};
  if (op.update.out && op.fuses()) {
    if (!has_norm) op.update.frozen = pass.take(pass.scratch, x.rows, x.cols);
    multiply_back(pass, rows, dy, has_norm ? d_input : op.update.frozen, {});
  } else {
    op.update = {};
    propagate(pass, rows, dy, d_input, !has_norm);
  }
  pass.run_fused(op);
}

void Linear::multiply_coded(const Pass& pass, const Operand& x, bool backward, const Tensor& bias,
                            const ops::Expand& update) const {
  ops::CodedMatmul op{x.coded, pass.weights.coded(frozen_, backward, pass.scratch), bias, update, x.product_largest};
  op.sums = pass.scratch.take(DType::I32, op.workspace_rows(), update.out.cols);
  pass.run(ops::Zero{op.largest});
  if (!x.coded) {
    op.x = ops::CodedRows::take(pass.scratch, pass.weights.code_type(), x.wide.rows, x.wide.cols);
    pass.run(ops::CodeRows{x.wide, op.x});
  }
  pass.run(op);
}

void Linear::keep_unscaled(const Pass& pass, const Operand& x) const {
  if (has_gains()) product(pass, x, x.kept.unscaled, {}, {});
}

void Linear::multiply(const Pass& pass, const Operand& x, const Tensor& y, const Tensor& addend) const {
  const Tensor bias = pass.weights.bias(frozen_);
  if (!has_gains()) return product(pass, x, y, bias, addend);
  for (const ColumnGain& part : terms_.gains) {
    const auto own = [&](const Tensor& all) { return all ? all.columns(part.column, part.count) : Tensor{}; };
    const Tensor gain = part.gain ? pass.value(part.gain, 1, part.count) : Tensor{};
    pass.run(ops::ScaleColumns{own(x.kept.unscaled), gain, own(bias), own(addend), own(y)});
  }
}

void Linear::unscale(const Pass& pass, const Tensor& dy, const Kept& kept) const {
  for (const auto& [column, count, gain] : terms_.gains) {
    const Arena::Scope scope(pass.scratch);
    const Tensor unscaled = kept.unscaled.columns(column, count), d_out = dy.columns(column, count);
    if (!gain) {
      pass.run(ops::Copy{d_out, unscaled});
      continue;
    }
    pass.run(ops::ScaleColumnsBackward{unscaled, d_out, pass.value(gain, 1, count), pass.gradient(gain, 1, count),
                                       pass.scratch.take(DType::F32, ops::ScaleColumnsBackward::kPartials, count)});
  }
}

void Linear::product(const Pass& pass, const Operand& x, const Tensor& y, const Tensor& bias,
                     const Tensor& addend) const {
  if (y.rows == 0) return;
  const Arena::Scope scope(pass.scratch);
  const ops::LowRanks b = terms_.low_rank.b_parts(pass);
  if (decodes(pass, 1)) {
    const Arena::Scope own_scope(pass.scratch);
    ops::QuantMatmul op{
        x.wide, pass.weights.matrices(frozen_), y, bias, addend, terms_.low_rank.a_parts(pass, {})[0].basis,
        b,      terms_.low_rank.scale};
    op.workspace = op.take_workspace(pass.scratch);  // for many rows too, since those are what the planner rehearses
    if (decodes(pass, y.rows)) return pass.run(op);
  }
  if (pass.weights.in_eight_bits(frozen_))
    return multiply_coded(pass, x, false, bias, {x.kept.low_rank, b, {}, y, addend});
  const Tensor w = pass.weights.expanded(frozen_, false, b, x.kept.weights, pass.scratch);
  pass.run(ops::Matmul{x.wide.columns(0, w.cols), w, y, false, bias, addend});
}

void Linear::multiply_back(const Pass& pass, const Rows& rows, const Operand& dy, const Tensor& dx,
                           const Tensor& addend) const {
  const Arena::Scope scope(pass.scratch);
  const Tensor w = pass.weights.expanded(frozen_, true, folded_backward(pass, rows), dy.kept.weights, pass.scratch);
  pass.run(ops::Matmul{dy.wide.columns(0, w.rows), w, dx, true, {}, addend});
}

void Linear::propagate(const Pass& pass, const Rows& rows, const Operand& dy, const Tensor& dx, bool add) const {
  const Arena::Scope scope(pass.scratch);
  ops::Expand update{dy.wide.columns(out(), spare()), terms_.low_rank.a_parts(pass, rows), terms_.low_rank.mask(rows),
                     dx, add ? dx : Tensor{}};
  if (pass.weights.in_eight_bits(frozen_)) return multiply_coded(pass, dy, true, {}, update);
  if (!update.dropout.token_keys) return multiply_back(pass, rows, dy, dx, update.addend);
  // A masked update is never added to the addend alone: rounding that sum to 16 bits would undo a small one.
  if (add) multiply_back(pass, rows, dy, update.frozen = pass.take(pass.scratch, dx.rows, dx.cols), {});
  pass.run(update);
  if (!add) multiply_back(pass, rows, dy, dx, dx);
}

}  // namespace floe

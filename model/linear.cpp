#include "model/linear.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/random.h"

namespace floe {
namespace {

Tensor zero_scalar(Backend& backend, Arena& arena) {
  const Tensor scalar = arena.take(DType::F32, 1, 1);
  backend.run(ops::Zero{scalar});
  return scalar;
}

// update.out = update.addend + the frozen product + the update, where multiply(to, onto) makes to = onto + the frozen
// product. The update is never added to the addend alone: rounding that sum to 16 bits would undo a small one.
template <class Multiply>
void multiply_apart(const Pass& pass, ops::Expand update, const Multiply& multiply) {
  if (update.adapters.empty()) return multiply(update.out, update.addend);
  if (update.addend) {
    update.frozen = pass.take(pass.scratch, update.out.rows, update.out.cols);
    multiply(update.frozen, Tensor{});
    pass.run(update);
  } else {
    pass.run(update);
    multiply(update.out, update.out);
  }
}

}  // namespace

void project(const Pass& pass, ops::Project op) {
  if (op.adapters.empty()) return;
  const Arena::Scope scope(pass.scratch);
  op.workspace = pass.scratch.take(DType::F32, 1, op.tiling().workspace);
  pass.run(op);
}

int64_t Linear::out() const {
  int64_t total = 0;
  for (const Projection& projection : projections) total += projection.out;
  return total;
}

int64_t Linear::slots() const { return adapter.rank * std::ranges::count_if(projections, &Projection::adapted); }

void Linear::load(WeightLoader& loader) {
  weights_.clear();
  const bool biased = std::ranges::any_of(projections, &Projection::has_bias);
  bias_ = biased ? loader.persistent.take(loader.backend.dtype(), 1, out()) : Tensor{};
  loader.backend.run(ops::Zero{bias_});
  int64_t column = 0;
  for (const Projection& projection : projections) {
    weights_.push_back(loader.frozen(projection.module, projection.out, projection.in));
    if (projection.has_bias) {
      loader.dense_into(projection.module + ".bias", {projection.out}, bias_.columns(column, projection.out));
    }
    column += projection.out;
  }
  if (fp8) {
    const Arena::Scope scope(loader.scratch);
    const Tensor values = loader.scratch.take(loader.backend.dtype(), out(), in());
    largest_weight_ = zero_scalar(loader.backend, loader.persistent);
    loader.backend.run(ops::Dequantize{weights_, values});
    loader.backend.run(ops::Largest{values, largest_weight_});
  }
}

// The A matrices lie one after another, so unless each has its own dropout mask they act as one.
ops::LowRanks Linear::a_parts(const Pass& pass, bool separate) const {
  ops::LowRanks parts;
  const int64_t rank = separate ? adapter.rank : slots();
  for (const Projection& projection : projections) {
    if (!projection.adapted || (!separate && !parts.empty())) continue;
    parts.add({pass.adapters.block(projection.a, rank, in()),
               pass.gradients ? pass.gradients.block(projection.a, rank, in()) : Tensor{}, 0, parts.size() * rank,
               separate ? static_cast<uint32_t>(subkey(0, projection.module)) : 0});
  }
  return parts;
}

ops::LowRanks Linear::b_parts(const Pass& pass) const {
  ops::LowRanks parts;
  int64_t column = 0;
  for (const Projection& projection : projections) {
    if (projection.adapted) {
      parts.add({pass.adapters.block(projection.b, adapter.rank, projection.out),
                 pass.gradients ? pass.gradients.block(projection.b, adapter.rank, projection.out) : Tensor{}, column,
                 parts.size() * adapter.rank});
    }
    column += projection.out;
  }
  return parts;
}

ops::Dropout Linear::dropout(const Rows& rows) const {
  if (!rows.dropout_keys || slots() == 0) return {};
  return {rows.dropout_keys, std::min<uint32_t>(std::lround(adapter.dropout * 65536), 65535)};
}

float Linear::scale(const Rows& rows) const {
  return adapter.scale / (1 - static_cast<float>(dropout(rows).threshold) / 65536);
}

Linear::Operand Linear::input(const Pass& pass, const Tensor& x, Arena& keep) const {
  return {x, pass.take(keep, x.rows, slots()), fp8 && slots() > 0 ? zero_scalar(pass.backend, pass.scratch) : Tensor{}};
}

Linear::Operand Linear::output_gradient(const Pass& pass, const Tensor& dy, const Tensor& low_rank) const {
  const bool all_read = std::ranges::all_of(projections, &Projection::adapted);
  return {dy, low_rank, fp8 && all_read ? zero_scalar(pass.backend, pass.scratch) : Tensor{}};
}

ops::Project Linear::forward_projection(const Pass& pass, const Rows& rows, const Operand& x) const {
  return {x.wide,
          a_parts(pass, static_cast<bool>(rows.dropout_keys)),
          dropout(rows),
          scale(rows),
          x.wide.columns(in(), slots()),
          x.low_rank,
          {},
          x.largest};
}

ops::Project Linear::b_projection(const Pass& pass, const Rows& rows, const Operand& dy) const {
  return {dy.wide, b_parts(pass), {}, scale(rows), dy.wide.columns(out(), slots()), {}, dy.low_rank, dy.largest};
}

ops::Project Linear::a_projection(const Pass& pass, const Rows& rows, const Tensor& x, const Tensor& dy) const {
  return {.x = x,
          .adapters = a_parts(pass, static_cast<bool>(rows.dropout_keys)),
          .dropout = dropout(rows),
          .coefficients = dy.columns(out(), slots())};
}

Linear::Operand Linear::prepare(const Pass& pass, const Rows& rows, const Tensor& x, Arena& keep) const {
  const Operand operand = input(pass, x, keep);
  project(pass, forward_projection(pass, rows, operand));
  return operand;
}

void Linear::backward(const Pass& pass, const Rows& rows, const Tensor& low_rank, const Tensor& dy, const Tensor& dx,
                      bool add) const {
  const Operand operand = output_gradient(pass, dy, low_rank);
  project(pass, b_projection(pass, rows, operand));
  if (dx) propagate(pass, rows, operand, dx, add);
}

// `largest` is x's, if that is known already.
void Linear::multiply_fp8(const Pass& pass, const Tensor& x, Tensor largest, ops::Matmul product) const {
  if (!largest) {
    largest = zero_scalar(pass.backend, pass.scratch);
    pass.run(ops::Largest{x, largest});
  }
  // Gradients span more magnitudes than activations do.
  product.x = pass.scratch.take(product.backward ? DType::E5M2 : DType::E4M3, x.rows, x.cols);
  product.w = pass.scratch.take(DType::E4M3, product.out.cols, x.cols);
  product.factor = pass.scratch.take(DType::F32, 1, 1);
  pass.run(ops::CastFp8{x, largest, product.x, largest_weight_, product.factor});
  pass.run(ops::DequantizeFp8{weights_, largest_weight_, product.w, std::exchange(product.backward, false)});
  pass.run(product);
}

void Linear::multiply(const Pass& pass, const Operand& x, const Tensor& y, const Tensor& addend) const {
  if (y.rows == 0) return;
  const Arena::Scope scope(pass.scratch);
  const ops::LowRanks b = b_parts(pass);
  const bool few_rows =
      pass.batch.cache_rows && y.rows <= ops::QuantMatmul::kMaxRows && in() % ops::QuantMatmul::kDepthStep == 0;
  if (!few_rows && !fp8) {
    const Tensor w = pass.take(pass.scratch, out(), in(), slots()).columns(0, in() + slots());
    pass.run(ops::Dequantize{weights_, w, ops::Dequantize::Fold::Forward, b});
    pass.run(ops::Matmul{x.wide.columns(0, w.cols), w, y, false, bias_, addend});
    return;
  }
  multiply_apart(pass, {x.low_rank, b, {}, y, addend}, [&](const Tensor& to, const Tensor& onto) {
    if (few_rows) return pass.run(ops::QuantMatmul{x.wide, weights_, to, bias_, onto});
    multiply_fp8(pass, x.wide, x.largest, {.out = to, .bias = bias_, .addend = onto});
  });
}

void Linear::propagate(const Pass& pass, const Rows& rows, const Operand& dy, const Tensor& dx, bool add) const {
  const Arena::Scope scope(pass.scratch);
  const ops::Dropout mask = dropout(rows);
  const ops::LowRanks a = a_parts(pass, static_cast<bool>(mask.token_keys)), none;
  const bool apart = fp8 || mask.token_keys;  // a mask cannot ride in the frozen product
  const ops::Expand update{dy.wide.columns(out(), slots()), apart ? a : none, mask, dx, add ? dx : Tensor{}};
  multiply_apart(pass, update, [&](const Tensor& to, const Tensor& onto) {
    if (fp8) return multiply_fp8(pass, dy.wide, dy.largest, {.out = to, .backward = true, .addend = onto});
    const Tensor w = pass.take(pass.scratch, out() + slots(), in()).row_range(0, out() + (apart ? 0 : slots()));
    pass.run(ops::Dequantize{weights_, w, ops::Dequantize::Fold::Backward, apart ? none : a});
    pass.run(ops::Matmul{dy.wide.columns(0, w.rows), w, to, true, {}, onto});
  });
}

}  // namespace floe

#include "model/linear.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/random.h"

namespace floe {
namespace {

void project(const Pass& pass, ops::Project op) {
  const Arena::Scope scope(pass.scratch);
  op.workspace = pass.scratch.take(DType::F32, 1, op.tiling().workspace);
  pass.run(op);
}

Tensor zero_scalar(Backend& backend, Arena& arena) {
  const Tensor scalar = arena.take(DType::F32, 1, 1);
  backend.run(ops::Zero{scalar});
  return scalar;
}

}  // namespace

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
Linear::Parts Linear::a_parts(const Pass& pass, bool separate) const {
  Parts parts;
  const int64_t rank = separate ? adapter.rank : slots();
  for (const Projection& projection : projections) {
    if (!projection.adapted || (!separate && parts.count > 0)) continue;
    parts.items.at(parts.count) = {pass.adapters.block(projection.a, rank, in()),
                                   pass.gradients ? pass.gradients.block(projection.a, rank, in()) : Tensor{}, 0,
                                   static_cast<int64_t>(parts.count) * rank,
                                   separate ? static_cast<uint32_t>(subkey(0, projection.module)) : 0};
    ++parts.count;
  }
  return parts;
}

Linear::Parts Linear::b_parts(const Pass& pass) const {
  Parts parts;
  int64_t column = 0;
  for (const Projection& projection : projections) {
    if (projection.adapted) {
      parts.items.at(parts.count) = {
          pass.adapters.block(projection.b, adapter.rank, projection.out),
          pass.gradients ? pass.gradients.block(projection.b, adapter.rank, projection.out) : Tensor{}, column,
          static_cast<int64_t>(parts.count) * adapter.rank};
      ++parts.count;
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

Linear::Input Linear::prepare(const Pass& pass, const Rows& rows, const Tensor& x, Arena& keep) const {
  Input input{x, pass.take(keep, x.rows, slots())};
  if (slots() == 0) return input;
  if (fp8) input.largest = zero_scalar(pass.backend, pass.scratch);
  const Parts a = a_parts(pass, static_cast<bool>(rows.dropout_keys));
  project(pass, {x, a.all(), dropout(rows), scale(rows), x.columns(in(), slots()), input.low_rank, {}, input.largest});
  return input;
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

void Linear::multiply(const Pass& pass, const Input& input, const Tensor& y, const Tensor& addend) const {
  if (y.rows == 0) return;
  const Arena::Scope scope(pass.scratch);
  const Parts b = b_parts(pass);
  const bool few_rows =
      pass.batch.cache_rows && y.rows <= ops::QuantMatmul::kMaxRows && in() % ops::QuantMatmul::kDepthStep == 0;
  if (!few_rows && !fp8) {
    const Tensor w = pass.take(pass.scratch, out(), in(), slots()).columns(0, in() + slots());
    pass.run(ops::Dequantize{weights_, w, ops::Dequantize::Fold::Forward, b.all()});
    pass.run(ops::Matmul{input.x.columns(0, w.cols), w, y, false, bias_, addend});
    return;
  }
  if (b.count > 0) pass.run(ops::Expand{input.low_rank, b.all(), {}, addend, y});
  const Tensor& so_far = b.count > 0 ? y : addend;
  if (few_rows) {
    pass.run(ops::QuantMatmul{input.x, weights_, y, bias_, so_far});
  } else {
    multiply_fp8(pass, input.x, input.largest, {.out = y, .bias = bias_, .addend = so_far});
  }
}

void Linear::backward(const Pass& pass, const Rows& rows, const Tensor& low_rank, const Tensor& dy, const Tensor& dx,
                      bool add) const {
  const Arena::Scope scope(pass.scratch);
  const Parts b = b_parts(pass);
  const Tensor d_low_rank = dy.columns(out(), slots());
  const Tensor largest = fp8 && b.count == projections.size() ? zero_scalar(pass.backend, pass.scratch) : Tensor{};
  if (b.count > 0) project(pass, {dy, b.all(), {}, scale(rows), d_low_rank, {}, low_rank, largest});
  if (!dx) return;

  const ops::Dropout mask = dropout(rows);
  const Parts a = a_parts(pass, static_cast<bool>(mask.token_keys));
  const bool apart = a.count > 0 && (fp8 || mask.token_keys);  // a mask cannot ride in the frozen product
  if (apart) pass.run(ops::Expand{d_low_rank, a.all(), mask, add ? dx : Tensor{}, dx});
  const Tensor addend = apart || add ? dx : Tensor{};
  if (fp8) return multiply_fp8(pass, dy, largest, {.out = dx, .backward = true, .addend = addend});
  const Tensor w = pass.take(pass.scratch, out() + slots(), in()).row_range(0, out() + (apart ? 0 : slots()));
  pass.run(ops::Dequantize{weights_, w, ops::Dequantize::Fold::Backward, a.all().first(apart ? 0 : a.count)});
  pass.run(ops::Matmul{dy.columns(0, w.rows), w, dx, true, {}, addend});
}

void Linear::backward_from_input(const Pass& pass, const Rows& rows, const Tensor& x, const Tensor& dy) const {
  if (slots() == 0) return;
  const Parts a = a_parts(pass, static_cast<bool>(rows.dropout_keys));
  project(pass, {.x = x, .adapters = a.all(), .dropout = dropout(rows), .coefficients = dy.columns(out(), slots())});
}

}  // namespace floe

#include "kernels/ops/op.h"

#include <algorithm>

#include "kernels/ops/shape_checks.h"

namespace floe::ops {
namespace {

struct Stack {
  int64_t rows = 0, cols = 0;
  double bytes = 0;
};
Stack stack_of(std::span<const QuantMatrix> matrices) {
  FLOE_CHECK(!matrices.empty() && matrices.size() <= kMaxStacked);
  Stack stack{0, matrices[0].cols};
  for (const QuantMatrix& matrix : matrices) {
    FLOE_CHECK(matrix.cols == stack.cols && matrix.rows % kVector == 0);
    stack.rows += matrix.rows;
    stack.bytes += static_cast<double>(matrix.bytes());
  }
  return stack;
}

// Returns the adapters' number of elements.
double check_adapters(const LowRanks& adapters, int64_t width, int64_t slots) {
  int64_t elements = 0;
  for (const LowRank& adapter : adapters) {
    const Tensor& basis = adapter.basis;
    FLOE_CHECK(basis.dense() && basis.rows == adapters.rank() && basis.rows % kVector == 0);
    FLOE_CHECK(adapter.column + basis.cols <= width && adapter.slot + basis.rows <= slots);
    elements += basis.size();
  }
  return static_cast<double>(elements);
}

void check_coded(const CodedRows& coded, int64_t rows, int64_t cols) {
  FLOE_CHECK(size_of(coded.codes.dtype) == 1 && coded.codes.dense() && is_list(coded.scales, DType::F32, rows));
  FLOE_CHECK(coded.codes.shaped(rows, round_up(cols, CodedRows::kRotated)) && cols % kVector == 0);
}

// The bytes that an op writes for its result.
double result_bytes(const Tensor& result, const AlsoCoded& coded) {
  if (!coded) return bytes_of(result);
  check_coded(coded, result.rows, result.cols);
  return bytes_of(coded.codes) + (coded.only ? 0 : bytes_of(result));
}

void check_norm(const NormWeights& weights, const Tensor& x) {
  const int64_t group = weights.weight.cols;
  FLOE_CHECK(group % kVector == 0 && group <= kMaxNormWidth && x.cols % group == 0);
  FLOE_CHECK(absent_or_like(weights.bias, weights.weight));
}

void check_activation(Activation kind, const Tensor& x, const Tensor& out) {
  FLOE_CHECK(x.shaped(out.rows, out.cols * (is_gated(kind) ? 2 : 1)) && out.cols % kVector == 0);
}

Work check_adalora(const AdaLoraModules& modules, const Tensor& flat) {
  FLOE_CHECK(modules.table.cols * 4 == sizeof(AdaLoraModule) && modules.rank <= AdaLoraModules::kMaxRank);
  return {"optimiser", modules.table.rows == 0 ? 0 : 2 * bytes_of(flat)};
}

Work work_of(const Zero& op) { return {"copy", bytes_of(op.out)}; }

Work work_of(const Copy& op) {
  FLOE_CHECK(op.from.shaped_like(op.to) && is_float(op.from.dtype) && is_float(op.to.dtype));
  FLOE_CHECK(op.to.cols % kVector == 0);
  return {"copy", bytes_of(op.from, op.to)};
}

Work work_of(const Scale& op) {
  FLOE_CHECK(op.out.shaped_like(op.x) && op.out.dtype == op.x.dtype && absent_or_like(op.addend, op.x));
  FLOE_CHECK(op.x.cols % kVector == 0 && (!op.scalar || is_list(op.scalar, DType::F32, 1)));
  return {"copy", bytes_of(op.x, op.out, op.addend)};
}

Work work_of(const RandomNormal& op) {
  FLOE_CHECK(op.out.dense() && op.out.cols % kVector == 0);
  return {"load", bytes_of(op.out)};
}

Work work_of(const GatherRows& op) {
  FLOE_CHECK(is_list(op.index, DType::I32, op.out.rows) && op.table.cols == op.out.cols);
  FLOE_CHECK(!op.weights || is_list(op.weights, DType::F32, op.out.rows));
  return {"copy", 2 * bytes_of(op.out)};
}

Work work_of(const ScatterRows& op) {
  FLOE_CHECK(is_list(op.index, DType::I32, op.from.rows) && op.table.cols == op.from.cols);
  return {"copy", 2 * bytes_of(op.from)};
}

Work work_of(const MatchTokens& op) {
  FLOE_CHECK(is_list(op.ids, DType::I32, op.out.rows) && is_list(op.tokens, DType::I32, op.out.cols));
  return {"copy", bytes_of(op.out)};
}

Work work_of(const PickColumns& op) {
  FLOE_CHECK(is_list(op.columns, DType::I32, op.narrow.cols) && op.wide.rows == op.narrow.rows);
  return {"copy", 2 * bytes_of(op.narrow)};
}

Work work_of(const AddColumns& op) { return work_of(PickColumns{op.wide, op.columns, op.narrow}); }

Work work_of(const Norm& op) {
  check_norm(op.weights, op.x);
  FLOE_CHECK(op.out.shaped_like(op.x));
  FLOE_CHECK(absent_or_like(op.addend, op.x) && (!op.coded || (op.x.cols == op.weights.weight.cols && !op.addend)));
  return {"norm", bytes_of(op.x, op.addend) + result_bytes(op.out, op.coded)};
}

Work work_of(const NormBackward& op) {
  check_norm(op.weights, op.x);
  FLOE_CHECK(op.d_out.shaped_like(op.x) && op.d_x.shaped_like(op.x) && absent_or_like(op.out, op.x));
  return {"norm backward", bytes_of(op.x, op.d_out, op.out) + bytes_of(op.d_x) * (op.add ? 2 : 1)};
}

Work work_of(const Rope& op) {
  FLOE_CHECK(is_list(op.positions, DType::I32, op.x.rows) && op.x.cols % op.head_columns() == 0);
  FLOE_CHECK(2 * op.frequencies.cols <= op.head_columns() && absent_or_like(op.long_frequencies, op.frequencies));
  FLOE_CHECK(!op.long_frequencies || op.lengths.shaped_like(op.positions));
  if (!op.norm.x) return {"rope", 2 * bytes_of(op.x)};
  FLOE_CHECK(op.norm.out.data == op.x.data && op.norm.out.shaped_like(op.x) && !op.norm.coded && !op.norm.addend);
  return {"rope", work_of(op.norm).bytes};
}

Work work_of(const Activate& op) {
  check_activation(op.kind, op.x, op.out);
  return {"activation", bytes_of(op.x) + result_bytes(op.out, op.coded)};
}

Work work_of(const ActivateBackward& op) {
  check_activation(op.kind, op.x, op.d_out);
  return {"activation backward",
          bytes_of(op.x) + result_bytes(op.x, op.coded) + bytes_of(op.d_out) * (op.rebuild ? 2 : 1)};
}

Work work_of(const Unfold& op) {
  FLOE_CHECK(op.x.rows % op.frames == 0 && op.frames % op.step == 0);
  FLOE_CHECK(op.out.shaped(op.x.rows / op.step, 3 * op.x.cols));
  return {"copy", bytes_of(op.x, op.out)};
}

Work work_of(const FindLargest& op) {
  FLOE_CHECK(op.x.dtype == DType::F32 && op.x.stride % kVector == 0 && op.x.cols <= 1 << 24);
  FLOE_CHECK(is_list(op.columns, DType::F32, op.x.rows));
  return {"loss", bytes_of(op.x)};
}

Work work_of(const CrossEntropy& op) {
  FLOE_CHECK(op.vocabulary <= op.logits.cols && op.logits.cols % kVector == 0);
  FLOE_CHECK(is_list(op.targets, DType::I32, op.logits.rows) && is_list(op.losses, DType::F32, op.logits.rows));
  return {"loss", bytes_of(op.logits) * (op.gradient ? 2 : 1)};
}

Work work_of(const Quantize& op) {
  const QuantFormat& format = op.matrix.format;
  FLOE_CHECK(format.quant != Quant::None && op.source.dense() && op.source.cols == op.matrix.cols);
  FLOE_CHECK(op.first_row + op.source.rows <= op.matrix.rows);
  FLOE_CHECK(!format.four_bit() ||
             (format.block == 64 && op.first_row % kVector == 0 && op.source.rows % kVector == 0));
  return {"load", bytes_of(op.source)};
}

Work work_of(const PackScales& op) {
  FLOE_CHECK(op.matrix.format.packed_scales && op.matrix.format.scale_group == 256);
  FLOE_CHECK(op.scales.shaped_like(op.matrix.scales));
  return {"load", bytes_of(op.scales)};
}

void check_fold(const Fold& fold) {
  check_adapters(fold.adapters, fold.backward ? fold.depth() : fold.rows(), fold.adapters.slots());
}

Work work_of(const Dequantize& op) {
  const Stack stack = stack_of(op.matrices);
  FLOE_CHECK(op.fold.rows() == stack.rows && op.fold.depth() == stack.cols);
  check_fold(op.fold);
  return {"dequantise", stack.bytes + bytes_of(op.fold.out)};
}

Work work_of(const CodeRows& op) {
  check_coded(op.out, op.x.rows, op.x.cols);
  return {"8-bit coding", bytes_of(op.x, op.out.codes)};
}

Work work_of(const CodeWeights& op) {
  const Stack stack = stack_of(op.matrices);
  check_coded(op.out, op.transposed ? stack.cols : stack.rows, op.transposed ? stack.rows : stack.cols);
  return {"dequantise", stack.bytes + bytes_of(op.out.codes)};
}

Work work_of(const CodedMatmul& op) {
  const Expand& update = op.update;
  const Tensor &out = update.out, &x = op.x.codes, &w = op.w.codes;
  check_coded(op.x, out.rows, x.cols);
  check_coded(op.w, out.cols, x.cols);
  check_adapters(update.adapters, out.cols, update.coefficients.cols);
  FLOE_CHECK(x.dtype == w.dtype && absent_or_like(update.addend, out) && !update.frozen);
  FLOE_CHECK((update.adapters.empty() || update.coefficients.rows == out.rows) &&
             (!op.bias || op.bias.cols == out.cols));
  FLOE_CHECK(!op.largest || (is_list(op.largest, DType::F32, out.rows) && !update.addend));
  FLOE_CHECK(op.sums.dtype == DType::I32 && op.sums.shaped(op.workspace_rows(), out.cols));
  if (out.rows == 0) return {};
  const double sums = static_cast<double>(out.size()) * (x.dtype == DType::I8 ? 4 : 2);
  return {"8-bit products",
          bytes_of(x, w, out, update.addend),
          2. * static_cast<double>(out.rows * w.size()),
          1400e12,
          true,
          2 * sums};
}

Work work_of(const Matmul& op) {
  FLOE_CHECK(op.backward ? op.w.shaped(op.x.cols, op.out.cols) : op.w.shaped(op.out.cols, op.x.cols));
  FLOE_CHECK(op.x.rows == op.out.rows && absent_or_like(op.addend, op.out));
  FLOE_CHECK(!op.bias || op.bias.shaped(1, op.out.cols));
  FLOE_CHECK(op.x.dtype == op.w.dtype);
  if (op.out.rows == 0) return {};
  return {"products", bytes_of(op.x, op.w, op.out, op.addend), 2. * static_cast<double>(op.x.rows * op.w.size())};
}

Work work_of(const QuantMatmul& op) {
  const Stack stack = stack_of(op.matrices);
  FLOE_CHECK(stack.cols % QuantMatmul::kDepthStep == 0);
  FLOE_CHECK(op.x.cols == stack.cols && op.out.shaped(op.x.rows, stack.rows) && absent_or_like(op.addend, op.out));
  check_adapters(op.b, stack.rows, op.a.rows);
  FLOE_CHECK(
      op.workspace.shaped(op.tiling().chunks * std::min(op.x.rows, QuantMatmul::kRowsAtOnce), stack.rows + op.a.rows));
  return {"quantised products", static_cast<double>(ceil_div(op.x.rows, QuantMatmul::kRowsAtOnce)) * stack.bytes};
}

Work work_of(const Project& op, bool in_strips = false) {
  const Tensor& narrow = op.projected ? op.projected : op.coefficients;
  FLOE_CHECK(narrow.rows == op.x.rows && absent_or_like(op.kept, narrow) && absent_or_like(op.coefficients, narrow));
  const double elements = check_adapters(op.adapters, op.x.cols, narrow.cols);
  check_fold(op.fold);
  if (op.x.rows == 0) return {};
  FLOE_CHECK(op.workspace.size() >= (in_strips ? op.strip_tiling() : op.tiling()).workspace);
  int64_t columns = 0;
  for (const LowRank& adapter : op.adapters) columns += adapter.basis.cols;
  const int products = op.projected && op.coefficients ? 2 : 1;
  return {products == 2  ? "adapter, output side"
          : op.projected ? "adapter, forward"
                         : "adapter, input side",
          bytes_of(op.x.columns(0, std::min(columns, op.x.cols))),
          2. * products * static_cast<double>(op.x.rows) * elements};
}

void check_bounded(const AlsoCoded& coded, const Tensor& x, const Tensor& largest) {
  FLOE_CHECK(!coded || (coded.codes.dtype == DType::E4M3 && coded.only && x.cols == coded.codes.cols));
  FLOE_CHECK(!coded || is_list(largest, DType::F32, x.rows));
}

Work work_of(const AdaptedSwiGlu& op) {
  check_bounded(op.activate.coded, op.activate.out, op.x_largest);
  FLOE_CHECK(is_gated(op.activate.kind) && op.down.suits_strips() && op.down.adapters.size() == 1);
  return {"activation", work_of(op.activate).bytes, work_of(op.down, true).flops};
}

Work work_of(const AdaptedSwiGluBackward& op) {
  for (const Tensor& largest : {op.x_largest, op.d_out_largest})
    check_bounded(op.activate.coded, op.activate.x, largest);
  FLOE_CHECK(is_gated(op.activate.kind) && op.down.suits_strips() && op.down.adapters.size() == 1);
  FLOE_CHECK(op.up.suits_strips() && op.up.adapters.size() == 2 && op.up.adapters.rank() == op.down.adapters.rank());
  return {"activation backward", work_of(op.activate).bytes - bytes_of(op.activate.d_out),
          work_of(op.down, true).flops + work_of(op.up, true).flops};
}

Work work_of(const Expand& op) {
  FLOE_CHECK(op.coefficients.rows == op.out.rows && absent_or_like(op.addend, op.out));
  FLOE_CHECK(absent_or_like(op.frozen, op.addend));
  const double elements = check_adapters(op.adapters, op.out.cols, op.coefficients.cols);
  return {"adapter, unfolded", bytes_of(op.out, op.addend, op.frozen), 2 * static_cast<double>(op.out.rows) * elements};
}

Work work_of(const MagnitudeGain& op) {
  const int64_t rows = op.matrix.rows, rank = op.a.rows;
  FLOE_CHECK(op.a.cols == op.matrix.cols && op.b.shaped(rank, rows) && op.gain.shaped(1, rows));
  FLOE_CHECK(is_list(op.magnitudes, DType::F32, rows) && is_list(op.norms, DType::F32, rows));
  return {"magnitudes", stack_of({&op.matrix, 1}).bytes, 2. * static_cast<double>(rows * op.a.size()), 40e12};
}

Work work_of(const MagnitudeGradient& op) {
  FLOE_CHECK(op.gradient.dtype == DType::F32 && is_list(op.norms, DType::F32, op.gradient.cols));
  return {"magnitudes", 3 * bytes_of(op.norms)};
}

Work work_of(const ScaleColumns& op) {
  FLOE_CHECK(op.out.shaped_like(op.x) && absent_or_like(op.addend, op.x));
  FLOE_CHECK((!op.gain || op.gain.shaped(1, op.x.cols)) && (!op.bias || op.bias.shaped(1, op.x.cols)));
  return {"column scaling", bytes_of(op.x, op.addend, op.out)};
}

Work work_of(const ScaleColumnsBackward& op) {
  FLOE_CHECK(op.d_out.shaped_like(op.x) && op.gain.shaped(1, op.x.cols) && is_list(op.d_gain, DType::F32, op.x.cols));
  FLOE_CHECK(op.workspace.shaped(ScaleColumnsBackward::kPartials, op.x.cols));
  return {"column scaling backward", 3 * bytes_of(op.x)};
}

// Counts every sequence as if its keys were of the mean length.
Work work_of(const Attention& op) {
  FLOE_CHECK(op.q.cols % op.head_size == 0 && op.k.cols % op.head_size == 0 && op.heads() % op.key_heads() == 0);
  FLOE_CHECK(op.v.shaped_like(op.k) && op.out.shaped_like(op.q) && op.statistics.shaped(op.heads(), 2 * op.q.rows));
  if (op.q.rows == 0) return {};
  FLOE_CHECK(op.queries.ranges.shaped_like(op.keys.ranges));
  op.for_each_join(
      [&](const ScatterRows& join) { FLOE_CHECK(work_of(join).bytes > 0 && join.from.rows == op.q.rows); });
  const Scoring& scoring = op.scoring;
  FLOE_CHECK((op.causal || scoring.window == 0) &&
             (!scoring.bias || (scoring.bias.cols == op.heads() && scoring.soft_cap == 0)));
  const double keys = static_cast<double>(op.keys.total) / static_cast<double>(op.keys.ranges.rows);
  const double window = scoring.window > 0 ? std::min(keys, static_cast<double>(scoring.window)) : keys;
  const double pairs = static_cast<double>(op.queries.total) * (op.causal ? window - window * window / keys / 2 : keys);
  return {"attention", 2 * bytes_of(op.q, op.k.row_range(0, std::min(op.keys.total, op.k.rows))),
          4 * pairs * static_cast<double>(op.q.cols), op.head_size > 64 ? 460e12 : 370e12};
}

Work work_of(const AttentionBackward& op) {
  const Attention& forward = op.forward;
  FLOE_CHECK(op.d_out.shaped_like(forward.q) && op.d_q.shaped_like(forward.q));
  FLOE_CHECK(op.d_k.shaped_like(forward.k) && op.d_v.shaped_like(forward.k));
  FLOE_CHECK(!op.rope_frequencies || is_list(op.rope_frequencies, DType::F32, forward.head_size / 2));
  FLOE_CHECK(!op.kept_scores || op.kept_scores.shaped(op.kept_rows(), AttentionBackward::KeptTile::kQueries));
  const bool projects = !op.project.adapters.empty();
  FLOE_CHECK(!projects || (op.project.x.data == forward.out.data && !op.project.projected));
  const Work work = work_of(forward);
  const double rate = op.kept_scores ? 400e12 : forward.head_size > 64 ? 355e12 : 315e12;
  return {
      "attention backward", 2 * work.bytes, 2.5 * work.flops, rate, false, projects ? work_of(op.project).bytes : 0};
}

Work work_of(const SplitHeads& op) {
  FLOE_CHECK(op.pairs.shaped(op.heads.rows, 2 * op.heads.cols) && op.heads.cols % op.head_size == 0);
  return {"copy", 2 * bytes_of(op.heads)};
}

Work work_of(const GateHeads& op) {
  FLOE_CHECK(op.out.shaped_like(op.x) && absent_or_like(op.d_pairs, op.pairs));
  return {"activation", (op.d_pairs ? 2.5 : 1.5) * work_of(SplitHeads{op.pairs, op.x, op.head_size}).bytes};
}

Work work_of(const Sum& op) {
  FLOE_CHECK(op.x.dense() && is_list(op.total, DType::F32, 1) && is_list(op.workspace, DType::F32, Sum::kPartials));
  return {"optimiser", bytes_of(op.x)};
}

Work work_of(const AdamW& op) {
  for (const Tensor& state : {op.gradients, op.momentum, op.variance, op.working, op.importance, op.uncertainty}) {
    FLOE_CHECK(absent_or_like(state, op.parameters));
  }
  return {"optimiser", 8 * bytes_of(op.parameters) + bytes_of(op.working) + 4 * bytes_of(op.importance)};
}

Work work_of(const GateAdaLora& op) { return check_adalora(op.modules, op.working); }
Work work_of(const AdaLoraGradient& op) { return check_adalora(op.modules, op.parameters); }
Work work_of(const AdaLoraScores& op) { return check_adalora(op.modules, op.importance); }

}  // namespace

Work checked_work(const Op& op) {
  return std::visit([](const auto& chosen) { return work_of(chosen); }, op);
}

}  // namespace floe::ops

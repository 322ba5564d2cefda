#include <cblas.h>
#include <omp.h>

#include <algorithm>

#include "kernels/cpu/cpu.h"
#include "kernels/formulas.h"

namespace floe::cpu {
namespace {

// Calls body(first, count) on each thread, for its share of 0...total.
template <class Body>
void share_out(int64_t total, const Body& body) {
#pragma omp parallel
  {
    const int64_t share = round_up(ceil_div(total, omp_get_num_threads()), kVector);
    const int64_t first = share * omp_get_thread_num();
    if (first < total) body(first, std::min(share, total - first));
  }
}

// out = bias + addend, before a product is added to it. Returns that product's beta.
float prefill(const Tensor& out, const Tensor& bias, const Tensor& addend) {
  if (!bias && !addend) return 0;
  const auto* shift = bias.row<float>();
#pragma omp parallel for
  for (int64_t r = 0; r < out.rows; ++r) {
    const auto* from = addend.row<float>(r);
    auto* to = out.row<float>(r);
    for (int64_t c = 0; c < out.cols; ++c) to[c] = (from != nullptr ? from[c] : 0) + (shift != nullptr ? shift[c] : 0);
  }
  return 1;
}

// to (+)= mask * from
void apply_dropout(const ops::Dropout& dropout, uint32_t key, const Tensor& from, const Tensor& to, bool add) {
#pragma omp parallel for
  for (int64_t r = 0; r < from.rows; ++r) {
    const uint32_t row_key = dropout.token_keys.row<uint32_t>()[r] ^ key;
    const auto* in = from.row<float>(r);
    auto* out = to.row<float>(r);
    for (int64_t c = 0; c < from.cols; c += 2) {
      const uint32_t mask = dropout_mask(row_key, c / 2, dropout.threshold);
      out[c] = (add ? out[c] : 0) + ((mask & 1) != 0 ? in[c] : 0);
      out[c + 1] = (add ? out[c + 1] : 0) + (mask >> 16 != 0 ? in[c + 1] : 0);
    }
  }
}

FLOE_WIDE float dot(const float* a, const float* b, int64_t count) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

}  // namespace

void gemm(const Tensor& a, bool a_transposed, const Tensor& b, bool b_transposed, const Tensor& out, float alpha,
          float beta) {
  cblas_sgemm(CblasRowMajor, a_transposed ? CblasTrans : CblasNoTrans, b_transposed ? CblasTrans : CblasNoTrans,
              out.rows, out.cols, a_transposed ? a.rows : a.cols, alpha, a.row<float>(), a.stride, b.row<float>(),
              b.stride, beta, out.row<float>(), out.stride);
}

void run(const ops::Matmul& op) {
  const float beta = prefill(op.out, op.bias, op.addend);
  share_out(op.out.cols, [&](int64_t first, int64_t count) {
    const Tensor w = op.backward ? op.w.columns(first, count) : op.w.row_range(first, count);
    gemm(op.x, false, w, !op.backward, op.out.columns(first, count), 1, beta);
  });
}

void run(const ops::QuantMatmul& op) {
  const bool add = prefill(op.out, op.bias, op.addend) != 0;
  int64_t column = 0;
  for (const QuantMatrix& matrix : op.matrices) {
    share_out(matrix.rows, [&](int64_t first, int64_t count) {
      const Temporary weights(1, matrix.cols);
      for (int64_t n = first; n < first + count; ++n) {
        dequantize_row(matrix, n, weights.values.get());
        for (int64_t r = 0; r < op.x.rows; ++r) {
          float& out = op.out.row<float>(r)[column + n];
          out = (add ? out : 0) + dot(op.x.row<float>(r), weights.values.get(), matrix.cols);
        }
      }
    });
    column += matrix.rows;
  }
  if (op.b.empty()) return;
  const Temporary low_rank(op.x.rows, op.a.rows);
  gemm(op.x, false, op.a, true, low_rank.view, op.scale);
  run(ops::Expand{low_rank.view, op.b, {}, op.out, op.out});
}

void run(const ops::Project& op) {
  run(op.fold);
  for (const ops::LowRank& adapter : op.adapters) {
    const int64_t rank = adapter.basis.rows;
    Tensor x = op.x.columns(adapter.column, adapter.basis.cols);
    const Temporary masked(op.dropout.token_keys ? x.rows : 0, x.cols);
    if (op.dropout.token_keys) {
      apply_dropout(op.dropout, adapter.dropout_key, x, masked.view, false);
      x = masked.view;
    }
    if (op.projected) {
      const Tensor projected = op.projected.columns(adapter.slot, rank);
      share_out(x.rows, [&](int64_t first, int64_t count) {
        gemm(x.row_range(first, count), false, adapter.basis, true, projected.row_range(first, count), op.scale);
      });
      if (op.kept) run(ops::Copy{projected, op.kept.columns(adapter.slot, rank)});
    }
    if (op.coefficients) {
      share_out(x.cols, [&](int64_t first, int64_t count) {
        gemm(op.coefficients.columns(adapter.slot, rank), true, x.columns(first, count), false,
             adapter.gradient.columns(first, count), 1, 1);
      });
    }
  }
}

void run(const ops::AdaptedSwiGlu& op) {
  run(op.activate);
  run(op.down);
  const ops::AlsoCoded& coded = op.activate.coded;
  if (!coded) return;
  std::ranges::transform(std::span(op.x_largest.row<float>(), coded.scales.cols), coded.scales.row<float>(),
                         swiglu_scale);
  write_codes(op.activate.out, coded);
}

void run(const ops::AdaptedSwiGluBackward& op) {
  run(op.activate);
  run(op.down);
  run(op.up);
  const ops::AlsoCoded& coded = op.activate.coded;
  if (!coded) return;
  for (int64_t row = 0; row < coded.scales.cols; ++row)
    coded.scales.row<float>()[row] =
        swiglu_gradient_scale(op.x_largest.row<float>()[row], op.d_out_largest.row<float>()[row]);
  write_codes(op.activate.x, coded);
}

void run(const ops::Expand& op) {
  if (prefill(op.out, {}, op.addend) == 0) run(ops::Zero{op.out});
  for (int64_t r = 0; r < op.frozen.rows; ++r) {
    for (int64_t c = 0; c < op.frozen.cols; ++c) op.out.row<float>(r)[c] += op.frozen.row<float>(r)[c];
  }
  const bool masked = static_cast<bool>(op.dropout.token_keys);
  for (const ops::LowRank& adapter : op.adapters) {
    const Tensor out = op.out.columns(adapter.column, adapter.basis.cols);
    const Temporary update(masked ? out.rows : 0, out.cols);
    share_out(out.rows, [&](int64_t first, int64_t count) {
      gemm(op.coefficients.columns(adapter.slot, adapter.basis.rows).row_range(first, count), false, adapter.basis,
           false, (masked ? update.view : out).row_range(first, count), 1, masked ? 0 : 1);
    });
    if (masked) apply_dropout(op.dropout, adapter.dropout_key, update.view, out, true);
  }
}

}  // namespace floe::cpu

#include <algorithm>
#include <cstring>

#include "kernels/cpu/cpu.h"
#include "kernels/position_rules.h"

namespace floe::cpu {
namespace {

std::byte* row_bytes(const Tensor& tensor, int64_t row) { return tensor.row_range(row, 1).data; }

struct Moments {
  float mean, inverse_deviation;
};

Moments moments_of(const ops::NormWeights& weights, const float* x) {
  const int64_t width = weights.weight.cols;
  float sum = 0, squares = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t c = 0; c < width; ++c) sum += x[c];
  const float mean = weights.bias ? sum / width : 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t c = 0; c < width; ++c) squares += (x[c] - mean) * (x[c] - mean);
  return {mean, 1 / std::sqrt(squares / width + weights.epsilon)};
}

void normalize(const ops::NormWeights& weights, const float* x, Moments moments, float* out,
               const float* addend = nullptr) {
  const float *weight = weights.weight.row<float>(), *bias = weights.bias.row<float>();
  for (int64_t c = 0; c < weights.weight.cols; ++c) {
    const float own = (x[c] - moments.mean) * moments.inverse_deviation * (weight[c] + weights.offset) +
                      (bias != nullptr ? bias[c] : 0);
    out[c] = addend != nullptr ? addend[c] + own : own;
  }
}

template <ops::Activation kKind>
FLOE_WIDE void activate_row(const float* x, float* out, int64_t width) {
#pragma omp simd
  for (int64_t c = 0; c < width; ++c) out[c] = activated<kKind>(x[c]).value * (is_gated(kKind) ? x[width + c] : 1);
}

// `rebuilt` may be d_out.
template <ops::Activation kKind>
FLOE_WIDE void activate_row_backward(float* x, const float* d_out, float* rebuilt, int64_t width) {
#pragma omp simd
  for (int64_t c = 0; c < width; ++c) {
    const Activated gate = activated<kKind>(x[c]);
    const float up = is_gated(kKind) ? x[width + c] : 1;
    x[c] = d_out[c] * up * gate.slope;
    if (is_gated(kKind)) x[width + c] = d_out[c] * gate.value;
    rebuilt[c] = gate.value * up;
  }
}

}  // namespace

FLOE_WIDE float exponentiate(float* values, int64_t count, float shift) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) {
    values[i] = fast_exp(values[i] - shift);
    sum += values[i];
  }
  return sum;
}

FLOE_WIDE float maximum(const float* values, int64_t count) {
  float largest = values[0];
#pragma omp simd reduction(max : largest)
  for (int64_t i = 0; i < count; ++i) largest = values[i] > largest ? values[i] : largest;
  return largest;
}

void run(const ops::Zero& op) {
  for (int64_t r = 0; r < op.out.rows; ++r) std::memset(row_bytes(op.out, r), 0, op.out.cols * size_of(op.out.dtype));
}

void run(const ops::Copy& op) {
#pragma omp parallel for
  for (int64_t r = 0; r < op.to.rows; ++r) {
    convert_floats(row_bytes(op.from, r), op.from.dtype, row_bytes(op.to, r), op.to.dtype, op.to.cols);
  }
}

void run(const ops::Scale& op) {
  const float factor = op.factor * (op.scalar ? *op.scalar.row<float>() : 1);
#pragma omp parallel for
  for (int64_t r = 0; r < op.x.rows; ++r) {
    const float *x = op.x.row<float>(r), *addend = op.addend ? op.addend.row<float>(r) : nullptr;
    auto* out = op.out.row<float>(r);
    for (int64_t c = 0; c < op.x.cols; ++c) {
      const float product = op.soft_cap > 0 ? soft_capped(factor * x[c], op.soft_cap).value : factor * x[c];
      out[c] = addend != nullptr ? addend[c] + product : product;
    }
  }
}

void run(const ops::RandomNormal& op) {
#pragma omp parallel for
  for (int64_t i = 0; i < op.out.size(); ++i) {
    const float value = op.deviation * random_normal(subkey(op.key, i));
    convert_floats(&value, DType::F32, op.out.data + i * size_of(op.out.dtype), op.out.dtype, 1);
  }
}

void run(const ops::GatherRows& op) {
#pragma omp parallel for
  for (int64_t r = 0; r < op.out.rows; ++r) {
    const int32_t index = op.index.row<int32_t>()[r];
    const float weight = op.weights ? op.weights.row<float>()[r] : 1;
    auto* out = op.out.row<float>(r);
    if (!op.add) std::fill_n(out, op.out.cols, 0.F);
    if (index < 0) continue;
    const auto* from = op.table.row<float>(index);
    for (int64_t c = 0; c < op.out.cols; ++c) out[c] += weight * from[c];
  }
}

void run(const ops::ScatterRows& op) {
  for (int64_t r = 0; r < op.from.rows; ++r) {
    std::copy_n(op.from.row<float>(r), op.from.cols, op.table.row<float>(op.index.row<int32_t>()[r]));
  }
}

void run(const ops::Norm& op) {
#pragma omp parallel for
  for (int64_t r = 0; r < op.x.rows; ++r) {
    for (int64_t group = 0; group < op.x.cols; group += op.weights.weight.cols) {
      const float* x = op.x.row<float>(r) + group;
      normalize(op.weights, x, moments_of(op.weights, x), op.out.row<float>(r) + group,
                op.addend ? op.addend.row<float>(r) + group : nullptr);
    }
  }
  if (op.coded) run(ops::CodeRows{op.out, op.coded});
}

// With n the normalised row and g = d_out * weight: d_x = (g - mean(g) - n * mean(g * n)) / deviation.
void run(const ops::NormBackward& op) {
  const int64_t width = op.weights.weight.cols;
  const auto* stored = op.weights.weight.row<float>();
  const auto weight = [&](int64_t c) { return stored[c] + op.weights.offset; };
#pragma omp parallel for
  for (int64_t r = 0; r < op.x.rows; ++r) {
    for (int64_t group = 0; group < op.x.cols; group += width) {
      const float *x = op.x.row<float>(r) + group, *d_out = op.d_out.row<float>(r) + group;
      float* d_x = op.d_x.row<float>(r) + group;
      const Moments moments = moments_of(op.weights, x);
      const auto normalised = [&](int64_t c) { return (x[c] - moments.mean) * moments.inverse_deviation; };
      float sum = 0, dot = 0;
#pragma omp simd reduction(+ : sum, dot)
      for (int64_t c = 0; c < width; ++c) {
        sum += d_out[c] * weight(c);
        dot += d_out[c] * weight(c) * normalised(c);
      }
      const float mean = op.weights.bias ? sum / width : 0;
      for (int64_t c = 0; c < width; ++c) {
        const float own = (d_out[c] * weight(c) - mean - normalised(c) * dot / width) * moments.inverse_deviation;
        d_x[c] = op.add ? d_x[c] + own : own;
      }
      if (op.out) normalize(op.weights, x, moments, op.out.row<float>(r) + group);
    }
  }
}

void run(const ops::Rope& op) {
  if (op.norm.x) run(op.norm);
  const RopeRule rule(op);
#pragma omp parallel for
  for (int64_t r = 0; r < op.x.rows; ++r) {
    auto* row = op.x.row<float>(r);
    for (int pair = 0; pair < rule.pairs; ++pair) {
      float cos = 0, sin = 0;
      rule.turn(r, pair, cos, sin);
      for (int64_t c = pair; c < op.x.cols; c += rule.head_size) {
        const float low = row[c], high = row[c + rule.pairs];
        row[c] = low * cos - high * sin;
        row[c + rule.pairs] = high * cos + low * sin;
      }
    }
  }
}

void run(const ops::Activate& op) {
  with_activation(op.kind, [&](auto kind) {
#pragma omp parallel for
    for (int64_t r = 0; r < op.x.rows; ++r)
      activate_row<decltype(kind)::value>(op.x.row<float>(r), op.out.row<float>(r), op.out.cols);
  });
  if (op.coded) run(ops::CodeRows{op.out, op.coded});
}

void run(const ops::ActivateBackward& op) {
#pragma omp parallel
  {
    const Temporary unused(1, op.d_out.cols);
#pragma omp for
    for (int64_t r = 0; r < op.x.rows; ++r) {
      auto* d_out = op.d_out.row<float>(r);
      with_activation(op.kind, [&](auto kind) {
        activate_row_backward<decltype(kind)::value>(op.x.row<float>(r), d_out,
                                                     op.rebuild ? d_out : unused.values.get(), op.d_out.cols);
      });
    }
  }
  if (op.coded) run(ops::CodeRows{op.x, op.coded});
}

void run(const ops::Unfold& op) {
#pragma omp parallel for
  for (int64_t r = 0; r < op.out.rows; ++r) {
    auto* out = op.out.row<float>(r);
    for (int64_t k = 0; k < 3; ++k) {
      const int64_t frame = r * op.step % op.frames + k - 1;
      const float* x = frame >= 0 && frame < op.frames ? op.x.row<float>(r * op.step + k - 1) : nullptr;
      for (int64_t c = 0; c < op.x.cols; ++c) out[3 * c + k] = x != nullptr ? x[c] : 0;
    }
  }
}

void run(const ops::FindLargest& op) {
#pragma omp parallel for
  for (int64_t r = 0; r < op.x.rows; ++r) {
    const auto* x = op.x.row<float>(r);
    op.columns.row<float>()[r] =
        static_cast<float>((std::find(x, x + op.x.cols, maximum(x, op.x.cols)) - x) % op.x.cols);
  }
}

void run(const ops::CrossEntropy& op) {
#pragma omp parallel for
  for (int64_t r = 0; r < op.logits.rows; ++r) {
    auto* logits = op.logits.row<float>(r);
    const int32_t target = op.targets.row<int32_t>()[r];
    std::vector<float> slopes(op.soft_cap > 0 ? op.vocabulary : 0);
    for (size_t c = 0; c < slopes.size(); ++c) {
      const Activated capped = soft_capped(logits[c], op.soft_cap);
      logits[c] = capped.value;
      slopes[c] = capped.slope;
    }
    const float largest = maximum(logits, op.vocabulary), chosen = logits[target];
    const float sum = exponentiate(logits, op.vocabulary, largest);
    op.losses.row<float>()[r] = std::log(sum) + (largest - chosen);
    if (!op.gradient) continue;
    for (int64_t c = 0; c < op.vocabulary; ++c) logits[c] *= 1 / sum;
    std::fill(logits + op.vocabulary, logits + op.logits.cols, 0.F);
    logits[target] -= 1;
    for (size_t c = 0; c < slopes.size(); ++c) logits[c] *= slopes[c];
  }
}

}  // namespace floe::cpu

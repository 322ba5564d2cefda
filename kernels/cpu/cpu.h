#pragma once

// The CPU's ops: fp32, threaded by OpenMP, each thread calling a single-threaded BLAS.

#include <memory>

#include "kernels/ops/op.h"

// For a function whose loops gain from wider vectors than the build's baseline.
#if defined(__x86_64__) && !defined(__clang__) && __GNUC__ >= 12
#define FLOE_WIDE __attribute__((target_clones("arch=x86-64-v3", "default")))
#elif defined(__x86_64__) && !defined(__clang__)  // GCC 11 cannot dispatch on a level
#define FLOE_WIDE __attribute__((target_clones("avx2", "default")))
#else
#define FLOE_WIDE
#endif

namespace floe::cpu {

void run(const ops::Zero& op);
void run(const ops::Copy& op);
void run(const ops::Scale& op);
void run(const ops::RandomNormal& op);
void run(const ops::GatherRows& op);
void run(const ops::ScatterRows& op);
void run(const ops::MatchTokens& op);
void run(const ops::PickColumns& op);
void run(const ops::AddColumns& op);
void run(const ops::Norm& op);
void run(const ops::NormBackward& op);
void run(const ops::Rope& op);
void run(const ops::Activate& op);
void run(const ops::ActivateBackward& op);
void run(const ops::Unfold& op);
void run(const ops::FindLargest& op);
void run(const ops::CrossEntropy& op);
void run(const ops::Quantize& op);
void run(const ops::PackScales& op);
void run(const ops::Fold& op);
void run(const ops::Dequantize& op);
void run(const ops::CodeRows& op);
void run(const ops::CodeWeights& op);
void run(const ops::CodedMatmul& op);
void run(const ops::Matmul& op);
void run(const ops::QuantMatmul& op);
void run(const ops::Project& op);
void run(const ops::AdaptedSwiGlu& op);
void run(const ops::AdaptedSwiGluBackward& op);
void run(const ops::Expand& op);
void run(const ops::MagnitudeGain& op);
void run(const ops::MagnitudeGradient& op);
void run(const ops::ScaleColumns& op);
void run(const ops::ScaleColumnsBackward& op);
void run(const ops::Attention& op);
void run(const ops::AttentionBackward& op);
void run(const ops::SplitHeads& op);
void run(const ops::GateHeads& op);
void run(const ops::Route& op);
void run(const ops::RouteBackward& op);
void run(const ops::Combine& op);
void run(const ops::CombineBackward& op);
void run(const ops::ExpandExperts& op);
void run(const ops::GroupedMatmul& op);
void run(const ops::GroupedGradient& op);
void run(const ops::ClampedGlu& op);
void run(const ops::Convolve& op);
void run(const ops::ConvolveBackward& op);
void run(const ops::DeltaRule& op);
void run(const ops::DeltaRuleBackward& op);
void run(const ops::Sum& op);
void run(const ops::AdamW& op);
void run(const ops::GateAdaLora& op);
void run(const ops::AdaLoraGradient& op);
void run(const ops::AdaLoraScores& op);

// out = alpha * a b + beta * out on the calling thread, where a and b may be stored transposed.
void gemm(const Tensor& a, bool a_transposed, const Tensor& b, bool b_transposed, const Tensor& out, float alpha = 1,
          float beta = 0);

// Replaces each of `count` values by exp(value - shift), and returns their sum.
float exponentiate(float* values, int64_t count, float shift);
float maximum(const float* values, int64_t count);
void dequantize_row(const QuantMatrix& matrix, int64_t row, float* out);
// With the scales that `coded` has.
void write_codes(const Tensor& x, const ops::CodedRows& coded);
float largest_magnitude(const float* values, int64_t count);

// A host matrix for an op's own use.
struct Temporary {
  Temporary(int64_t rows, int64_t cols);
  std::unique_ptr<float[]> values;
  Tensor view;
};

}  // namespace floe::cpu

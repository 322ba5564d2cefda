#pragma once

// The GPU's ops. All run on the main thread's default stream; `dtype` is the compute type, BF16 or F16.

#include <cuda_runtime.h>

#include "kernels/ops/op.h"

namespace floe::cuda {

void check(cudaError_t status);

inline cudaStream_t stream() { return cudaStreamPerThread; }

// What the kernels on the open GPU were compiled for, such as 75 or 90; 0 if none can run there.
int kernel_architecture();

void run(const ops::Copy& op, DType dtype);
void run(const ops::Scale& op, DType dtype);
void run(const ops::RandomNormal& op, DType dtype);
void run(const ops::GatherRows& op, DType dtype);
void run(const ops::ScatterRows& op, DType dtype);
void run(const ops::MatchTokens& op, DType dtype);
void run(const ops::PickColumns& op, DType dtype);
void run(const ops::AddColumns& op, DType dtype);
void run(const ops::Norm& op, DType dtype);
void run(const ops::NormBackward& op, DType dtype);
void run(const ops::Rope& op, DType dtype);
void run(const ops::Activate& op, DType dtype);
void run(const ops::ActivateBackward& op, DType dtype);
void run(const ops::Unfold& op, DType dtype);
void run(const ops::FindLargest& op, DType dtype);
void run(const ops::CrossEntropy& op, DType dtype);
void run(const ops::Quantize& op, DType dtype);
void run(const ops::PackScales& op, DType dtype);
void run(const ops::Dequantize& op, DType dtype);
void run(const ops::CodeRows& op, DType dtype);
void run(const ops::CodeWeights& op, DType dtype);
bool multiply_deep(const ops::Matmul& op);  // false if the op or the GPU does not suit that
void run(const ops::QuantMatmul& op, DType dtype);
bool multiply_whole_rows(const ops::QuantMatmul& op, DType dtype);  // false if the op does not suit that
void add_partial_sums(const ops::QuantMatmul& op, DType dtype);
// While it takes a gradient from attention's output, it can find dot(out, d_out) for heads as wide as its tiles.
struct HeadDots {
  Tensor d_out, statistics;
};
void run(const ops::Project& op, DType dtype, const HeadDots& dots = {});
void run(const ops::ReadyOperand& op, DType dtype);  // these three only on Hopper
void ready_input(const ops::ReadyOperand& op, ops::ClusterTiling& tiling, DType dtype);
void run(const ops::InputGradient& op, DType dtype);
void run(const ops::AdaptedSwiGlu& op, DType dtype);
void run(const ops::AdaptedSwiGluBackward& op, DType dtype);
void run(const ops::Expand& op, DType dtype);
void run(const ops::MagnitudeGain& op, DType dtype);
void run(const ops::MagnitudeGradient& op, DType dtype);
void run(const ops::ScaleColumns& op, DType dtype);
void run(const ops::ScaleColumnsBackward& op, DType dtype);
void run(const ops::Attention& op, DType dtype);
void run_decoding(const ops::Attention& op, DType dtype);
void run(const ops::AttentionBackward& op, DType dtype, bool deterministic);
void run(const ops::SplitHeads& op, DType dtype);
void run(const ops::GateHeads& op, DType dtype);
void run(const ops::Route& op, DType dtype);
void run(const ops::RouteBackward& op, DType dtype);
void run(const ops::Combine& op, DType dtype);
void run(const ops::CombineBackward& op, DType dtype);
void run(const ops::ExpandExperts& op, DType dtype);
void run(const ops::GroupedMatmul& op, DType dtype);
void run(const ops::GroupedGradient& op, DType dtype);
void run(const ops::ClampedGlu& op, DType dtype);
void run(const ops::Convolve& op, DType dtype);
void run(const ops::ConvolveBackward& op, DType dtype);
void run(const ops::DeltaRule& op, DType dtype);
void run(const ops::DeltaRuleBackward& op, DType dtype);
void run(const ops::Sum& op, DType dtype);
void run(const ops::AdamW& op, DType dtype);
void run(const ops::GateAdaLora& op, DType dtype);
void run(const ops::AdaLoraGradient& op, DType dtype);
void run(const ops::AdaLoraScores& op, DType dtype);

// An owned CUDA event.
class Event {
 public:
  Event() : Event(false) {}
  explicit Event(bool timed) { check(cudaEventCreateWithFlags(&event_, timed ? 0 : cudaEventDisableTiming)); }
  ~Event() { cudaEventDestroy(event_); }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  void record(cudaStream_t on = stream()) { check(cudaEventRecord(event_, on)); }
  bool reached() const { return cudaEventQuery(event_) == cudaSuccess; }
  void wait() const { check(cudaEventSynchronize(event_)); }
  void hold(cudaStream_t waiter) const { check(cudaStreamWaitEvent(waiter, event_)); }
  double seconds_since(const Event& earlier) const {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, earlier.event_, event_));
    return milliseconds / 1e3;
  }

 private:
  cudaEvent_t event_ = nullptr;
};

}  // namespace floe::cuda

#include "kernels/cuda/common.cuh"
#include "kernels/formulas.h"

namespace floe::cuda {
namespace {

constexpr int kThreads = 256;
using Module = ops::AdaLoraModule;

const Module* modules_of(const ops::AdaLoraModules& modules) {
  return reinterpret_cast<const Module*>(modules.table.data);
}

// out[block] (+)= that block's share of the sum
__global__ void __launch_bounds__(1024) sum_kernel(const float* x, int64_t count, bool squares, float* out, bool add) {
  follow_previous_kernel();
  float sum = 0;
#pragma unroll 4
  for (int64_t i = blockIdx.x * 1024 + threadIdx.x; i < count; i += gridDim.x * 1024)
    sum += squares ? x[i] * x[i] : x[i];
  sum = reduce<1024>(sum, Add{});
  if (threadIdx.x == 0) out[blockIdx.x] = add ? out[blockIdx.x] + sum : sum;
}

template <class T>
__global__ void __launch_bounds__(kThreads) adamw_kernel(ops::AdamW op) {
  follow_previous_kernel();
  const int64_t i = static_cast<int64_t>(blockIdx.x) * kThreads + threadIdx.x;
  if (i < op.parameters.cols) reinterpret_cast<T*>(op.working.data)[i] = static_cast<T>(adamw_element(op, i));
}

// The next three have one block for each rank (x) of each module (y).
template <class T>
__global__ void __launch_bounds__(kThreads)
    gate_kernel(const Module* modules, const float* keep, float* parameters, T* working) {
  follow_previous_kernel();
  const Module module = modules[blockIdx.y];
  const float gate =
      parameters[module.e + blockIdx.x] * (keep != nullptr ? keep[blockIdx.y * gridDim.x + blockIdx.x] : 1);
  const int first = module.a + blockIdx.x * module.in;
  for (int i = first + threadIdx.x; i < first + module.in; i += kThreads)
    working[i] = static_cast<T>(gate * parameters[i]);
  __syncthreads();
  if (threadIdx.x == 0) parameters[module.e + blockIdx.x] = gate;
}

__global__ void __launch_bounds__(kThreads)
    gate_backward_kernel(const Module* modules, const float* parameters, float* gradients) {
  follow_previous_kernel();
  const Module module = modules[blockIdx.y];
  const float gate = parameters[module.e + blockIdx.x];
  const int first = module.a + blockIdx.x * module.in;
  float d_gate = 0;
  for (int i = first + threadIdx.x; i < first + module.in; i += kThreads) {
    d_gate += gradients[i] * parameters[i];
    gradients[i] *= gate;
  }
  d_gate = reduce<kThreads>(d_gate, Add{});
  if (threadIdx.x == 0) gradients[module.e + blockIdx.x] = d_gate;
}

__global__ void __launch_bounds__(kThreads)
    scores_kernel(const Module* modules, const float* importance, const float* uncertainty, float* scores) {
  follow_previous_kernel();
  const Module module = modules[blockIdx.y];
  const auto mean_score = [&](int start, int width) {
    const int first = start + blockIdx.x * width;
    float sum = 0;
    for (int i = first + threadIdx.x; i < first + width; i += kThreads) sum += importance[i] * uncertainty[i];
    return reduce<kThreads>(sum, Add{}) / static_cast<float>(width);
  };
  const float score = mean_score(module.e, 1) + mean_score(module.a, module.in) + mean_score(module.b, module.out);
  if (threadIdx.x == 0) scores[blockIdx.y * gridDim.x + blockIdx.x] = score;
}

// One block for A and one for B (x) of each module (y). With G = M M' - I, the gradient of |G| is 2 G M / |G|.
__global__ void __launch_bounds__(1024)
    penalty_kernel(const Module* modules, int rank, const float* parameters, float weight, float* gradients) {
  follow_previous_kernel();
  extern __shared__ float gram[];
  const Module module = modules[blockIdx.y];
  const int start = blockIdx.x == 0 ? module.a : module.b, width = blockIdx.x == 0 ? module.in : module.out;
  const float* matrix = parameters + start;
  float squares = 0;
  for (int entry = threadIdx.x / 32; entry < rank * rank; entry += 32) {
    const float *a = matrix + entry / rank * width, *b = matrix + entry % rank * width;
    float dot = 0;
    for (int c = threadIdx.x % 32 * 8; c < width; c += 32 * 8) {
      const Eight left = load(a + c), right = load(b + c);
      for (int i = 0; i < 8; ++i) dot += left[i] * right[i];
    }
    dot = reduce<32>(dot, Add{}) - (entry / rank == entry % rank ? 1.F : 0.F);
    if (threadIdx.x % 32 == 0) {
      gram[entry] = dot;
      squares += dot * dot;
    }
  }
  squares = reduce<1024>(squares, Add{});
  if (squares == 0) return;
  const float factor = 2 * weight / sqrtf(squares);
  for (int index = threadIdx.x * 8; index < rank * width; index += 1024 * 8) {
    Eight sum = load(gradients + start + index);
    for (int j = 0; j < rank; ++j) {
      const Eight row = load(matrix + j * width + index % width);
      for (int i = 0; i < 8; ++i) sum[i] += factor * gram[index / width * rank + j] * row[i];
    }
    store(gradients + start + index, sum);
  }
}

dim3 every_rank(const ops::AdaLoraModules& modules) { return dim3(modules.rank, modules.table.rows); }

}  // namespace

void run(const ops::Sum& op, DType) {
  const int64_t blocks = std::min(ops::Sum::kPartials, ceil_div(op.x.size(), 4096));
  float* partials = op.workspace.row<float>();
  launch(sum_kernel, blocks, 1024, 0, op.x.row<float>(), op.x.size(), op.squares, partials, false);
  launch(sum_kernel, 1, 1024, 0, partials, blocks, false, op.total.row<float>(), true);
}

void run(const ops::AdamW& op, DType dtype) {
  with_type(dtype,
            [&]<class T>(T) { launch(adamw_kernel<T>, ceil_div(op.parameters.cols, kThreads), kThreads, 0, op); });
}

void run(const ops::GateAdaLora& op, DType dtype) {
  with_type(dtype, [&]<class T>(T) {
    launch(gate_kernel<T>, every_rank(op.modules), kThreads, 0, modules_of(op.modules), op.keep.row<float>(),
           op.parameters.row<float>(), op.working.row<T>());
  });
}

void run(const ops::AdaLoraGradient& op, DType) {
  const int64_t rank = op.modules.rank;
  launch(gate_backward_kernel, every_rank(op.modules), kThreads, 0, modules_of(op.modules), op.parameters.row<float>(),
         op.gradients.row<float>());
  launch(penalty_kernel, dim3(2, op.modules.table.rows), 1024, rank * rank * sizeof(float), modules_of(op.modules),
         rank, op.parameters.row<float>(), op.penalty_weight, op.gradients.row<float>());
}

void run(const ops::AdaLoraScores& op, DType) {
  launch(scores_kernel, every_rank(op.modules), kThreads, 0, modules_of(op.modules), op.importance.row<float>(),
         op.uncertainty.row<float>(), op.scores.row<float>());
}

}  // namespace floe::cuda

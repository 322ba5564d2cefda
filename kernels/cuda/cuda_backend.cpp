#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <utility>

#include "kernels/cuda/cuda.h"
#include "kernels/cuda/eight_bit.h"
#include "kernels/cuda/host_copies.h"
#include "kernels/cuda/matmul.h"
#include "kernels/cuda/resident.h"
#include "kernels/gpu.h"

namespace floe {
namespace {

using cuda::check;

class CudaBackend final : public Backend {
 public:
  CudaBackend(DType dtype, bool deterministic)
      : Backend(dtype),
        deterministic_(deterministic),
        multiplier_(dtype, allocate(kGpuWorkspaceBytes).take(DType::U8, 1, kGpuWorkspaceBytes), !deterministic) {}

  Arena obtain(int64_t bytes) override {
    void* memory = nullptr;
    if (cudaMalloc(&memory, std::max<int64_t>(bytes, 1)) != cudaSuccess) {
      fail("cannot allocate {} MiB on the GPU ({}); if another program shares it, set --gpu-memory", bytes >> 20,
           cudaGetErrorString(cudaGetLastError()));
    }
    blocks_.emplace_back(memory, &cudaFree);
    return {static_cast<std::byte*>(memory), bytes};
  }

  // As a CUDA graph, once the key has come often enough to be worth making one.
  void run_repeated(const RepeatKey& key, const std::function<void()>& issue) override {
    constexpr size_t kMostKeys = 64;
    constexpr int kCallsBeforeCapture = 3;
    if (repeats_.size() >= kMostKeys && !repeats_.contains(key)) repeats_.clear();
    Repeat& repeat = repeats_[key];
    if (!repeat.graph && ++repeat.calls <= kCallsBeforeCapture) return issue();
    if (!repeat.graph) repeat.graph.reset(capture(issue));
    check(cudaGraphLaunch(repeat.graph.get(), cuda::stream()));
  }

  void upload(const void* host, const Tensor& to) override {
    FLOE_CHECK(to.dense());
    staging_.upload(static_cast<const std::byte*>(host), to.data, to.bytes());
  }

  void download(const Tensor& from, void* host) override {
    FLOE_CHECK(from.dense());
    staging_.download(from.data, static_cast<std::byte*>(host), from.bytes());
  }

  void synchronize() override { check(cudaStreamSynchronize(cuda::stream())); }

  void pin(std::span<std::byte> host) override {
    if (host.empty()) return;
    if (cudaHostRegister(host.data(), host.size(), cudaHostRegisterDefault) != cudaSuccess) {
      fail("cannot pin {} MiB of host memory ({}); lower --host-memory, or pass --offload none", host.size() >> 20,
           cudaGetErrorString(cudaGetLastError()));
    }
    pinned_.emplace_back(host.data(), &cudaHostUnregister);
  }

  size_t mark() override {
    if (marked_ == marks_.size()) marks_.emplace_back(true);
    marks_[marked_].record();
    return marked_++;
  }

  std::vector<double> take_marks() override {
    const size_t last = mark();
    synchronize();
    const double now = wall_seconds();
    std::vector<double> moments(last);
    for (size_t i = 0; i < last; ++i) moments[i] = now - marks_[last].seconds_since(marks_[i]);
    marked_ = 0;
    return moments;
  }

 private:
  struct Repeat {
    int calls = 0;
    std::unique_ptr<CUgraphExec_st, cudaError_t (*)(cudaGraphExec_t)> graph{nullptr, &cudaGraphExecDestroy};
  };

  cudaGraphExec_t capture(const std::function<void()>& issue) {
    check(cudaStreamBeginCapture(cuda::stream(), cudaStreamCaptureModeRelaxed));
    const bool tuning = std::exchange(multiplier_.tune, false);
    issue();
    multiplier_.tune = tuning;
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t ready = nullptr;
    check(cudaStreamEndCapture(cuda::stream(), &graph));
    check(cudaGraphInstantiate(&ready, graph));
    check(cudaGraphDestroy(graph));
    return ready;
  }

  void begin_copy(const Tensor& from, const Tensor& to, const Ticket& ticket) override {
    lanes_.at(ticket.direction).start(from, to, ticket.number);
  }
  void end_copy(const Ticket& ticket) override { lanes_.at(ticket.direction).await(ticket.number); }

  void execute(const ops::Op& op) override {
    std::visit([this](const auto& chosen) { dispatch(chosen); }, op);
  }

  template <class Op>
  void dispatch(const Op& op) {
    if constexpr (ops::Fused<Op>) {
      if (cuda::kernel_architecture() != 90) return op.for_each_part([this](const auto& part) { dispatch(part); });
    } else if constexpr (requires { op.coded; }) {
      if (op.coded) return cuda::run_coded(op, dtype());
    }
    cuda::run(op, dtype());
  }
  void dispatch(const ops::AttentionBackward& op) { cuda::run(op, dtype(), deterministic_); }
  void dispatch(const ops::Matmul& op) { multiplier_.run(op); }
  void dispatch(const ops::CodedMatmul& op) { multiplier_.run(op, dtype()); }
  static void dispatch(const ops::Zero& op) {
    const Tensor& out = op.out;
    const int64_t size = size_of(out.dtype);
    check(out.dense() ? cudaMemsetAsync(out.data, 0, out.bytes(), cuda::stream())
                      : cudaMemset2DAsync(out.data, out.stride * size, 0, out.cols * size, out.rows, cuda::stream()));
  }

  bool deterministic_;
  std::vector<std::unique_ptr<void, cudaError_t (*)(void*)>> blocks_;
  cuda::Multiplier multiplier_;
  cuda::Staging staging_;
  std::vector<std::unique_ptr<void, cudaError_t (*)(void*)>> pinned_;
  std::array<cuda::CopyLane, 2> lanes_;
  std::deque<cuda::Event> marks_;
  size_t marked_ = 0;
  std::map<RepeatKey, Repeat> repeats_;
};

}  // namespace

void cuda::check(cudaError_t status) {
  if (status != cudaSuccess) fail("CUDA: {}", cudaGetErrorString(status));
}

bool built_with_cuda() { return true; }

int gpu_count() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

int gpu_architecture(int index) {
  cudaDeviceProp properties{};
  if (index >= gpu_count() || cudaGetDeviceProperties(&properties, index) != cudaSuccess) return 0;
#ifdef FLOE_PLAIN_KERNELS
  return 52;
#else
  return properties.major * 10 + properties.minor;
#endif
}

std::string no_gpu_reason() {
  int count = 0;
  return fmt::format("CUDA finds no GPU ({})", cudaGetErrorString(cudaGetDeviceCount(&count)));
}

std::string cuda_versions() {
  const auto dotted = [](int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); };
  int driver = 0;
  cudaDriverGetVersion(&driver);
  return fmt::format("CUDA {}, {}", dotted(CUDART_VERSION), driver > 0 ? "driver for " + dotted(driver) : "no driver");
}

GpuInfo open_gpu(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index));
  const int architecture = properties.major * 10 + properties.minor;
  if (architecture < 50) {
    refuse(
        "GPU {} ({}) is sm_{}, and Floe needs Maxwell (sm_50) or later; choose another with --gpus, or pass --device "
        "cpu",
        index, properties.name, architecture);
  }
  check(cudaSetDevice(index));
  if (cuda::kernel_architecture() == 0) {
    refuse("this build has no kernels for GPU {} ({}); build again with `make CUDA_ARCHS={}`{}", index, properties.name,
           architecture, architecture < 75 ? " and CUDA 12, the last that compiles for it" : "");
  }
  size_t free = 0, total = 0;
  check(cudaMemGetInfo(&free, &total));
  return {properties.name, std::string(properties.uuid.bytes, sizeof(properties.uuid.bytes)),
          cuda::kernel_architecture(), static_cast<int64_t>(free),
          fmt::format("{:04x}:{:02x}:{:02x}", properties.pciDomainID, properties.pciBusID, properties.pciDeviceID)};
}

void leave_multiprocessors(int count) { cuda::multiprocessors_for_transfers = count; }

std::unique_ptr<Backend> make_gpu_backend(DType dtype, bool deterministic) {
  return std::make_unique<CudaBackend>(dtype, deterministic);
}

}  // namespace floe

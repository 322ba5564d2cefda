#include <nccl.h>

#include <cstdlib>
#include <deque>

#include "comm/transport.h"
#include "kernels/cuda/cuda.h"
#include "kernels/error.h"

namespace floe {
namespace {

void check_nccl(ncclResult_t result) {
  if (result != ncclSuccess) {
    fail("NCCL: {}. {} Set NCCL_DEBUG=WARN for more", ncclGetErrorString(result), ncclGetLastError(nullptr));
  }
}

ncclComm_t connect(const Group& group) {
  if (group.size() == 1) return nullptr;
  ncclUniqueId id{};
  if (group.rank() == 0) check_nccl(ncclGetUniqueId(&id));
  id = from_message<ncclUniqueId>(group.all_gather(as_message<ncclUniqueId>({&id, 1}), "connecting GPUs")[0])[0];
  ncclComm_t comm = nullptr;
  group.watchdog().begin_wait("connecting GPUs", group.others());
  check_nccl(ncclCommInitRank(&comm, group.size(), id, group.rank()));
  group.watchdog().end_wait();
  return comm;
}

// The host may block at any launch behind an unfinished transfer, so the deadline runs from the latest one to finish().
class NcclTransport final : public Transport {
 public:
  explicit NcclTransport(const Grid& grid)
      : grid_(grid), pipeline_(connect(grid.pipeline)), replicas_(connect(grid.replicas)), done_(kExchangesInFlight) {
    int least = 0, greatest = 0;
    cuda::check(cudaDeviceGetStreamPriorityRange(&least, &greatest));
    cuda::check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, greatest));
    grid.all.watchdog().set_probe([this] { return asynchronous_error(); });
    open_links();
  }

  // Communicators are left to the process's exit: after a failure, closing them can wait for ever.
  ~NcclTransport() override { grid_.all.watchdog().set_probe({}); }

  int64_t exchange(std::span<const Transfer> transfers) override {
    grid_.all.watchdog().begin_wait("passing a micro-batch along the pipeline", grid_.pipeline.others());
    computed_.record();
    computed_.hold(stream_);
    check_nccl(ncclGroupStart());
    for (const auto& [tensor, stage, send] : transfers) {
      check_nccl(send ? ncclSend(tensor.data, tensor.bytes(), ncclUint8, stage, pipeline_, stream_)
                      : ncclRecv(tensor.data, tensor.bytes(), ncclUint8, stage, pipeline_, stream_));
    }
    check_nccl(ncclGroupEnd());
    done_[started_ % kExchangesInFlight].record(stream_);
    return started_++;
  }

  void await(int64_t ticket) override {
    FLOE_CHECK(started_ - ticket <= kExchangesInFlight);
    done_[ticket % kExchangesInFlight].hold(cuda::stream());
  }

  void sum_over_replicas(const Tensor& floats) override {
    if (replicas_ == nullptr || floats.size() == 0) return;
    grid_.all.watchdog().begin_wait("summing gradients", grid_.replicas.others());
    check_nccl(ncclAllReduce(floats.data, floats.data, floats.size(), ncclFloat, ncclSum, replicas_, cuda::stream()));
  }

  void finish() override {
    cuda::check(cudaStreamSynchronize(cuda::stream()));
    grid_.all.watchdog().end_wait();
  }

 private:
  // NCCL connects a link at its first use, which would otherwise stall the middle of a schedule.
  void open_links() {
    constexpr int64_t kFloats = 1 << 20;
    void* memory = nullptr;
    cuda::check(cudaMalloc(&memory, 2 * kFloats * sizeof(float)));
    const Tensor both{static_cast<std::byte*>(memory), DType::F32, 2, kFloats, kFloats};
    cuda::check(cudaMemsetAsync(memory, 0, both.bytes(), cuda::stream()));
    const int stages = grid_.pipeline.size(), next = (grid_.stage() + 1) % stages;
    const int previous = (grid_.stage() + stages - 1) % stages;
    for (int turn = 0; turn < 2 && stages > 1; ++turn) {
      await(exchange(std::vector<Transfer>{{both.row_range(0, 1), turn == 0 ? next : previous, true},
                                           {both.row_range(1, 1), turn == 0 ? previous : next, false}}));
    }
    sum_over_replicas(both);
    finish();
    cuda::check(cudaFree(memory));
  }

  std::string asynchronous_error() const {
    for (ncclComm_t comm : {pipeline_, replicas_}) {
      ncclResult_t result = ncclSuccess;
      if (comm != nullptr) ncclCommGetAsyncError(comm, &result);
      if (result != ncclSuccess && result != ncclInProgress) return fmt::format("NCCL: {}", ncclGetErrorString(result));
    }
    return "";
  }

  const Grid& grid_;
  ncclComm_t pipeline_, replicas_;
  cudaStream_t stream_ = nullptr;
  cuda::Event computed_;
  std::deque<cuda::Event> done_;
  int64_t started_ = 0;
};

}  // namespace

std::unique_ptr<Transport> make_nccl_transport(const Grid& grid, bool gpu_shared, bool one_host) {
  if (gpu_shared) {
    setenv("NCCL_HOSTID", fmt::format("floe-rank-{}", grid.all.rank()).c_str(), 1);
    setenv("NCCL_IB_DISABLE", "1", 0);
    if (one_host) setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  }
  return std::make_unique<NcclTransport>(grid);
}

}  // namespace floe

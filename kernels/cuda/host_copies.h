#pragma once

// Copies between the host and the GPU.

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/cuda/cuda.h"

namespace floe::cuda {

// Pinned host memory through which copies pass, so that an upload neither waits for the GPU nor stalls it.
class Staging {
 public:
  Staging() { check(cudaMallocHost(&memory_, kSegments * kSegmentBytes)); }
  ~Staging() { cudaFreeHost(memory_); }
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  void upload(const std::byte* host, std::byte* device, int64_t bytes) {
    for (int64_t done = 0; done < bytes; done += kSegmentBytes) {
      const int64_t size = std::min(kSegmentBytes, bytes - done);
      std::byte* pinned = take(size);
      copy_on_host(pinned, host + done, size);
      check(cudaMemcpyAsync(device + done, pinned, size, cudaMemcpyHostToDevice, stream()));
    }
  }

  void download(const std::byte* device, std::byte* host, int64_t bytes) {
    for (int64_t done = 0; done < bytes; done += kSegmentBytes) {
      const int64_t size = std::min(kSegmentBytes, bytes - done);
      std::byte* pinned = take(size);
      check(cudaMemcpyAsync(pinned, device + done, size, cudaMemcpyDeviceToHost, stream()));
      check(cudaStreamSynchronize(stream()));
      copy_on_host(host + done, pinned, size);
      used_ = 0;  // all copies are done, and memory that was used lately is in the host's caches
    }
  }

 private:
  static constexpr int64_t kSegments = 4, kSegmentBytes = int64_t{16} << 20;

  // Threaded, since one core cannot fault in a mapped checkpoint as fast as the bus takes it. A clip's features, of up
  // to 0.8 MB, are not: threading their copy, while other cores read clips, slows Whisper by a fifth.
  static void copy_on_host(std::byte* to, const std::byte* from, int64_t bytes) {
    constexpr int64_t kPiece = int64_t{256} << 10;
#pragma omp parallel for if (bytes > 8 * kPiece)
    for (int64_t first = 0; first < bytes; first += kPiece) {
      std::memcpy(to + first, from + first, std::min(kPiece, bytes - first));
    }
  }

  std::byte* take(int64_t bytes) {
    if (used_ + bytes > kSegmentBytes) {
      copied_.at(segment_).record();
      segment_ = (segment_ + 1) % kSegments;
      copied_.at(segment_).wait();
      used_ = 0;
    }
    std::byte* start = static_cast<std::byte*>(memory_) + segment_ * kSegmentBytes + used_;
    used_ += round_up(bytes, 256);
    return start;
  }

  void* memory_ = nullptr;
  std::array<Event, kSegments> copied_;
  int64_t segment_ = 0, used_ = 0;
};

// A stream of copies that run beside the ops. They are numbered from 0.
class CopyLane {
 public:
  CopyLane() { check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking)); }
  ~CopyLane() {
    cudaStreamSynchronize(stream_);
    cudaStreamDestroy(stream_);
  }
  CopyLane(const CopyLane&) = delete;
  CopyLane& operator=(const CopyLane&) = delete;

  void start(const Tensor& from, const Tensor& to, int64_t number) {
    earlier_ops_.record();
    earlier_ops_.hold(stream_);
    check(cudaMemcpyAsync(to.data, from.data, from.bytes(), cudaMemcpyDefault, stream_));
    done_.at(number % done_.size()).record(stream_);
  }

  // For a copy whose event has been used again, this waits for a later one.
  void await(int64_t number) const { done_.at(number % done_.size()).hold(stream()); }

 private:
  cudaStream_t stream_ = nullptr;
  Event earlier_ops_;
  std::array<Event, 8> done_;
};

}  // namespace floe::cuda

#pragma once

#include <condition_variable>
#include <future>
#include <list>
#include <mutex>
#include <thread>
#include <vector>

#include "kernels/dtype.h"
#include "runtime/audio/window.h"

namespace floe {

// Turns windows into log-mel features ahead of the step that needs them. It holds one result for each prefetch() that
// has not been taken, and nothing else.
class FeatureLoader {
 public:
  FeatureLoader(int mel_bins, DType dtype, int threads);

  // Queues a window. One that is queued twice is to be taken twice.
  void prefetch(const Window& window);
  // [kMelFrames, mel_bins] of that type. Computed here if no worker has started on it. Throws what decoding it threw.
  std::vector<std::byte> take(const Window& window);

 private:
  struct Job {
    Window window;
    std::future<std::vector<std::byte>> features;  // set when a worker starts
  };

  std::vector<std::byte> compute(const Window& window) const { return floats_as(dtype_, window.features(log_mel_)); }
  void work(const std::stop_token& stop);

  const LogMel log_mel_;
  const DType dtype_;
  std::mutex mutex_;
  std::condition_variable_any queued_;
  std::list<Job> waiting_, started_;
  std::vector<std::jthread> workers_;  // last, so that they stop before the rest is destroyed
};

}  // namespace floe

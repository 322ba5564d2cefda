#include "runtime/audio/feature_loader.h"

#include <algorithm>

namespace floe {

FeatureLoader::FeatureLoader(int mel_bins, DType dtype, int threads) : log_mel_(mel_bins), dtype_(dtype) {
  for (int i = 0; i < threads; ++i) workers_.emplace_back([this](const std::stop_token& stop) { work(stop); });
}

void FeatureLoader::prefetch(const Window& window) {
  const std::lock_guard lock(mutex_);
  waiting_.push_back({window});
  queued_.notify_one();
}

std::vector<std::byte> FeatureLoader::take(const Window& window) {
  std::future<std::vector<std::byte>> features;
  {
    const std::lock_guard lock(mutex_);
    for (std::list<Job>* jobs : {&started_, &waiting_}) {
      const auto job =
          std::find_if(jobs->begin(), jobs->end(), [&](const Job& queued) { return queued.window == window; });
      if (job == jobs->end()) continue;
      features = std::move(job->features);
      jobs->erase(job);
      break;
    }
  }
  return features.valid() ? features.get() : compute(window);
}

void FeatureLoader::work(const std::stop_token& stop) {
  while (true) {
    std::unique_lock lock(mutex_);
    queued_.wait(lock, stop, [this] { return !waiting_.empty(); });
    if (stop.stop_requested()) return;
    started_.splice(started_.end(), waiting_, waiting_.begin());
    Job& job = started_.back();
    std::packaged_task<std::vector<std::byte>()> task([this, window = job.window] { return compute(window); });
    job.features = task.get_future();
    lock.unlock();
    task();
  }
}

}  // namespace floe

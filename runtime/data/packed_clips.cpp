#include "runtime/data/packed_clips.h"

#include <algorithm>

#include "kernels/tensor.h"

namespace floe {
namespace {

// A word or two is guessed from the clips before it in the window, which teaches little about hearing it alone.
bool is_brief(const Utterance* clip) { return clip->seconds < 2; }

}  // namespace

PackedClips::PackedClips(std::shared_ptr<const SpeechDataset> clips, std::vector<int64_t> chosen,
                         std::optional<uint64_t> seed)
    : clips_(std::move(clips)), lone_labeller_(clips_->labeller), shuffled_(seed.has_value()) {
  constexpr int64_t kSharedForEachLone = 3;
  constexpr int64_t kPlaces = 8;      // a brief clip takes two. After dozens of clips, a model may not stop at one
  constexpr size_t kOpenWindows = 8;  // of each language; a clip goes into the first that has room
  const WhisperLabeller& labeller = clips_->labeller;
  if (!labeller.tokens.has_timestamps())
    refuse("--packing needs timestamps, which this model's vocabulary lacks; leave it out");
  if (seed) shuffle(chosen, subkey(*seed, "packing"));
  struct Open {
    size_t window;
    int64_t places, samples, labels;
  };
  std::map<std::vector<int32_t>, std::vector<Open>> open;
  double seconds = 0;
  for (const int64_t index : chosen) {
    const Utterance& clip = clips_->utterances[index];
    if (clip.labels)
      refuse("{}: --packing needs a transcript, not 'labels'; leave out one of them", clip.place.location());
    const int64_t samples = samples_in_window(clip), alone = labeller.count_labels(std::array{&clip}, true);
    const int64_t own = alone - (std::ssize(clip.steering) - 1);  // less the language, the task and the end
    const int64_t places = is_brief(&clip) ? 2 : 1;
    std::vector<Open>& choices = open[clip.steering];
    auto found = std::ranges::find_if(choices, [&](const Open& one) {
      return one.places + places <= kPlaces && one.samples + samples <= kWindowSamples &&
             one.labels + own <= labeller.max_labels;
    });
    if (found == choices.end()) {
      if (choices.size() == (seed ? kOpenWindows : 1)) choices.erase(choices.begin());
      found = choices.insert(choices.end(), {windows_.size(), 0, 0, alone - own});
      windows_.emplace_back();
    }
    *found = {found->window, found->places + places, found->samples + samples, found->labels + own};
    windows_[found->window].push_back(&clip);
    seconds += clip.seconds;
  }
  int64_t shared_windows = 0;
  for (const std::vector<const Utterance*>& window : windows_) {
    if (window.size() == 1) continue;
    shared_.insert(shared_.end(), window.begin(), window.end());
    ++shared_windows;
  }
  const auto tokens = [&](const Utterance* clip) {
    return labeller.count_labels(std::array{clip}, false) + std::ssize(clip->earlier);
  };
  if (!shared_.empty()) std::swap(shared_[0], *std::ranges::max_element(shared_, {}, tokens));
  // A window of brief clips counts three times.
  lone_windows_ = ceil_div(shared_windows + std::ranges::count_if(shared_, is_brief) / 2, kSharedForEachLone);
  lone_labeller_.timestamp_share = 0;
  notes.summary = fmt::format("{} clips are packed into {} windows, {:.0f}% full; {} more each take one of them alone",
                              chosen.size(), windows_.size(),
                              100 * seconds / kWindowSeconds / static_cast<double>(windows_.size()), lone_windows_);
}

Example PackedClips::drawn(int64_t index, std::optional<uint64_t> key) const {
  if (index >= std::ssize(windows_)) {
    const auto place = static_cast<size_t>(key ? subkey(*key, "lone") % shared_.size() : 0);
    return lone_labeller_.example(std::array{shared_[place]}, key);
  }
  std::vector<const Utterance*> heard = windows_.at(index);
  if (key && shuffled_) shuffle(heard, subkey(*key, "order"));
  // The first clip's earlier text is the prompt.
  if (!key) std::ranges::sort(heard, std::greater(), [](const Utterance* clip) { return clip->earlier.size(); });
  return clips_->labeller.example(heard, key);
}

}  // namespace floe

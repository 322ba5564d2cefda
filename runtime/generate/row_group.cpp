#include "runtime/generate/row_group.h"

#include <algorithm>
#include <utility>

namespace floe {
namespace {

// While other rows have work, one does not hold up a round until its next window has been read from the disk.
constexpr int kRoundsToReadAudio = 6;

}  // namespace

int64_t RowGroup::rows() const {
  return std::ranges::count_if(places_, [](const Place& place) { return place.row.task != nullptr; });
}

void RowGroup::add(StartedRow row) {
  Place& place = *std::ranges::find_if(places_, [](const Place& one) { return one.row.task == nullptr; });
  place.row = std::move(row);
  place.encoded = nullptr;
}

std::optional<int64_t> RowGroup::free_cache_rows(int64_t count) const {
  const int64_t size = executor_.capacity().cache_rows;
  if (size == 0) return 0;
  std::vector<std::pair<int64_t, int64_t>> taken{{size, size}};
  for (const Place& place : places_) {
    if (place.search) taken.emplace_back(place.cache_start, place.lane_start(place.search->request.beams));
  }
  std::ranges::sort(taken);
  int64_t start = 0;
  for (const auto& [first, end] : taken) {
    if (first - start >= count) return start;
    start = end;
  }
  return std::nullopt;
}

// The earliest row first, so that a long one is not kept waiting for ever.
void RowGroup::start_searches() {
  int64_t tokens = 0;
  std::vector<Place*> ready;
  for (Place& place : places_) tokens += place.search ? std::ssize(place.search->beams()) : 0;
  for (Place& place : places_) {
    place.delay = tokens == 0 ? 0 : std::max(place.delay - 1, 0);
    if (place.row.waiting && place.delay == 0) ready.push_back(&place);
  }
  std::ranges::sort(ready, {}, [](const Place* place) { return place->row.index; });
  for (Place* place : ready) {
    std::optional<SearchRequest>& request = place->row.waiting;
    FLOE_CHECK(request.has_value());
    const std::optional<int64_t> start = free_cache_rows(request->beams * request->cached_tokens());
    const bool fits = start && tokens + std::ssize(request->prompt) <= executor_.capacity().tokens;
    FLOE_CHECK(fits || tokens > 0);
    if (!fits) return;
    tokens += std::ssize(request->prompt);
    place->cache_start = *start;
    place->search.emplace(std::move(*request));
    request.reset();
  }
}

PackedBatch RowGroup::start_round() {
  start_searches();
  PackedBatch batch;
  for (int64_t index = 0; index < std::ssize(places_); ++index) {
    Place& place = places_[index];
    if (!place.search) continue;
    const SearchRequest& request = place.search->request;
    for (const Search::Beam& beam : place.search->beams()) {
      const PackedBatch::CachePlace cached{place.lane_start(beam.lane), request.cached_tokens(),
                                           state_row(place, beam.lane)};
      if (beam.tokens.empty()) {
        batch.add_continuation(request.prompt, 0, cached);
      } else {
        batch.add_continuation({&beam.tokens.back(), 1}, std::ssize(request.prompt) + std::ssize(beam.tokens) - 1,
                               cached);
      }
      if (!request.source.empty())
        batch.add_source(request.source, 0, index * executor_.capacity().source_tokens, beam.tokens.empty());
      input_.add(batch, request.audio,
                 {.index = index, .encoded = std::exchange(place.encoded, request.audio) != request.audio});
    }
  }
  return batch;
}

int64_t RowGroup::proposals_size() const {
  int64_t size = 0;
  for (const Place& place : places_)
    size += place.search ? std::ssize(place.search->beams()) * place.search->proposal_size() : 0;
  return size;
}

std::vector<double> RowGroup::proposals(std::span<float> logits, int64_t row_stride, int64_t vocabulary) const {
  struct Slot {
    const Search* search;
    const Search::Beam* beam;
    int64_t offset;
  };
  std::vector<Slot> slots;
  int64_t size = 0;
  for (const Place& place : places_) {
    if (!place.search) continue;
    for (const Search::Beam& beam : place.search->beams()) {
      slots.push_back({&*place.search, &beam, std::exchange(size, size + place.search->proposal_size())});
    }
  }
  std::vector<double> all(size);
#pragma omp parallel for if (slots.size() > 4)
  for (size_t row = 0; row < slots.size(); ++row) {
    const Slot& slot = slots[row];
    slot.search->propose(*slot.beam, logits.subspan(row * row_stride, vocabulary), std::span(all).subspan(slot.offset));
  }
  return all;
}

bool RowGroup::is_greedy() const {
  return std::ranges::all_of(places_, [](const Place& place) { return !place.search || place.search->is_greedy(); });
}

std::vector<double> RowGroup::greedy_proposals(std::span<const float> likeliest) const {
  std::vector<double> all;
  auto token = likeliest.begin();
  for (const Place& place : places_) {
    if (!place.search) continue;
    if (place.search->comes_too_early(place.search->beams()[0], static_cast<int32_t>(*token))) return {};
    all.insert(all.end(), {0, *token++, 0});
  }
  return all;
}

std::vector<StartedRow> RowGroup::end_round(std::span<const double> proposals) {
  std::vector<StartedRow> done;
  for (Place& place : places_) {
    if (!place.search) continue;
    Search& search = *place.search;
    const int64_t cached = std::ssize(search.request.prompt) + std::ssize(search.beams()[0].tokens);
    const size_t size = search.beams().size() * search.proposal_size();
    for (const auto& [from, to] : search.advance(proposals.first(size))) {
      executor_.copy_cached(index_, place.lane_start(from), place.lane_start(to), cached);
      executor_.copy_state(index_, state_row(place, from), state_row(place, to));
    }
    proposals = proposals.subspan(size);
    if (!search.beams().empty()) continue;

    place.row.tokens += std::ssize(search.result().tokens);
    const std::optional<SearchRequest>& next = place.row.waiting = place.row.task->next(&search.result());
    place.search.reset();
    if (!next) {
      done.push_back(std::exchange(place.row, {}));
    } else if (next->audio != place.encoded) {
      input_.announce(next->audio);
      place.delay = kRoundsToReadAudio;
    }
  }
  return done;
}

}  // namespace floe

#pragma once

#include "runtime/generate/row_task.h"
#include "runtime/pipeline/executor.h"
#include "runtime/score/batch_input.h"

namespace floe {

// A row that is under way, with the search that it asks for next.
struct StartedRow {
  int64_t index = 0;
  std::unique_ptr<RowTask> task;
  std::optional<SearchRequest> waiting;
  int64_t tokens = 0;  // that its searches have given
};

// The rows that share one micro-batch and its cache. A row keeps its place, and with it its encoded audio. Each search
// takes as much of the cache as it may come to fill, and gives it back as it ends.
class RowGroup {
 public:
  RowGroup(Executor& executor, int index, BatchInput& input)
      : executor_(executor), index_(index), input_(input), places_(executor.capacity().examples) {}

  int64_t rows() const;
  bool has_room() const { return rows() < std::ssize(places_); }
  void add(StartedRow row);

  // A round has three steps. The first starts the searches that fit, and gives what every beam reads next.
  PackedBatch start_round();
  // Where the head is, from that batch's logits.
  std::vector<double> proposals(std::span<float> logits, int64_t row_stride, int64_t vocabulary) const;
  // The same from each row's likeliest token, if all searches are greedy. Empty if one of them needs its logits.
  bool is_greedy() const;
  std::vector<double> greedy_proposals(std::span<const float> likeliest) const;
  int64_t proposals_size() const;
  // Returns the rows that are done.
  std::vector<StartedRow> end_round(std::span<const double> proposals);

 private:
  struct Place {
    StartedRow row;  // with no task if the place is free
    std::optional<Search> search;
    int64_t cache_start = 0;
    std::shared_ptr<const Window> encoded;
    int delay = 0;  // rounds left for new audio to be read in

    int64_t lane_start(int lane) const { return cache_start + lane * search->request.cached_tokens(); }
  };
  int64_t state_row(const Place& place, int lane) const {
    return (&place - places_.data()) * executor_.capacity().beams + lane;
  }
  std::optional<int64_t> free_cache_rows(int64_t count) const;
  void start_searches();

  Executor& executor_;
  int index_;
  BatchInput& input_;
  std::vector<Place> places_;
};

}  // namespace floe

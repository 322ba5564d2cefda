#include "runtime/generate/decoding.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <nlohmann/json.hpp>

#include "runtime/generate/row_group.h"

namespace floe {
namespace {

constexpr int kRoundsBetweenMeetings = 16;  // of replicas, which exchange results then
constexpr int64_t kMaxRowsHeldBack = 8192;  // results that wait for an earlier row's

// One replica's share of the rows.
class ReplicaDecoder {
 public:
  ReplicaDecoder(const Engine& engine, BatchInput& input, Decoding::RowStarter start, int64_t first_row)
      : engine_(engine),
        executor_(*engine.loaded.executors.back()),
        input_(input),
        start_(std::move(start)),
        next_row_(first_row + engine.grid.replica()) {
    executor_.clear_caches();
    for (int index = 0; index < executor_.capacity().micro_batches; ++index)
      groups_.emplace_back(executor_, index, input);
  }

  // Takes on rows before `end`, and gives every search one more token. False if there was none.
  bool advance(int64_t end) {
    fill_groups(end);
    std::vector<PackedBatch> batches;
    std::vector<size_t> starts{0};
    for (RowGroup& group : groups_) {
      batches.push_back(group.start_round());
      starts.push_back(starts.back() + group.proposals_size());
    }
    if (starts.back() == 0) return false;
    std::vector<double> proposals(starts.back());
    const auto scored = [&](int group, const Batch& batch) {
      std::ranges::copy(propose(groups_[group], batch), &proposals[starts[group]]);
    };
    executor_.run({batches, false, scored}, *engine_.transport);
    engine_.transport->finish();
    engine_.grid.pipeline.sum(proposals, "sharing generated tokens");
    for (size_t group = 0; group < groups_.size(); ++group) {
      for (StartedRow& row : groups_[group].end_round(std::span(proposals).subspan(starts[group]))) {
        tokens += static_cast<double>(row.tokens);
        done.emplace(row.index, std::move(row.task->outcome));
      }
    }
    return true;
  }

  std::map<int64_t, std::string> done;
  double tokens = 0;

 private:
  // The logits stay on the device where they can.
  std::vector<double> propose(const RowGroup& group, const Batch& batch) {
    Backend& backend = engine_.backend();
    if (group.is_greedy()) {
      const Tensor& likeliest = batch.losses;  // which generation does not use
      backend.run(ops::FindLargest{batch.logits.columns(0, engine_.model.vocabulary), likeliest});
      std::vector<double> proposals = group.greedy_proposals(backend.download_floats(likeliest));
      if (!proposals.empty()) return proposals;
    }
    logits_.resize(std::max<size_t>(logits_.size(), batch.logits.size()));
    backend.download(batch.logits, logits_.data());
    return group.proposals(logits_, batch.logits.cols, engine_.model.vocabulary);
  }

  // As many rows as there are places are started early, so that their audio is read ahead.
  void fill_groups(int64_t end) {
    const auto start_rows = [&] {
      for (; next_row_ < end && std::ssize(queue_) < std::ssize(groups_) * executor_.capacity().examples;
           next_row_ += engine_.plan.replicas) {
        StartedRow& row = queue_.emplace_back(StartedRow{next_row_, start_(next_row_)});
        row.waiting = row.task->next(nullptr);
        FLOE_CHECK(row.waiting.has_value());
        input_.announce(row.waiting->audio);
      }
    };
    for (start_rows(); !queue_.empty(); queue_.pop_front()) {
      RowGroup& emptiest = *std::ranges::min_element(groups_, {}, &RowGroup::rows);
      if (!emptiest.has_room()) break;
      emptiest.add(std::move(queue_.front()));
    }
    start_rows();
  }

  const Engine& engine_;
  Executor& executor_;
  BatchInput& input_;
  Decoding::RowStarter start_;
  int64_t next_row_;
  std::deque<StartedRow> queue_;
  std::deque<RowGroup> groups_;
  std::vector<float> logits_;
};

}  // namespace

int64_t Decoding::run(const Engine& engine, BatchInput& input, const Run& run) const {
  ReplicaDecoder decoder(engine, input, starter(), run.first_row);
  const Group& replicas = engine.grid.replicas;
  const Capacity& capacity = engine.loaded.executors.back()->capacity();
  const int64_t reach = kMaxRowsHeldBack + 2 * capacity.examples * capacity.micro_batches * replicas.size();
  std::map<int64_t, std::string> results;
  for (int64_t next = run.first_row; next < rows();) {
    for (int round = 0; round < (engine.grid.all.size() == 1 ? 1 : kRoundsBetweenMeetings); ++round) {
      if (!decoder.advance(std::min(rows(), next + reach))) break;
    }
    input.check(engine.grid.all);
    std::string own;
    nlohmann::json::to_cbor(std::exchange(decoder.done, {}), own);
    for (const std::string& message : replicas.all_gather(own, "collecting generated rows")) {
      results.merge(nlohmann::json::from_cbor(message).get<std::map<int64_t, std::string>>());
    }
    for (; results.contains(next); results.erase(next++)) run.finished(next, results[next]);
    if (run.between) run.between();
  }
  replicas.sum({&decoder.tokens, 1}, "counting generated tokens");
  return std::llround(decoder.tokens);
}

}  // namespace floe

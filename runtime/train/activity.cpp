#include "runtime/train/activity.h"

#include "runtime/io/durable.h"

namespace floe {

void Activity::note(const Task& task) { noted_.emplace_back(task, backend_.mark()); }

void Activity::end_step(int64_t step) {
  marks = backend_.take_marks();
  const double end = wall_seconds();
  const bool traces = tracing_ && traced_.size() < kMaxTracedTasks;
  double idle_since = step_start_;
  for (size_t i = 0; i < noted_.size(); i += 2) {
    const Interval interval{noted_[i].first, marks[noted_[i].second], marks[noted_[i + 1].second]};
    busy_ += interval.end - interval.start;
    if (traces && interval.start > idle_since) traced_.push_back({{std::nullopt, idle_since, interval.start}, step});
    if (traces) traced_.push_back({interval, step});
    idle_since = interval.end;
  }
  if (traces) traced_.push_back({{std::nullopt, idle_since, end}, step});
  elapsed_ += end - step_start_;
  noted_.clear();
}

std::vector<double> Activity::busy_shares(const Group& all) const {
  std::vector<double> shares(all.size());
  shares[all.rank()] = elapsed_ > 0 ? busy_ / elapsed_ : 0;
  all.sum(shares, "collecting busy shares");
  return shares;
}

// Each rank's times count from when it was made, just after a barrier.
void Activity::write_trace(const Grid& grid, const std::filesystem::path& file) const {
  const int rank = grid.all.rank();
  std::string events = fmt::format(
      R"({{"ph": "M", "name": "process_name", "pid": {0}, "args": {{"name": "rank {0}: replica {1}, stage {2}"}}}})",
      rank, grid.replica(), grid.stage());
  for (const auto& [interval, step] : traced_) {
    const std::optional<Task>& task = interval.task;
    events += fmt::format(
        ",\n"
        R"({{"ph": "X", "name": "{}", "pid": {}, "tid": 0, "ts": {:.1f}, "dur": {:.1f}, "args": {{"step": {}{}}}}})",
        !task            ? "waiting"
        : task->backward ? "backward"
                         : "forward",
        rank, (interval.start - origin_) * 1e6, (interval.end - interval.start) * 1e6, step + 1,
        task ? fmt::format(R"(, "micro_batch": {}, "slice": {})", task->micro_batch, task->slice) : "");
  }
  std::string all;
  for (const std::string& part : grid.all.gather(events, "collecting the trace"))
    all += (all.empty() ? "" : ",\n") + part;
  if (rank == 0) write_file(file, "{\"traceEvents\": [\n" + all + "\n]}\n");
}

}  // namespace floe

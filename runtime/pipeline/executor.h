#pragma once

#include "comm/transport.h"
#include "runtime/pipeline/simulator.h"
#include "runtime/pipeline/stage.h"

namespace floe {

enum class Purpose : uint8_t { Train, Score, Generate };

// The largest micro-batch that an executor takes.
struct Capacity {
  Purpose purpose = Purpose::Train;
  int64_t examples = 1, tokens = 1;
  int64_t longest = 1;            // sequence
  int micro_batches = 1;          // in one run; when generating, each has its own cache
  int64_t cache_rows = 0;         // in each of those; 0 scores prompts without a cache
  std::string_view example_name;  // "clip", "prompt" or "row" where examples size a micro-batch; empty where tokens do
  int64_t beams = 1;              // of each example, when generating
  int64_t source_tokens = 0;      // that an encoder reads for one example, at most

  int64_t encoder_rows(const Model& model) const { return examples * (model.frames + source_tokens); }
};

// An executor's memory, in bytes.
struct Footprint {
  std::vector<int64_t> slots, host_slots;  // one slot of each of the stage's slices
  int64_t fixed = 0, replay = 0, scratch = 0, total = 0, host_total = 0;
  Backend::Traffic traffic;  // with the host, for the fullest micro-batch
};

// Runs one stage's schedule. It allocates nothing after its construction.
class Executor {
 public:
  // Executors that are never in use at the same time may be given the same `memory`.
  Executor(const Stage& stage, const Placement& placement, const Capacity& capacity, const Footprint& footprint,
           Arena memory, Arena host = {});
  // Rehearses on a stage that was built on the counting back end.
  static Footprint measure(const Stage& stage, const Placement& placement, const Capacity& capacity,
                           std::vector<SliceTime>& times);

  struct Run {
    std::span<const PackedBatch> micro_batches;
    bool backward = false;
    // Called where the head is, after each micro-batch's forward pass.
    std::function<void(int micro_batch, const Batch&)> scored;
    bool reference = false;  // reads that instead of the parameters' working copy
  };
  // Every stage of the pipeline calls it, with the same micro-batches. `observe` is told as each task starts and ends.
  void run(const Run& run, Transport& transport, const std::function<void(const Task&)>& observe = {});

  // Forgets every cached sequence.
  void clear_caches();
  // In every layer's cache of tokens for that micro-batch.
  void copy_cached(int micro_batch, int64_t from_row, int64_t to_row, int64_t count);
  // The same in the caches of states, which have a row for each beam of each example.
  void copy_state(int micro_batch, int64_t from_row, int64_t to_row);

  // Runs each slice alone on the fullest micro-batch, with random input. Sets the times of this stage's slices.
  void rehearse(std::vector<SliceTime>& times);

  const Capacity& capacity() const { return capacity_; }

 private:
  struct Slot {
    Arena memory, host;
    Batch batch;
    Slice::Tape tape;
  };
  struct Lane {
    Slice slice;
    std::vector<Slot> slots;
  };
  enum Box : uint8_t { kForwardIn, kForwardOut, kBackwardIn, kBackwardOut };

  Executor(const Stage& stage, const Placement& placement, const Capacity& capacity,
           const std::function<Arena(int part)>& arena_for);
  void compute(const Run& run, const Task& task);
  void exchange(const Run& run, const std::vector<Task>& messages, std::vector<Transport::Transfer>& transfers) const;

  const Stage& stage_;
  PipelineShape shape_;
  Capacity capacity_;
  bool keeps_scores_;
  Arena fixed_, replay_, scratch_;
  std::vector<Lane> lanes_;  // by round
  std::array<Tensor, 4> boxes_;
  std::vector<std::vector<Tensor>> caches_;  // by micro-batch and layer
};

// The micro-batch that needs the most memory.
PackedBatch fullest_batch(const Model& model, const Capacity& capacity);

}  // namespace floe

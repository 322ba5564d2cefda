#include "runtime/pipeline/executor.h"

#include <algorithm>

#include "kernels/random.h"

namespace floe {
namespace {

// An executor's arenas; the slots of round r are part kSlots + 2 * r, and on the host the next.
enum Part : uint8_t { kFixed, kReplay, kScratch, kSlots };

}  // namespace

PackedBatch fullest_batch(const Model& model, const Capacity& capacity) {
  const bool generating = capacity.purpose == Purpose::Generate;
  PackedBatch batch(capacity.purpose == Purpose::Train && model.dropout);
  // Memory grows with the sequences only through their clips, logits and caches.
  const int64_t sequences =
      !capacity.example_name.empty() ? capacity.examples * capacity.beams : ceil_div(capacity.tokens, capacity.longest);
  for (int64_t index = 0; index < sequences; ++index) {
    std::vector<int32_t> tokens((capacity.tokens + index) / sequences);
    for (size_t i = 0; i < tokens.size(); ++i) tokens[i] = static_cast<int32_t>(subkey(index, i) % model.vocabulary);
    if (generating) {
      batch.add_continuation(tokens, 0, {.state_row = index});
    } else {
      batch.add_sequence(tokens, tokens, index);
    }
    if (model.frames > 0) batch.add_clip(index / capacity.beams, model.frames, index % capacity.beams == 0, index);
    if (capacity.source_tokens > 0)
      batch.add_source(std::vector<int32_t>(capacity.source_tokens), index,
                       index / capacity.beams * capacity.source_tokens, index % capacity.beams == 0);
  }
  return batch;
}

Executor::Executor(const Stage& stage, const Placement& placement, const Capacity& capacity,
                   const std::function<Arena(int)>& arena_for)
    : stage_(stage),
      shape_(placement.shape),
      capacity_(capacity),
      keeps_scores_(placement.keeping_scores.contains(stage.index)),
      fixed_(arena_for(kFixed)),
      replay_(arena_for(kReplay)),
      scratch_(arena_for(kScratch)) {
  const Model& model = stage.model;
  const bool trains = capacity.purpose == Purpose::Train;
  const int64_t frames = capacity.encoder_rows(model);
  for (int round = 0; round < shape_.rounds; ++round) {
    const int index = round * shape_.stages + stage.index;
    Lane& lane = lanes_.emplace_back(Lane{Slice(model, placement, index)});
    const int slots = trains ? max_in_flight(shape_, index, capacity.micro_batches) : 1;
    for (int slot = 0; slot < slots; ++slot)
      lane.slots.push_back({arena_for(kSlots + 2 * round), arena_for(kSlots + 2 * round + 1)});
  }
  for (const Box box : {kForwardIn, kForwardOut, kBackwardIn, kBackwardOut}) {
    int64_t rows = 0;
    for (const Lane& lane : lanes_) {
      const int cut = box == kForwardIn || box == kBackwardOut ? lane.slice.first : lane.slice.end;
      const FlowRows crossing = lane.slice.crossing(cut, box >= kBackwardIn, capacity.tokens, frames);
      if (trains || box < kBackwardIn) rows = std::max(rows, model.message_rows(crossing.hidden, crossing.memory));
    }
    boxes_.at(box) = fixed_.take(stage.backend.dtype(), rows, model.width);
  }
  caches_.resize(capacity.cache_rows > 0 ? capacity.micro_batches : 0, std::vector<Tensor>(model.size()));
  for (std::vector<Tensor>& caches : caches_) {
    for (const int index : placement.layers_of(stage.index)) {
      const Layer& layer = *model.layers[index];
      const int64_t rows = layer.cached_stream() == Stream::Encoder ? frames : capacity.cache_rows;
      if (layer.cache_width() > 0) caches[index] = fixed_.take(stage.backend.dtype(), rows, layer.cache_width());
      if (layer.state_width() > 0)
        caches[index] = fixed_.take(DType::F32, capacity.examples * capacity.beams, layer.state_width());
    }
  }
}

Executor::Executor(const Stage& stage, const Placement& placement, const Capacity& capacity, const Footprint& footprint,
                   Arena memory, Arena host)
    : Executor(stage, placement, capacity, [&](int part) {
        const std::array sizes{footprint.fixed, footprint.replay, footprint.scratch};
        if (part < kSlots) return memory.split(sizes.at(part));
        const int round = (part - kSlots) / 2;
        return (part - kSlots) % 2 == 0 ? memory.split(footprint.slots[round])
                                        : host.split(footprint.host_slots[round]);
      }) {}

Footprint Executor::measure(const Stage& stage, const Placement& placement, const Capacity& capacity,
                            std::vector<SliceTime>& times) {
  Executor executor(stage, placement, capacity, [](int) { return Arena::counting(); });
  if (stage.weights.streams()) executor.rehearse(times);  // leaves the blocks in place that a pass does
  const Backend::Traffic before = stage.backend.traffic();
  executor.rehearse(times);
  Footprint footprint{{}, {}, executor.fixed_.peak(), executor.replay_.peak(), executor.scratch_.peak()};
  footprint.total = footprint.fixed + footprint.replay + footprint.scratch;
  for (const Lane& lane : executor.lanes_) {
    footprint.slots.push_back(lane.slots[0].memory.peak());
    footprint.total += footprint.slots.back() * std::ssize(lane.slots);
    footprint.host_slots.push_back(lane.slots[0].host.peak());
    footprint.host_total += footprint.host_slots.back() * std::ssize(lane.slots);
  }
  const Backend::Traffic& after = stage.backend.traffic();
  footprint.traffic = {after.bytes - before.bytes, after.waiting_seconds - before.waiting_seconds};
  return footprint;
}

void Executor::compute(const Run& run, const Task& task) {
  Lane& lane = lanes_[task.slice / shape_.stages];
  Slot& slot = lane.slots[task.micro_batch % lane.slots.size()];
  const Parameters& parameters = stage_.parameters;
  const Pass pass{.backend = stage_.backend,
                  .scratch = scratch_,
                  .batch = slot.batch,
                  .weights = stage_.weights,
                  .parameters = parameters,
                  .working = run.reference ? parameters.reference : parameters.working,
                  .gradients = run.backward ? parameters.gradients : Tensor{},
                  .expert_loads = stage_.expert_loads,
                  .keeps_scores = keeps_scores_};
  if (task.backward) return lane.slice.backward(pass, replay_, slot.tape, boxes_[kBackwardIn], boxes_[kBackwardOut]);

  if (run.micro_batches[task.micro_batch].count(Stream::Text) == 0) return;  // a group that has finished generating
  const bool has_head = lane.slice.end == stage_.model.size();
  slot.memory.clear();
  slot.host.clear();
  slot.batch = run.micro_batches[task.micro_batch].upload(stage_.backend, slot.memory);
  if (has_head && capacity_.purpose == Purpose::Generate) {
    slot.batch.logits =
        slot.memory.take(DType::F32, slot.batch.scored_rows.cols, padded_vocabulary(stage_.model.vocabulary));
  }
  const std::span<const Tensor> caches = caches_.empty() ? std::span<const Tensor>() : caches_[task.micro_batch];
  const auto forward = [&] {
    slot.tape =
        lane.slice.forward(pass, {slot.memory, replay_, slot.host}, boxes_[kForwardIn], boxes_[kForwardOut], caches);
  };
  // Rounds that give each of as many sequences one token differ only in what was uploaded.
  const Rows& text = slot.batch.text;
  const bool repeats =
      !caches.empty() && text.spans.longest == 1 && slot.batch.encoder.count == 0 && !stage_.weights.streams();
  repeats ? stage_.backend.run_repeated({caches.data(), text.count * shape_.slices() + task.slice}, forward)
          : forward();
  if (has_head) run.scored(task.micro_batch, slot.batch);
}

void Executor::exchange(const Run& run, const std::vector<Task>& messages,
                        std::vector<Transport::Transfer>& transfers) const {
  for (const Task& message : messages) {
    const bool send = message.slice % shape_.stages == stage_.index;
    const Slice& slice = lanes_[(send ? message.slice : message.receiver()) / shape_.stages].slice;
    const PackedBatch& batch = run.micro_batches[message.micro_batch];
    const FlowRows rows = slice.crossing(send != message.backward ? slice.end : slice.first, message.backward,
                                         batch.count(Stream::Text), batch.count(Stream::Encoder));
    if (rows.hidden + rows.memory == 0) continue;
    const Tensor& box = boxes_.at((message.backward ? kBackwardIn : kForwardIn) + (send ? 1 : 0));
    transfers.push_back({box.row_range(0, stage_.model.message_rows(rows.hidden, rows.memory)),
                         (send ? message.receiver() : message.slice) % shape_.stages, send});
  }
}

void Executor::run(const Run& run, Transport& transport, const std::function<void(const Task&)>& observe) {
  const auto count = static_cast<int>(run.micro_batches.size());
  FLOE_CHECK(count <= capacity_.micro_batches || (!run.backward && caches_.empty()));
  std::vector<int64_t> tickets;
  for (const Action& action : make_schedule(shape_, stage_.index, count, run.backward)) {
    if (action.kind == Action::Kind::Compute) {
      if (observe) observe(action.tasks[0]);
      compute(run, action.tasks[0]);
      if (observe) observe(action.tasks[0]);
    } else if (action.kind == Action::Kind::Exchange) {
      std::vector<Transport::Transfer> transfers;
      exchange(run, action.tasks, transfers);
      tickets.push_back(transport.exchange(transfers));
    } else {
      transport.await(tickets[action.exchange]);
    }
  }
}

void Executor::clear_caches() {
  for (const std::vector<Tensor>& caches : caches_) {
    for (const Tensor& cache : caches) stage_.backend.run(ops::Zero{cache});
  }
}

void Executor::copy_cached(int micro_batch, int64_t from_row, int64_t to_row, int64_t count) {
  for (int index = 0; index < stage_.model.size(); ++index) {
    const Tensor& cache = caches_[micro_batch][index];
    const Layer& layer = *stage_.model.layers[index];
    if (!cache || layer.cache_width() == 0 || layer.cached_stream() != Stream::Text) continue;
    stage_.backend.run(ops::Copy{cache.row_range(from_row, count), cache.row_range(to_row, count)});
  }
}

void Executor::copy_state(int micro_batch, int64_t from_row, int64_t to_row) {
  for (int index = 0; index < stage_.model.size(); ++index) {
    const Tensor& states = caches_[micro_batch][index];
    if (states && stage_.model.layers[index]->state_width() > 0)
      stage_.backend.run(ops::Copy{states.row_range(from_row, 1), states.row_range(to_row, 1)});
  }
}

void Executor::rehearse(std::vector<SliceTime>& times) {
  Backend& backend = stage_.backend;
  PackedBatch batch = fullest_batch(stage_.model, capacity_);
  const Run run{{&batch, 1}, capacity_.purpose == Purpose::Train, [&](int, const Batch& scored) {
                  backend.upload(std::vector<float>(scored.row_weights.cols, 1e-3F).data(), scored.row_weights);
                }};
  backend.run(ops::RandomNormal{boxes_[kForwardIn], 1, 1});
  backend.run(ops::RandomNormal{boxes_[kBackwardIn], 2, 1e-3F});
  backend.take_marks();
  for (int slice = stage_.index; slice < shape_.slices(); slice += shape_.stages) {
    backend.mark();
    compute(run, {false, 0, slice});
    backend.mark();
    if (run.backward) compute(run, {true, 0, slice});
    backend.mark();
  }
  const std::vector<double> marks = backend.take_marks();
  for (int round = 0; round < shape_.rounds; ++round) {
    SliceTime& time = times[round * shape_.stages + stage_.index];
    time.forward = marks[3 * round + 1] - marks[3 * round];
    time.backward = marks[3 * round + 2] - marks[3 * round + 1];
  }
}

}  // namespace floe

#include "runtime/pipeline/slice.h"

#include <algorithm>
#include <utility>

#include "kernels/profiler_range.h"

namespace floe {
namespace {

// A message's two parts.
Flow parts_of(const Model& model, const Tensor& box, FlowRows rows) {
  return {box.row_range(0, rows.hidden), box.block(rows.hidden * box.cols, rows.memory, model.memory_width)};
}

void copy_flow(const Pass& pass, const Flow& from, const Flow& to) {
  if (to.hidden.rows > 0) pass.run(ops::Copy{from.hidden, to.hidden});
  if (to.memory.rows > 0) pass.run(ops::Copy{from.memory, to.memory});
}

Flow rows_of(const Flow& flow, int64_t first, int64_t count) {
  return {flow.hidden.row_range(first, count), flow.memory};
}

// Brings parked inputs back in the order given, each while the one before is in use.
class Unparker {
 public:
  Unparker(const Pass& pass, std::vector<Tensor*> inputs) : backend_(pass.backend), inputs_(std::move(inputs)) {
    int64_t rows = 0;
    for (const Tensor* input : inputs_) rows = std::max(rows, input->rows);
    for (size_t i = 0; i < std::min<size_t>(2, inputs_.size()); ++i)
      places_.at(i) = pass.take(pass.scratch, rows, inputs_[i]->cols);
    fetch_next();
  }

  void await_next() {
    const Backend::Ticket due = arrival_;
    fetch_next();
    backend_.await_copy(due);
  }

 private:
  void fetch_next() {
    if (fetched_ == inputs_.size()) return;
    Tensor& input = *inputs_[fetched_];
    const Tensor on_host = std::exchange(input, places_.at(fetched_++ % 2).row_range(0, input.rows));
    arrival_ = backend_.start_copy(on_host, input, Backend::kToDevice);
  }

  Backend& backend_;
  std::vector<Tensor*> inputs_;
  std::array<Tensor, 2> places_;
  size_t fetched_ = 0;
  Backend::Ticket arrival_;
};

}  // namespace

Slice::Slice(const Model& model, Placement placement, int index)
    : first(placement.cuts[index]),
      end(placement.cuts[index + 1]),
      model_(model),
      placement_(std::move(placement)),
      first_trained_(model.first_trained()),
      memory_learns_(first_trained_ < model.size() &&
                     !(model.has_encoder && model.layers[first_trained_]->has_memory)) {}

FlowRows Slice::crossing(int layer, bool backward, int64_t tokens, int64_t frames) const {
  if (layer == 0 || layer == model_.size() || (backward && layer <= first_trained_)) return {};
  const Layer& before = *model_.layers[layer - 1];
  return {before.stream == Stream::Text ? tokens : frames,
          before.has_memory && (!backward || memory_learns_) ? (model_.has_encoder ? frames : tokens) : 0};
}

bool Slice::chained(int layer) const {
  return layer > std::max(first, first_trained_) && layer < end && placement_.recomputed[layer] &&
         placement_.recomputed[layer - 1] && model_.layers[layer]->block == model_.layers[layer - 1]->block;
}

bool Slice::parked(int layer) const {
  return placement_.parks && layer >= first_trained_ && placement_.recomputed[layer] && !chained(layer);
}

// On one stage, backward follows forward at once, so the last block leaves its work where a replay would put it.
int Slice::first_spared_replay(const Pass& pass) const {
  int layer = end - 2;
  if (!pass.gradients || placement_.shape.slices() > 1 || placement_.parks || layer < first_trained_ ||
      !placement_.recomputed[layer] || pass.batch.text.count > placement_.chunk_rows)
    return end;
  while (chained(layer)) --layer;
  return layer;
}

bool Slice::in_chunks(const Pass& pass, int layer) const {
  const Layer& own = *model_.layers[layer];
  return own.row_wise() && pass.batch.rows(own.stream).count > placement_.chunk_rows &&
         (!pass.gradients || layer < first_trained_ || placement_.recomputed[layer]);
}

template <class Body>
void Slice::for_each_chunk(const Pass& pass, const Layer& layer, Arena& keep, const Body& body) const {
  const Rows& all = pass.batch.rows(layer.stream);
  Batch batch = pass.batch;
  Rows& own = layer.stream == Stream::Text ? batch.text : batch.encoder;
  for (int64_t row = 0; row < all.count; row += placement_.chunk_rows) {
    const Arena::Scope scratch_scope(pass.scratch), keep_scope(keep);
    own = {std::min(placement_.chunk_rows, all.count - row)};
    if (all.dropout_keys) own.dropout_keys = all.dropout_keys.columns(row, own.count);
    body(Pass{pass.backend,
              pass.scratch,
              batch,
              pass.weights,
              pass.parameters,
              pass.working,
              pass.gradients,
              {},
              pass.expert_loads},
         row, own.count);
  }
}

std::any Slice::prepare(const Pass& pass, int index, const Flow& in, Arena& keep) const {
  return in_chunks(pass, index) ? std::any() : model_.layers[index]->prepare(pass, in, keep);
}

void Slice::output(const Pass& pass, int index, const Tape& tape, const Flow& in, const Flow& out, Arena& keep) const {
  const Layer& layer = *model_.layers[index];
  if (!in_chunks(pass, index)) return layer.output(pass, in, tape.saved[index], out);
  for_each_chunk(pass, layer, keep, [&](const Pass& part, int64_t row, int64_t count) {
    const Flow own = rows_of(in, row, count);
    layer.output(part, own, layer.prepare(part, own, keep), rows_of(out, row, count));
  });
}

void Slice::layer_backward(const Pass& pass, int index, const Tape& tape, Flow& gradient, Arena& replay) const {
  const Layer& layer = *model_.layers[index];
  const bool propagate = index > first_trained_;
  if (!in_chunks(pass, index)) return layer.backward(pass, tape.inputs[index], tape.saved[index], gradient, propagate);
  for_each_chunk(pass, layer, replay, [&](const Pass& part, int64_t row, int64_t count) {
    const Flow in = rows_of(tape.inputs[index], row, count);
    Flow own = rows_of(gradient, row, count);
    const std::any saved = [&] {
      const Arena::Scope scope(part.scratch);
      return layer.prepare(part, in, replay);
    }();
    layer.backward(part, in, saved, own, propagate);
  });
}

Slice::Tape Slice::forward(Pass pass, Memory memory, const Tensor& inbox, const Tensor& outbox,
                           std::span<const Tensor> caches) const {
  const Batch& batch = pass.batch;
  const Arena::Scope slice_scope(pass.scratch);
  const auto learns = [&](int layer) { return pass.gradients && layer >= first_trained_; };
  const auto is_read_later = [&](int layer) { return learns(layer) && layer < std::min(end, model_.size() - 1); };
  // An input that backward does not read is overwritten by its layer's output. The head keeps what it needs itself.
  // cuBLASLt rounds otherwise when it adds in place, so recomputed layers take turns in two places.
  const bool recomputes = pass.gradients && std::count(placement_.recomputed.begin() + first,
                                                       placement_.recomputed.begin() + end, true) > 0;
  const int64_t most_rows = std::max(batch.text.count, batch.encoder.count);
  Tensor passing = pass.take(pass.scratch, most_rows, model_.width),
         other = pass.take(pass.scratch, recomputes ? most_rows : 0, model_.width);
  const int spared = first_spared_replay(pass);
  const auto input_of = [&](int layer, Tensor earlier_memory) {
    const auto [rows, memory_rows] = crossing(layer, false, batch);
    const bool kept = is_read_later(layer) && (!chained(layer) || layer > spared) && !parked(layer);
    const bool new_memory = !earlier_memory && layer > 0 && model_.layers[layer - 1]->has_memory;
    if (recomputes && (is_read_later(layer) || learns(layer - 1))) std::swap(passing, other);
    return Flow{
        kept ? pass.take(layer > spared ? memory.replay : memory.slot, rows, model_.width) : passing.row_range(0, rows),
        new_memory ? pass.take(memory.slot, memory_rows, model_.memory_width, model_.spare_columns) : earlier_memory};
  };

  Tape tape{std::vector<Flow>(end), std::vector<std::any>(end)};
  Flow flow = input_of(first, {});
  if (first > 0) copy_flow(pass, parts_of(model_, inbox, crossing(first, false, batch)), flow);
  for (int index = first; index < end; ++index) {
    const Layer& layer = *model_.layers[index];
    const Arena::Scope layer_scope(pass.scratch);
    const ProfilerRange range(layer.name);
    const Flow in = tape.inputs[index] = flow;
    std::optional<Backend::Ticket> parking;
    if (pass.gradients && parked(index)) {
      const Tensor on_host = tape.inputs[index].hidden = pass.take(memory.host, in.hidden.rows, model_.width);
      parking = pass.backend.start_copy(in.hidden, on_host, Backend::kToHost);
    }
    if (index <= spared) memory.replay.clear();
    flow = input_of(index + 1, flow.memory);
    // With no backward pass to come, a layer borrows the memory that it would keep.
    std::optional<Arena::Scope> borrowed;
    if (!pass.gradients) borrowed.emplace(memory.slot);
    pass.cache = caches.empty() ? Tensor{} : caches[index];
    Arena& keep = index < first_trained_ || placement_.recomputed[index] ? memory.replay : memory.slot;
    tape.saved[index] = prepare(pass, index, in, keep);
    output(pass, index, tape, in, flow, keep);
    if (parking) pass.backend.await_copy(*parking);  // the next output overwrites that input
  }
  if (end < model_.size()) copy_flow(pass, flow, parts_of(model_, outbox, crossing(end, false, batch)));
  return tape;
}

// Nothing in backward reads a block's own output, so its last projection is not repeated.
void Slice::replay_block(Pass pass, Arena& replay, Tape& tape, int start, int last) const {
  replay.clear();
  for (int index = start; index <= last; ++index) {
    const Arena::Scope layer_scope(pass.scratch);
    const ProfilerRange range(model_.layers[index]->name + " again");
    const Flow& in = tape.inputs[index];
    pass.holds_weights = placement_.held.contains(index);
    tape.saved[index] = prepare(pass, index, in, replay);
    if (index == last) break;
    tape.inputs[index + 1].hidden = pass.take(replay, in.hidden.rows, model_.width);
    output(pass, index, tape, in, tape.inputs[index + 1], replay);
  }
}

void Slice::backward(const Pass& pass, Arena& replay, Tape& tape, const Tensor& inbox, const Tensor& outbox) const {
  if (end <= first_trained_) return;
  const Arena::Scope slice_scope(pass.scratch);
  const FlowRows rows = crossing(std::min(end, model_.size() - 1), true, pass.batch);  // the head starts the gradient
  Flow gradient{
      pass.take(pass.scratch, rows.hidden, model_.width, model_.spare_columns),
      rows.memory > 0 ? pass.take(pass.scratch, rows.memory, model_.memory_width, model_.spare_columns) : Tensor{}};
  if (end < model_.size()) copy_flow(pass, parts_of(model_, inbox, rows), gradient);
  std::vector<Tensor*> on_host;
  for (int index = end - 1; index >= first; --index) {
    if (parked(index)) on_host.push_back(&tape.inputs[index].hidden);
  }
  Unparker unparker(pass, std::move(on_host));
  const int spared = first_spared_replay(pass);
  for (int index = end - 1; index >= std::max(first, first_trained_); --index) {
    if (index < spared && placement_.recomputed[index] && !chained(index + 1)) {
      int start = index;
      while (chained(start)) --start;
      if (parked(start)) unparker.await_next();
      replay_block(pass, replay, tape, start, index);
    }
    const Arena::Scope layer_scope(pass.scratch);
    const ProfilerRange range(model_.layers[index]->name + " backward");
    layer_backward(pass, index, tape, gradient, replay);
  }
  if (first > 0) copy_flow(pass, gradient, parts_of(model_, outbox, crossing(first, true, pass.batch)));
}

}  // namespace floe

#include "model/frozen_weights.h"

#include <algorithm>

namespace floe {

FrozenWeights::FrozenWeights(WeightLoader loader, const Declarations& declared, const Handles& used, const Form& form)
    : backend_(loader.backend), form_(form) {
  for (const TensorId id : used.tensors) tensors_[id.index] = loader.dense(declared[id]);
  if (!form.offloaded.empty()) offload(loader, declared);
  for (const StackId id : used.stacks) {
    if (stacks_.contains(id.index)) continue;
    const bool expand = std::ranges::count(form.expanded, id.index, &StackId::index) > 0;
    ready_products(stacks_[id.index] = load(loader, declared, id, loader.persistent), expand, loader);
  }
}

void FrozenWeights::offload(WeightLoader& loader, const Declarations& declared) {
  int64_t largest = 0;
  for (const std::vector<StackId>& block : form_.offloaded) {
    Arena size = Arena::counting();
    for (const StackId id : block) {
      for (const Projection& projection : declared[id]) loader.take_frozen(size, projection);
    }
    largest = std::max(largest, size.used());
  }
  stream_ = std::make_unique<WeightStream>(backend_, loader.persistent, largest, form_.backward);
  for (int block = 0; block < std::ssize(form_.offloaded); ++block) {
    stream_->add(form_.host, [&](Arena& place) {
      for (const StackId id : form_.offloaded[block]) {
        Stack& stack = stacks_[id.index] = load(loader, declared, id, place);
        stack.offloaded_block = block;
        ready_products(stack, false, loader);
      }
    });
  }
}

FrozenWeights::Stack FrozenWeights::load(WeightLoader& loader, const Declarations& declared, StackId id,
                                         Arena& place) const {
  const ProjectionStack& projections = declared[id];
  Stack stack{.of_experts = projections[0].experts > 0,
              .in_eight_bits =
                  form_.products == Products::Int8 || (form_.products == Products::Fp8 && !projections[0].avoids_fp8),
              .in = projections[0].in};
  for (const Projection& projection : projections) stack.out += projection.out;
  if (std::ranges::any_of(projections, &Projection::has_bias)) {
    stack.bias = loader.persistent.take(backend_.dtype(), 1, stack.out);
    backend_.run(ops::Zero{stack.bias});
  }
  int64_t column = 0;
  for (const Projection& projection : projections) {
    stack.matrices.push_back(loader.frozen(place, projection));
    if (projection.has_bias) {
      loader.dense_into(projection.module + ".bias", {projection.out}, stack.bias.columns(column, projection.out));
    }
    column += projection.out;
  }
  return stack;
}

void FrozenWeights::ready_products(Stack& stack, bool expand, WeightLoader& loader) const {
  if (!stack.in_eight_bits) {
    if (expand) stack.values = expand_into(stack, loader.persistent);
    return;
  }
  for (const bool transposed : {false, true}) {
    if (transposed && !form_.backward) continue;
    const Arena::Scope scope(loader.scratch);
    const Tensor codes = take_codes(stack, transposed, expand ? loader.persistent : loader.scratch);
    const Tensor scales = loader.persistent.take(DType::F32, 1, codes.rows);
    backend_.run(ops::Zero{scales});
    backend_.run(ops::CodeWeights{stack.matrices, {codes, scales}, transposed, true});
    if (expand) backend_.run(ops::CodeWeights{stack.matrices, {codes, scales}, transposed});
    stack.coded.at(transposed ? 1 : 0) = {expand ? codes : Tensor{}, scales};
  }
}

// The same shape in the scratch as when kept, so that a library picks the same kernel, and sums in the same order.
Tensor FrozenWeights::take_values(const Stack& stack, Arena& arena) const {
  const int64_t spare = stack.of_experts ? 0 : form_.spare_columns;
  return arena.take(backend_.dtype(), stack.out + spare, stack.in, spare);
}

ops::Fold FrozenWeights::fold_into(const Tensor& values, const Stack& stack, bool backward,
                                   const ops::LowRanks& adapters) {
  const int64_t slots = adapters.slots();
  return {values.row_range(0, stack.out + (backward ? slots : 0)).columns(0, stack.in + (backward ? 0 : slots)),
          adapters, backward};
}

Tensor FrozenWeights::expand_into(const Stack& stack, Arena& arena) const {
  const Tensor values = take_values(stack, arena);
  backend_.run(ops::Dequantize{stack.matrices, fold_into(values, stack, false, {})});
  return values;
}

Tensor FrozenWeights::take_codes(const Stack& stack, bool transposed, Arena& arena) const {
  return ops::CodedRows::take_codes(arena, code_type(), transposed ? stack.in : stack.out,
                                    transposed ? stack.out : stack.in);
}

std::span<const QuantMatrix> FrozenWeights::matrices(StackId id) const {
  const Stack& stack = stacks_.at(id.index);
  if (stack.offloaded_block) stream_->bring(*stack.offloaded_block);
  return stack.matrices;
}

Tensor FrozenWeights::hold(StackId id, Arena& arena) const {
  const Stack& stack = stacks_.at(id.index);
  return stack.values || stack.in_eight_bits || stack.offloaded_block ? Tensor{} : expand_into(stack, arena);
}

// Expanding 4 bits to 16 and reading those moves nine times their bytes, which on a GPU is worth four reads. A small
// stack's time goes in launches instead.
int64_t FrozenWeights::most_rows_from_codes(StackId id) const {
  const Stack& stack = stacks_.at(id.index);
  const bool rereads = backend_.dtype() != DType::F32 && stack.matrices[0].format.four_bit() && !stack.values &&
                       !stack.in_eight_bits && stack.in * stack.out >= 1 << 24;
  return (rereads ? 4 : 1) * ops::QuantMatmul::kRowsAtOnce;
}

ops::Fold FrozenWeights::ready_fold(StackId id, bool backward, const ops::LowRanks& adapters,
                                    const Tensor& held) const {
  const Stack& stack = stacks_.at(id.index);
  const Tensor values = held ? held : stack.values;
  return values ? fold_into(values, stack, backward, adapters) : ops::Fold{};
}

Tensor FrozenWeights::expanded(StackId id, bool backward, const ops::LowRanks& adapters, const Tensor& held,
                               Arena& scratch) const {
  if (const Tensor ready = ready_fold(id, backward, adapters, held).out) return ready;
  const Stack& stack = stacks_.at(id.index);
  const ops::Fold fold = fold_into(take_values(stack, scratch), stack, backward, adapters);
  backend_.run(ops::Dequantize{matrices(id), fold});
  return fold.out;
}

Tensor FrozenWeights::experts(StackId id, const Tensor& starts, Arena& scratch) const {
  const Stack& stack = stacks_.at(id.index);
  if (stack.values) return stack.values;
  const QuantMatrix& matrix = matrices(id)[0];
  if (matrix.format.quant == Quant::None) return matrix.codes;
  const Tensor values = take_values(stack, scratch);
  backend_.run(ops::ExpandExperts{matrix, starts, values});
  return values;
}

ops::CodedRows FrozenWeights::coded(StackId id, bool transposed, Arena& scratch) const {
  const Stack& stack = stacks_.at(id.index);
  ops::CodedRows coded = stack.coded.at(transposed ? 1 : 0);
  if (coded.codes) return coded;
  coded.codes = take_codes(stack, transposed, scratch);
  backend_.run(ops::CodeWeights{matrices(id), coded, transposed});
  return coded;
}

}  // namespace floe

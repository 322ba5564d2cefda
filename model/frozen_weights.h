#pragma once

#include "model/weight_loader.h"
#include "model/weight_stream.h"

namespace floe {

// The arithmetic of the projections' products.
enum class Products : uint8_t { ComputeType, Fp8, Int8 };

// That of their operands; F32 unless they have 8 bits.
constexpr DType code_type(Products products) {
  return products == Products::Fp8 ? DType::E4M3 : products == Products::Int8 ? DType::I8 : DType::F32;
}

// One stage's frozen weights, by handle. Only this table knows the form in which a matrix is held.
class FrozenWeights {
 public:
  struct Form {
    Products products = Products::ComputeType;
    int64_t spare_columns = 0;  // the most that a stack's adapters take
    bool backward = true;       // whether any product is taken that way
    // These are also kept as their products read them, which saves making that for each micro-batch.
    std::vector<StackId> expanded;
    std::vector<std::vector<StackId>> offloaded;  // by block, in the order of a forward pass
    WeightStream::Host host;
  };
  FrozenWeights(WeightLoader loader, const Declarations& declared, const Handles& used, const Form& form);

  bool in_eight_bits(StackId id) const { return stacks_.at(id.index).in_eight_bits; }
  DType code_type() const { return floe::code_type(form_.products); }
  Tensor operator[](TensorId id) const { return id ? tensors_.at(id.index) : Tensor{}; }
  // [1, the stack's outputs]; absent if no projection has one.
  Tensor bias(StackId id) const { return stacks_.at(id.index).bias; }
  bool streams() const { return stream_ != nullptr; }
  // For ops that read the stored form directly. They must be issued before another stack is asked for.
  std::span<const QuantMatrix> matrices(StackId id) const;
  // Up to which a product takes less time that way than with the stack expanded.
  int64_t most_rows_from_codes(StackId id) const;

  // Expands the stack into `arena`, for several products to read. Absent where that would save nothing.
  Tensor hold(StackId id, Arena& arena) const;
  // If the stack is expanded already, here or in the optional `held`: what expanded() expects to have been run.
  ops::Fold ready_fold(StackId id, bool backward, const ops::LowRanks& adapters, const Tensor& held) const;
  // The stack at the compute type with `adapters` folded in. It lasts until the next fold of this stack, or as long as
  // what is taken from `scratch` now.
  Tensor expanded(StackId id, bool backward, const ops::LowRanks& adapters, const Tensor& held, Arena& scratch) const;
  // Likewise in 8 bits, with no adapters.
  ops::CodedRows coded(StackId id, bool transposed, Arena& scratch) const;

  // The same for a stack of experts, of which only those with rows are sure to be there.
  Tensor experts(StackId id, const Tensor& starts, Arena& scratch) const;

 private:
  struct Stack {
    bool of_experts = false, in_eight_bits = false;
    std::vector<QuantMatrix> matrices;
    int64_t in = 0, out = 0;
    std::optional<int> offloaded_block;
    Tensor bias;
    Tensor values;                        // if expanded: W, with room for A below it and B beside it
    std::array<ops::CodedRows, 2> coded;  // W and W'; the codes only if expanded
  };
  // The matrices go to `place`, and the rest to the loader's persistent memory.
  Stack load(WeightLoader& loader, const Declarations& declared, StackId id, Arena& place) const;
  void offload(WeightLoader& loader, const Declarations& declared);
  void ready_products(Stack& stack, bool expand, WeightLoader& loader) const;
  Tensor take_values(const Stack& stack, Arena& arena) const;
  static ops::Fold fold_into(const Tensor& values, const Stack& stack, bool backward, const ops::LowRanks& adapters);
  Tensor expand_into(const Stack& stack, Arena& arena) const;
  Tensor take_codes(const Stack& stack, bool transposed, Arena& arena) const;

  Backend& backend_;
  Form form_;
  std::map<int, Tensor> tensors_;
  std::map<int, Stack> stacks_;
  std::unique_ptr<WeightStream> stream_;
};

}  // namespace floe

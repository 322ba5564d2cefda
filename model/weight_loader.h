#pragma once

#include "kernels/backend.h"
#include "model/bitsandbytes.h"
#include "model/stored_parts.h"

namespace floe {

// Where frozen weights come from, and the form they take.
struct WeightSource {
  const TensorStore* store = nullptr;  // null for random weights
  QuantFormat format;                  // for projections that the store holds unquantised
  float random_embedding = 0.02F;      // its deviation, where weights are random
};

// Streams checked weights to a back end, a piece at a time, converting or quantising them there.
class WeightLoader {
 public:
  WeightLoader(Backend& backend, Arena& persistent, Arena& scratch, WeightSource source)
      : backend(backend), persistent(persistent), scratch(scratch), source_(source) {}

  // At the compute type, as [shape[0], the rest], or as one row if it has one dimension.
  Tensor dense(const FrozenTensor& tensor);
  void dense_into(const std::string& name, const std::vector<int64_t>& shape, const Tensor& out);
  // Room for a projection's weight: as it is if the store has it quantised, else in the source's format.
  QuantMatrix take_frozen(Arena& place, const Projection& projection) const;
  // That room, filled.
  QuantMatrix frozen(Arena& place, const Projection& projection);

  Backend& backend;
  Arena& persistent;
  Arena& scratch;

 private:
  // Null for random weights.
  const StoredTensor* stored_floats(const std::string& name, const std::vector<int64_t>& shape) const;
  // Calls use(first row, piece) for pieces of a floating-point matrix, on the device in their stored type.
  void stream(const StoredPart& part, int64_t cols, const std::function<void(int64_t, const Tensor&)>& use);
  std::optional<StoredQuant> stored_quant(const Projection& projection) const;
  void quantize(const Projection& projection, const QuantMatrix& matrix);

  WeightSource source_;
};

// Refuses a tensor that is missing.
const StoredTensor& required_tensor(const TensorStore& store, std::string_view name);

}  // namespace floe

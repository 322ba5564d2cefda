#include "model/adapters.h"

#include <climits>
#include <utility>

#include "kernels/random.h"

namespace floe {

Adapters::Adapters(Backend& backend, Arena& persistent, const std::vector<Linear*>& linears,
                   const AdapterConfig& config, Uses uses)
    : backend_(backend), rank_(config.rank) {
  const bool gated = config.kind == AdapterConfig::Kind::AdaLora;
  int64_t count = 0;
  const auto place = [&](int64_t size) {
    if (count + size > INT_MAX) refuse("over 2^31 adapter values on one GPU; lower the rank or raise --pp");
    return static_cast<int32_t>(std::exchange(count, count + size));
  };
  for (Linear* linear : linears) {
    const int64_t padded = linear->adapter.rank;
    for (Projection& projection : linear->projections) {
      if (projection.adapted) projection.a = place(padded * projection.in);  // side by side, to act as one
    }
    for (Projection& projection : linear->projections) {
      if (!projection.adapted) continue;
      projection.b = place(padded * projection.out);
      modules_.push_back(&projection);
      places_.push_back({static_cast<int32_t>(projection.a), static_cast<int32_t>(projection.b),
                         place(gated ? padded : 0), static_cast<int32_t>(projection.in),
                         static_cast<int32_t>(projection.out)});
    }
  }
  const auto zeroed = [&](bool wanted, DType dtype) {
    const Tensor flat = wanted ? persistent.take(dtype, 1, count) : Tensor{};
    backend.run(ops::Zero{flat});
    return flat;
  };
  parameters = zeroed(true, DType::F32);
  working = zeroed(true, backend.dtype());
  reference = zeroed(uses.reference, backend.dtype());
  for (Tensor* state : {&gradients, &momentum, &variance}) *state = zeroed(uses.training, DType::F32);
  for (Tensor* state : {&importance, &uncertainty}) *state = zeroed(uses.training && gated, DType::F32);
  total = persistent.take(DType::F32, 1, 1);
  partial_sums = persistent.take(DType::F32, 1, ops::Sum::kPartials);
  if (gated) {
    by_rank = persistent.take(DType::F32, std::ssize(places_), rank_);
    adalora_modules = {persistent.take(DType::I32, static_cast<int64_t>(places_.size()), 5), rank_};
    backend.upload(places_.data(), adalora_modules.table);
  }
}

void Adapters::write(const AdapterState& state, const Tensor& flat) const {
  for (size_t index = 0; index < modules_.size(); ++index) {
    const ops::AdaLoraModule& place = places_[index];
    const AdapterWeights& weights = state.at(modules_[index]->module);
    FLOE_CHECK(weights.in == place.in && weights.out == place.out && std::ssize(weights.a) == rank_ * place.in);
    std::vector<float> turned(weights.b.size());
    for (int64_t j = 0; j < rank_; ++j) {
      for (int64_t row = 0; row < place.out; ++row) turned[j * place.out + row] = weights.b[row * rank_ + j];
    }
    backend_.upload(weights.a.data(), flat.block(place.a, rank_, place.in));
    backend_.upload(turned.data(), flat.block(place.b, rank_, place.out));
    if (adalora()) backend_.upload(weights.e.data(), flat.block(place.e, 1, rank_));
  }
}

AdapterState Adapters::read(const Tensor& flat) const {
  const std::vector<float> values = backend_.download_floats(flat);
  AdapterState state;
  for (size_t index = 0; index < modules_.size(); ++index) {
    const ops::AdaLoraModule& place = places_[index];
    AdapterWeights& weights = state[modules_[index]->module] = {place.in, place.out};
    weights.a.assign(values.begin() + place.a, values.begin() + place.a + rank_ * place.in);
    weights.b.resize(rank_ * place.out);
    for (int64_t j = 0; j < rank_; ++j) {
      for (int64_t row = 0; row < place.out; ++row) weights.b[row * rank_ + j] = values[place.b + j * place.out + row];
    }
    if (adalora()) weights.e.assign(values.begin() + place.e, values.begin() + place.e + rank_);
  }
  return state;
}

void Adapters::refresh() const {
  backend_.run(ops::Copy{parameters, working});
  if (adalora()) backend_.run(ops::GateAdaLora{adalora_modules, parameters, working});
}

AdapterWeights initial_weights(const Projection& projection, const AdapterConfig& config, uint64_t seed) {
  const bool gated = config.kind == AdapterConfig::Kind::AdaLora;
  AdapterWeights weights{projection.in, projection.out, std::vector<float>(config.rank * projection.in),
                         std::vector<float>(config.rank * projection.out), std::vector<float>(gated ? config.rank : 0)};
  const uint64_t a_key = subkey(seed, projection.module + ".lora_A"),
                 b_key = subkey(seed, projection.module + ".lora_B");
  const float bound = 1 / std::sqrt(static_cast<float>(projection.in));  // Kaiming-uniform, as PEFT sets it
#pragma omp parallel for
  for (size_t i = 0; i < weights.a.size(); ++i) {
    weights.a[i] = gated ? 0.02F * random_normal(subkey(a_key, i)) : bound * (2 * random_uniform(subkey(a_key, i)) - 1);
  }
  for (size_t i = 0; i < weights.b.size() && gated; ++i) weights.b[i] = 0.02F * random_normal(subkey(b_key, i));
  return weights;
}

AdapterShape shape_of(const AdapterConfig& config) {
  const double divisor = config.kind == AdapterConfig::Kind::AdaLora ? config.rank + 1e-5
                         : config.rslora                             ? std::sqrt(config.rank)
                                                                     : config.rank;
  return {round_up(config.rank, kVector), static_cast<float>(config.alpha / divisor),
          static_cast<float>(config.dropout)};
}

int64_t parameter_count(const Projection& projection, const AdapterConfig& config) {
  return config.rank * (projection.in + projection.out + (config.kind == AdapterConfig::Kind::AdaLora ? 1 : 0));
}

}  // namespace floe

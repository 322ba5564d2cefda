#include "runtime/pipeline/planner.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/pipeline/cuts.h"
#include "runtime/pipeline/stage_fitter.h"

namespace floe {
namespace {

constexpr int kLongestSimulation = 64;  // micro-batches
constexpr double kLinkLatency = 20e-6;
// A GPU only launches an exchange. A CPU stage copies the message itself, which is the usual gap between two passes in
// a trace. Interleaving multiplies the exchanges.
constexpr double kGpuHandover = 20e-6, kCpuHandover = 100e-6;
// A choice must win by this much, since earlier ones are simpler and have the larger products. A deeper pipeline must
// win by more: rows of uneven length cost it idle time that is not predicted.
constexpr double kLeastGain = 1.005, kLeastGainOfStages = 1.03;
// So must offloading, which takes the host's memory and a link that may be shared.
constexpr double kLeastGainOfOffloading = 1.05;

bool recomputes(const Plan& plan) { return std::ranges::count(plan.placement.recomputed, true) > 0; }

bool beats(const Plan& plan, const Plan& best, double least_gain) {
  if (plan.fits != best.fits) return plan.fits;
  return plan.fits ? plan.step_seconds * least_gain < best.step_seconds : plan.peak_bytes() < best.peak_bytes();
}

// Rows wait for room in the cache and in a pass, so neither need hold the longest rows all at once.
void size_for_generating(const Demand& demand, Capacity& capacity) {
  constexpr int64_t kEnoughPromptTokens = 8192;
  const int64_t sequences = capacity.examples * demand.beams;
  const int64_t typical = std::min<int64_t>(demand.most_cached, std::llround(std::ceil(1.25 * demand.mean_cached)));
  capacity.cache_rows = std::max(demand.beams * demand.most_cached, sequences * typical);
  capacity.tokens = std::min(capacity.tokens, std::max(demand.lengths[0], kEnoughPromptTokens)) + sequences;
}

// Plans with one kind of offloading.
class Planner {
 public:
  Planner(const Blueprint& blueprint, const std::vector<Demand>& demands, const Machine& machine,
          const PlacementOptions& options, Offload offload)
      : blueprint_(blueprint),
        model_(blueprint.model),
        demands_(demands),
        machine_(machine),
        options_(options),
        offload_(offload),
        fitter_(blueprint, machine, options, offload) {}

  // Over every grid. It may find none that takes less than `seconds_to_beat`.
  std::optional<Plan> fastest(double seconds_to_beat) const {
    std::optional<Plan> plan = plan_for(options_.pp.value_or(1), seconds_to_beat);
    for (int stages = 2; stages <= std::min(machine_.ranks, model_.size()) && !options_.pp; ++stages) {
      const bool fits = plan && plan->fits;
      if (machine_.ranks % stages != 0 || (fits && demands_[0].purpose != Purpose::Train)) continue;
      if (plan && plan->fits) seconds_to_beat = std::min(seconds_to_beat, plan->step_seconds / kLeastGainOfStages);
      std::optional<Plan> deeper = plan_for(stages, seconds_to_beat);
      if (deeper && (!plan || beats(*deeper, *plan, kLeastGainOfStages))) plan = std::move(deeper);
    }
    return plan;
  }

  // It may leave out plans that cannot take less than `seconds_to_beat`, and so find none.
  std::optional<Plan> plan_for(int stages, double seconds_to_beat) const {
    const int replicas = machine_.ranks / stages;
    std::optional<Plan> best;
    const std::vector<Capacity> sizes = capacities(demands_[0], replicas, stages);
    for (const Capacity& capacity : sizes) {
      // A step is dealt into a micro-batch for each stage at least, so room for larger ones would go unused.
      const bool oversized = demands_[0].purpose == Purpose::Train && least_micro_batches(capacity, replicas) < stages;
      if (oversized && &capacity != &sizes.back()) continue;
      const StepWork work = step_work(capacity, replicas, stages);
      for (const PipelineShape& shape : shapes(stages)) {
        if (work.least_seconds(shape) > seconds_to_beat) continue;
        Plan plan = place(replicas, shape, options_.cuts, capacity, work);
        if (!best || beats(plan, *best, kLeastGain)) best = std::move(plan);
      }
      if (!best) continue;
      if (best->fits && (demands_[0].purpose == Purpose::Generate || (stages == 1 && !recomputes(*best)))) break;
    }
    if (best && best->fits) spend_spare_memory(*best);
    return best;
  }

  std::optional<Plan> plan_like(const PlanChoice& earlier) const {
    const int stages = earlier.shape.stages;
    if (int64_t{earlier.replicas} * stages != machine_.ranks || options_.pp.value_or(stages) != stages) return {};
    const bool shape_allowed = std::ranges::any_of(shapes(stages), [&](const PipelineShape& shape) {
      return shape.rounds == earlier.shape.rounds && shape.overlap == earlier.shape.overlap;
    });
    const std::vector<int>& cuts = earlier.cuts;
    if (!shape_allowed || std::ssize(cuts) != earlier.shape.slices() + 1 || cuts.front() != 0 ||
        cuts.back() != model_.size() || std::ranges::adjacent_find(cuts, std::greater_equal()) != cuts.end()) {
      return {};
    }
    const std::vector<int> inner(cuts.begin() + 1, cuts.end() - 1);
    if (!options_.cuts.empty() && options_.cuts != inner) return {};
    for (const Capacity& capacity : capacities(demands_[0], earlier.replicas, stages)) {
      if (capacity.examples != earlier.examples || capacity.tokens != earlier.tokens) continue;
      Plan plan =
          place(earlier.replicas, earlier.shape, inner, capacity, step_work(capacity, earlier.replicas, stages));
      if (!plan.fits) break;
      spend_spare_memory(plan);
      return plan;
    }
    return {};
  }

 private:
  // The fullest replica's part in a step.
  struct StepWork {
    int64_t micro_batches = 1;
    std::vector<SliceTime> full, typical;  // by layer: for a micro-batch at its capacity, and for a mean one

    // With even slices, nothing recomputed and free links.
    double least_seconds(const PipelineShape& shape) const {
      double seconds = 0;
      for (const SliceTime& layer : typical) seconds += layer.forward + layer.backward;
      return seconds / shape.stages * (static_cast<double>(micro_batches) + (shape.stages - 1.) / shape.rounds);
    }
  };

  int64_t step_examples() const { return std::min(demands_[0].batch_size, demands_[0].examples); }

  int64_t least_micro_batches(const Capacity& capacity, int replicas) const {
    const int64_t share = ceil_div(step_examples(), replicas);
    return std::max(ceil_div(share, capacity.examples),
                    ceil_div(std::llround(demands_[0].mean_length * static_cast<double>(share)), capacity.tokens));
  }

  // Counts micro-batches as deal() makes them.
  StepWork step_work(const Capacity& capacity, int replicas, int stages) const {
    const Demand& demand = demands_[0];
    const int64_t share = std::max<int64_t>(1, ceil_div(step_examples(), replicas));
    StepWork work{std::clamp<int64_t>(round_up(least_micro_batches(capacity, replicas), stages), 1, share),
                  layer_times(capacity)};
    const double rows = static_cast<double>(share) / static_cast<double>(work.micro_batches);
    Capacity mean = capacity;
    mean.examples = std::max<int64_t>(1, std::llround(rows));
    mean.tokens = std::max<int64_t>(mean.examples, std::llround(rows * demand.mean_length));
    mean.longest = std::clamp<int64_t>(std::llround(demand.mean_length), 2, std::max<int64_t>(2, capacity.longest));
    work.typical = demand.purpose == Purpose::Train ? layer_times(mean) : work.full;
    return work;
  }

  double predict_step(const Plan& plan, const StepWork& work) const {
    const PipelineShape& shape = plan.placement.shape;
    const std::vector<SliceTime> full = slice_times(work.full, plan.placement.cuts);
    std::vector<SliceTime> times = slice_times(work.typical, plan.placement.cuts);
    for (size_t slice = 0; slice < times.size(); ++slice) {
      // Only the plan's own times hold its recomputation, which repeats a share of the forward pass, and its expanded
      // weights, which save the same for any number of rows.
      const double more = plan.times[slice].backward - full[slice].backward;
      times[slice].backward += more < 0 ? more : more / std::max(full[slice].forward, 1e-12) * times[slice].forward;
      times[slice].forward += plan.times[slice].forward - full[slice].forward;
    }
    const auto seconds_for = [&](int count) { return simulate(training_schedules(shape, count), times).seconds; };
    double seconds = seconds_for(plan.micro_batches);
    if (const int64_t further = work.micro_batches - plan.micro_batches; further > 0) {
      const int group = shape.stages;
      seconds += (seconds_for(plan.micro_batches + group) - seconds) / group * static_cast<double>(further);
    }
    const int64_t gradients = std::ranges::max(plan.stages, {}, &StageMemory::gradients).gradients;
    return seconds + ring_traffic(plan.replicas) * static_cast<double>(gradients) / (machine_.link_speed * 1e9);
  }

  // From the largest worth having down to one example.
  std::vector<Capacity> capacities(const Demand& demand, int replicas, int stages) const {
    const bool generating = demand.purpose == Purpose::Generate;
    const int64_t share = ceil_div(std::min(demand.batch_size, demand.examples), replicas * (generating ? stages : 1));
    const auto tokens_of = [&](int64_t examples) {
      return std::accumulate(demand.lengths.begin(), demand.lengths.begin() + examples, int64_t{0});
    };
    Capacity capacity{demand.purpose,
                      std::min(share, options_.micro_batch_size.value_or(share)),
                      0,
                      demand.longest_sequence,
                      generating ? stages : static_cast<int>(demand.batch_size),
                      0,
                      demand.example_name,
                      demand.beams,
                      demand.source_tokens};
    std::vector<Capacity> all;
    if (!demand.example_name.empty()) {
      const int64_t enough_rows = machine_.gpu ? 24'000 : 3000;  // in the encoder
      if (!generating)
        capacity.examples = std::min(capacity.examples, ceil_div(enough_rows, model_.frames + demand.source_tokens));
      for (;; capacity.examples = ceil_div(capacity.examples, 2)) {
        capacity.tokens = tokens_of(capacity.examples);
        if (generating) size_for_generating(demand, capacity);
        all.push_back(capacity);
        if (capacity.examples == 1) return all;
      }
    }
    // Products gain little beyond `enough` tokens, but a step of about that size is better not split.
    // More of them can hide a slow transfer of the weights.
    const bool streams = offload_ == Offload::Weights || offload_ == Offload::All;
    const int64_t enough = !machine_.gpu ? 2048 : streams ? 32'768 : 8192, longest = demand.lengths[0];
    const double typical = demand.mean_length * static_cast<double>(share);
    int64_t budget =
        std::min(tokens_of(capacity.examples), typical < 1.25 * static_cast<double>(enough) ? enough * 3 / 2 : enough);
    if (!options_.micro_batch_size) capacity.examples = demand.batch_size;
    for (;; budget = ceil_div(budget, 2)) {
      capacity.tokens = std::max(budget, longest);
      all.push_back(capacity);
      if (budget <= longest) return all;
    }
  }

  std::vector<PipelineShape> shapes(int stages) const {
    if (stages == 1) return {{}};
    if (!options_.cuts.empty()) return {{stages, static_cast<int>(options_.cuts.size() + 1) / stages, true}};
    if (options_.interleave.value_or(1) > 1) return {{stages, options_.interleave.value_or(1), true}};
    std::vector<PipelineShape> all{{stages, 1, true}, {stages, 1, false}};
    for (const int rounds : {2, 3, 4}) {
      const bool possible =
          !options_.interleave && demands_[0].purpose == Purpose::Train && 2 * stages * rounds <= model_.size();
      if (possible) all.push_back({stages, rounds, true});
    }
    return all;
  }

  std::vector<SliceTime> layer_times(const Capacity& capacity) const {
    Plan single{
        1, {{1, model_.size()}, std::vector<int>(model_.size() + 1), std::vector<bool>(model_.size())}, {capacity}};
    std::iota(single.placement.cuts.begin(), single.placement.cuts.end(), 0);
    single.capacities[0].micro_batches = 1;
    single.stages.resize(1);
    single.times.resize(model_.size());
    fitter_.measure(single, 0);
    const int64_t frames = capacity.encoder_rows(model_);
    for (int index = 0; index < model_.size(); ++index) {
      const Layer& layer = *model_.layers[index];
      const int64_t rows = model_.message_rows(layer.stream == Stream::Text ? capacity.tokens : frames,
                                               !layer.has_memory    ? 0
                                               : model_.has_encoder ? frames
                                                                    : capacity.tokens);
      single.times[index].transfer =
          kLinkLatency +
          static_cast<double>(rows * model_.width * size_of(blueprint_.dtype)) / (machine_.link_speed * 1e9);
      single.times[index].handover = machine_.gpu ? kGpuHandover : kCpuHandover;
    }
    return single.times;
  }

  void size_stages(Plan& plan, const std::vector<SliceTime>& layers) const {
    plan.times = slice_times(layers, plan.placement.cuts);
    for (int stage = 0; stage < plan.placement.shape.stages; ++stage) fitter_.fit(plan, stage);
    plan.fits = plan.peak_bytes() <= machine_.memory && plan.adapter_fits() &&
                plan.host_bytes(machine_.ranks_on_host) <= machine_.host_memory;
  }

  // From an even split, passes layers from the fullest stage towards the emptiest, until all fit or that stops helping.
  void relieve_fullest_stage(Plan& plan, const std::vector<SliceTime>& layers) const {
    if (plan.fits) return;
    plan.placement.cuts = even_cuts(layers, plan.placement.shape.stages);
    size_stages(plan, layers);
    while (!plan.fits) {
      int64_t total = 0;
      for (const StageMemory& stage : plan.stages) total += stage.peak;
      if (total > machine_.memory / 8 * 9 * std::ssize(plan.stages)) return;
      const auto [least, most] = std::ranges::minmax_element(plan.stages, {}, &StageMemory::peak);
      const auto emptiest = least - plan.stages.begin(), fullest = most - plan.stages.begin();
      Plan moved = plan;
      std::vector<int>& cuts = moved.placement.cuts;
      if (cuts[fullest + 1] - cuts[fullest] == 1) return;
      for (auto cut = std::min(emptiest, fullest) + 1; cut <= std::max(emptiest, fullest); ++cut) {
        cuts[cut] += fullest < emptiest ? -1 : 1;
      }
      size_stages(moved, layers);
      if (std::max(moved.stages[fullest].peak, moved.stages[emptiest].peak) >= most->peak) return;
      plan = std::move(moved);
    }
  }

  // Without `given_cuts`, which leave out the model's two ends, it chooses them.
  Plan place(int replicas, const PipelineShape& shape, const std::vector<int>& given_cuts, const Capacity& capacity,
             const StepWork& work) const {
    const std::vector<SliceTime>& layers = work.full;
    Plan plan{replicas,
              {shape, given_cuts, std::vector<bool>(model_.size())},
              {capacity},
              std::vector<StageMemory>(shape.stages)};
    for (size_t other = 1; other < demands_.size(); ++other) {
      plan.capacities.push_back(capacities(demands_[other], replicas, shape.stages).back());
    }
    plan.micro_batches = static_cast<int>(std::min<int64_t>(work.micro_batches, kLongestSimulation));
    plan.step_examples = step_examples();
    for (int layer = 0; layer < model_.size() && options_.expand_weights == ExpandWeights::All; ++layer)
      plan.placement.expanded.insert(layer);
    std::vector<int>& cuts = plan.placement.cuts;
    if (cuts.empty()) {
      cuts = fastest_cuts(layers, shape, plan.micro_batches);
    } else {
      cuts.insert(cuts.begin(), 0);
      cuts.push_back(model_.size());
    }
    size_stages(plan, layers);
    if (shape.stages > 1 && shape.rounds == 1 && given_cuts.empty()) relieve_fullest_stage(plan, layers);
    predict(plan, work);
    return plan;
  }

  void predict(Plan& plan, const StepWork& work) const {
    plan.timeline = simulate(training_schedules(plan.placement.shape, plan.micro_batches), plan.times);
    plan.step_seconds = predict_step(plan, work);
  }

  // A byte saves several times as much by sparing recomputation as by holding expanded weights, so those come last.
  void spend_spare_memory(Plan& plan) const {
    grow_further_executors(plan);
    const Capacity& capacity = plan.capacities[0];
    const bool decodes_from_codes =
        capacity.purpose == Purpose::Generate && capacity.examples * capacity.beams <= ops::QuantMatmul::kRowsAtOnce;
    if (options_.expand_weights != ExpandWeights::Auto || !machine_.gpu || decodes_from_codes) return;
    const int stages = plan.placement.shape.stages;
    for (int stage = 0; stage < stages; ++stage) fitter_.expand_weights(plan, stage);
    predict(plan, step_work(capacity, plan.replicas, stages));
  }

  // They were planned at their smallest. Each now takes the largest size that fits.
  void grow_further_executors(Plan& plan) const {
    for (size_t other = 1; other < demands_.size(); ++other) {
      for (const Capacity& capacity : capacities(demands_[other], plan.replicas, plan.placement.shape.stages)) {
        plan.capacities[other] = capacity;
        for (int stage = 0; stage < plan.placement.shape.stages; ++stage) fitter_.measure(plan, stage);
        if (plan.peak_bytes() <= machine_.memory) break;
      }
    }
  }

  const Blueprint& blueprint_;
  const Model& model_;
  const std::vector<Demand>& demands_;
  const Machine& machine_;
  const PlacementOptions& options_;
  Offload offload_;
  StageFitter fitter_;
};

// plan_with(offload, seconds to beat) may give nothing.
template <class PlanWith>
std::optional<Plan> best_over_offloading(Purpose purpose, const Machine& machine, const PlacementOptions& options,
                                         const PlanWith& plan_with) {
  if (options.offload != Offload::Auto) return plan_with(options.offload, INFINITY);
  std::optional<Plan> best = plan_with(Offload::None, INFINITY);
  for (const Offload offload : {Offload::Weights, Offload::Activations, Offload::All}) {
    if (!machine.gpu || (best && best->fits && !recomputes(*best))) break;
    if (offload != Offload::Weights && (purpose != Purpose::Train || options.recompute == Recompute::None)) break;
    if (offload != Offload::Activations && options.expand_weights == ExpandWeights::All) continue;
    const double least_gain = best && best->offloads() ? kLeastGain : kLeastGainOfOffloading;
    std::optional<Plan> plan = plan_with(offload, best && best->fits ? best->step_seconds / least_gain : INFINITY);
    if (plan && (!best || beats(*plan, *best, least_gain))) best = std::move(plan);
  }
  return best;
}

void check_layout_flags(const PlacementOptions& options, int ranks, int layers) {
  if (options.recompute == Recompute::None &&
      (options.offload == Offload::Activations || options.offload == Offload::All))
    refuse(
        "offloaded activations are the inputs of recomputed blocks; leave out --recompute none, or pass --offload "
        "weights");
  if (options.expand_weights == ExpandWeights::All &&
      (options.offload == Offload::Weights || options.offload == Offload::All))
    refuse("offloaded weights cannot be kept expanded; leave out --expand-weights all, or --offload");
  const int stages = options.pp.value_or(1);
  if (ranks % stages != 0) {
    refuse("--pp {} does not divide the {} rank{}; start a multiple of {} ranks, or change --pp", stages, ranks,
           ranks == 1 ? "" : "s", stages);
  }
  if ((options.interleave.value_or(1) > 1 || !options.cuts.empty()) && stages == 1) {
    refuse("--interleave and --cuts need --pp, of 2 or more");
  }
  if (int64_t{stages} * options.interleave.value_or(1) > layers) {
    refuse("--pp {} asks for more slices than the model's {} layers; lower it", stages, layers);
  }
  const std::vector<int>& cuts = options.cuts;
  if (!cuts.empty() && ((cuts.size() + 1) % stages != 0 || cuts.front() < 1 || cuts.back() >= layers ||
                        std::ranges::adjacent_find(cuts, std::greater_equal()) != cuts.end())) {
    refuse("--cuts needs rising layer numbers from 1 to {}, which make a multiple of {} slices", layers - 1, stages);
  }
}

}  // namespace

void Demand::add(int64_t tokens, int64_t longest_sequence_in_it, int64_t cached) {
  mean_length += (static_cast<double>(tokens) - mean_length) / static_cast<double>(++examples);
  mean_cached += (static_cast<double>(cached) - mean_cached) / static_cast<double>(examples);
  most_cached = std::max(most_cached, cached);
  longest_sequence = std::max(longest_sequence, longest_sequence_in_it);
  if (std::ssize(lengths) == batch_size && tokens <= lengths.back()) return;
  lengths.insert(std::ranges::upper_bound(lengths, tokens, std::greater()), tokens);
  if (std::ssize(lengths) > batch_size) lengths.pop_back();
}

std::optional<Plan> repeat_plan(const Blueprint& blueprint, const std::vector<Demand>& demands, const Machine& machine,
                                const PlacementOptions& options, const PlanChoice& earlier) {
  check_layout_flags(options, machine.ranks, blueprint.model.size());
  return best_over_offloading(demands[0].purpose, machine, options, [&](Offload offload, double) {
    return Planner(blueprint, demands, machine, options, offload).plan_like(earlier);
  });
}

Plan make_plan(const Blueprint& blueprint, const std::vector<Demand>& demands, const Machine& machine,
               const PlacementOptions& options) {
  check_layout_flags(options, machine.ranks, blueprint.model.size());
  const auto fastest = [&](Offload offload, double seconds_to_beat) {
    return Planner(blueprint, demands, machine, options, offload).fastest(seconds_to_beat);
  };
  return best_over_offloading(demands[0].purpose, machine, options, fastest).value_or(Plan());
}

}  // namespace floe

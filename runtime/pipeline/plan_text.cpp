// A plan in words.

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "runtime/pipeline/planner.h"

namespace floe {
namespace {

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", format_count(count), noun, count == 1 ? "" : "s");
}

std::string describe_offloading(const StageMemory& stage, int64_t blocks) {
  if (stage.host_weights + stage.host_activations == 0) return "";
  const Backend::Traffic& traffic = stage.footprints[0].traffic;
  return fmt::format(
      "    on the host: the weights of {} ({}) and {} of activations; a micro-batch moves {}, and is predicted to wait "
      "{:.0f} ms\n",
      counted(blocks, "block"), format_bytes(stage.host_weights), format_bytes(stage.host_activations),
      format_bytes(traffic.bytes), 1e3 * traffic.waiting_seconds);
}

std::string describe_stage(const Plan& plan, const Model& model, int stage) {
  const Placement& placement = plan.placement;
  std::vector<std::string> slices;
  for (int slice = stage; slice < placement.shape.slices(); slice += placement.shape.stages) {
    const int first = placement.cuts[slice], last = placement.cuts[slice + 1] - 1;
    slices.push_back(model.layers[first]->name + (first == last ? "" : " to " + model.layers[last]->name));
  }
  std::set<int> recomputed, expanded, offloaded;
  for (const int layer : placement.layers_of(stage)) {
    const int block = model.layers[layer]->block;
    if (placement.recomputed[layer]) recomputed.insert(block);
    if (placement.expanded.contains(layer) && block >= 0) expanded.insert(block);
    if (placement.offloaded.contains(layer)) offloaded.insert(block);
  }
  return fmt::format("  stage {}: {} ({} fixed), {} recomputed{}; {}\n", stage, format_bytes(plan.stages[stage].peak),
                     format_bytes(plan.stages[stage].persistent), counted(std::ssize(recomputed), "block"),
                     expanded.empty() ? "" : fmt::format(", {} with expanded weights", expanded.size()),
                     fmt::join(slices, ", ")) +
         describe_offloading(plan.stages[stage], std::ssize(offloaded));
}

}  // namespace

std::string describe_plan(const Plan& plan, const Model& model) {
  const PipelineShape& shape = plan.placement.shape;
  const Capacity& capacity = plan.capacities[0];
  std::string text = fmt::format("Layout: {} x {}", counted(plan.replicas, "replica"), counted(shape.stages, "stage"));
  if (shape.stages > 1 && capacity.purpose == Purpose::Train) {
    text += shape.rounds > 1 ? fmt::format(", interleaved 1F1B with {} slices each", shape.rounds)
            : shape.overlap  ? ", 1F1B with overlapped transfers"
                             : ", 1F1B";
  }
  text += fmt::format("; micro-batches of up to {}\n", capacity.example_name.empty()
                                                           ? counted(capacity.tokens, "token")
                                                           : counted(capacity.examples, capacity.example_name));
  for (int stage = 0; stage < shape.stages; ++stage) text += describe_stage(plan, model, stage);
  return text;
}

std::string plan_warnings(const Plan& plan, const Model& model, const Machine& machine) {
  std::string text;
  const char* devices = machine.gpu ? "GPUs" : "ranks";
  if (plan.trains() && plan.step_examples < machine.ranks) {
    text += fmt::format(
        "warning: a step has {} for {} {}, so at least {} will be idle at any moment. Raise --batch-size{}\n",
        counted(plan.step_examples, "row"), machine.ranks, devices, machine.ranks - plan.step_examples,
        plan.replicas > 1 ? ", or start fewer ranks" : "");
  } else if (plan.trains() && plan.occupancy() < 0.8) {
    text += fmt::format(
        "warning: {} rows do not divide among {} replicas, which leaves the {} idle {:.0f}% of the time. "
        "Make --batch-size a multiple of {}\n",
        plan.step_examples, plan.replicas, devices, 100 * (1 - plan.occupancy()), plan.replicas);
  }
  if (machine.attends_plainly(model)) {
    text +=
        fmt::format("Attention takes the plain kernel, which is much slower: the fast one needs {}\n",
                    machine.architecture < 75
                        ? "Turing (sm_75) or later"
                        : fmt::format("a head size of 64, 80, 96 or 128, or in bf16 256, or 512 on Hopper; this is {}",
                                      model.head_size));
  }
  return text;
}

nlohmann::ordered_json layout_as_json(const Plan& plan) {
  const Placement& placement = plan.placement;
  return {{"dp", plan.replicas},
          {"pp", placement.shape.stages},
          {"interleave", placement.shape.rounds},
          {"cuts", std::vector(placement.cuts.begin() + 1, placement.cuts.end() - 1)},
          {"micro_batches", plan.micro_batches},
          {"recomputed_layers", std::ranges::count(placement.recomputed, true)},
          {"expanded_layers", placement.expanded.size()},
          {"offloaded_layers", placement.offloaded.size()}};
}

std::string why_it_does_not_fit(const Plan& plan, const Blueprint& blueprint, const Machine& machine,
                                const PlacementOptions& options) {
  if (!plan.adapter_fits())
    return "the job does not fit: a GPU holds at most 2^31 adapter values. You can use more stages, or lower --lora-r";
  if (plan.peak_bytes() <= machine.memory) {
    return fmt::format(
        "the job does not fit: offloading needs {} of a host's memory, and may take {}. You can use more GPUs, or {}",
        format_bytes(plan.host_bytes(machine.ranks_on_host)), format_bytes(machine.host_memory),
        options.host_memory == machine.host_memory ? "raise --host-memory"
                                                   : "free some, or raise the job's or container's limit");
  }
  const int stages = plan.placement.shape.stages;
  const Purpose purpose = plan.capacities[0].purpose;
  const Quant quant = blueprint.weights.format.quant;
  std::vector<std::string> remedies{stages < machine.ranks && options.pp ? "raise or leave out --pp"
                                    : machine.gpu                        ? "use more GPUs"
                                                                         : "free some memory"};
  if (purpose == Purpose::Train && options.recompute == Recompute::None)
    remedies.emplace_back("leave out --recompute none");
  if (machine.gpu && options.offload != Offload::Auto && options.offload != Offload::All)
    remedies.emplace_back("leave out --offload");
  if (options.expand_weights == ExpandWeights::All) remedies.emplace_back("leave out --expand-weights all");
  if (blueprint.model.frames == 0)
    remedies.emplace_back(purpose == Purpose::Generate ? "lower --max-new-tokens" : "lower --seq-len");
  if (purpose == Purpose::Train) remedies.emplace_back("lower the adapter's rank");
  if (!blueprint.model.checkpoint_format && (quant == Quant::None || quant == Quant::Int8))
    remedies.emplace_back("use --quant nf4");
  if (options.gpu_memory == machine.memory) remedies.emplace_back("raise --gpu-memory");
  return fmt::format("the job does not fit: in {} it needs at least {} on a rank, which may take {}. You can {}",
                     counted(stages, "stage"), format_bytes(plan.peak_bytes()), format_bytes(machine.memory),
                     fmt::join(remedies, ", or "));
}

}  // namespace floe

#include "kernels/trials/op_trials.h"

namespace floe {
namespace {

constexpr int64_t kTrialBytes = int64_t{256} << 20;

}  // namespace

std::vector<OpTrial> op_trials() {
  std::vector<OpTrial> trials;
  const AddTrial add = [&](OpTrial::Terms terms, std::function<void(OpRig&)> run) {
    trials.push_back({std::move(terms), std::move(run)});
  };
  add_row_trials(add);
  add_attention_trials(add);
  add_product_trials(add);
  add_expert_trials(add);
  add_delta_trials(add);
  add_eight_bit_trials(add);
  add_operand_trials(add);
  return trials;
}

OpJudge::OpJudge(Backend& reference, Backend& tested)
    : reference_(reference),
      tested_(tested),
      reference_memory_(reference.allocate(kTrialBytes)),
      tested_memory_(tested.allocate(kTrialBytes)) {}

double OpJudge::error_over_tolerance(const OpTrial& trial) const {
  const DType dtype = tested_.dtype();
  OpRig expected(reference_, reference_memory_, dtype), found(tested_, tested_memory_, dtype);
  trial.run(expected);
  trial.run(found);
  FLOE_CHECK(!expected.outputs.empty());
  double worst = 0;
  for (size_t output = 0; output < expected.outputs.size(); ++output) {
    double miss = 0, size = 1e-30;
    for (size_t i = 0; i < expected.outputs[output].size(); ++i) {
      miss += std::pow(found.outputs[output][i] - expected.outputs[output][i], 2);
      size += std::pow(expected.outputs[output][i], 2);
    }
    if (!std::isfinite(miss)) return INFINITY;
    worst = std::max(worst, std::sqrt(miss / size));
  }
  return worst / (trial.terms.slack * (dtype == DType::BF16 ? 4e-3 : 5e-4));
}

}  // namespace floe

#include "model/layers/mlp.h"

namespace floe {

void Mlp::load(WeightLoader& loader) {
  up_.load(loader);
  down_.load(loader);
}

std::any Mlp::prepare(const Pass& pass, const Flow& in, Arena& keep) const {
  const Rows& rows = pass.batch.rows(stream);
  Saved saved{pass.take(keep, rows.count, up_.linear.out(), up_.linear.slots())};
  saved.up_low_rank = up_.forward(pass, rows, in.hidden, saved.raised, keep);
  const Tensor activated = pass.take(pass.scratch, rows.count, down_.in(), down_.slots());
  pass.run(ops::Activate{activation_, saved.raised, activated});
  saved.down = down_.prepare(pass, rows, activated, keep);
  return saved;
}

void Mlp::output(const Pass& pass, const Flow& in, const std::any& saved, const Flow& out) const {
  down_.multiply(pass, std::any_cast<const Saved&>(saved).down, out.hidden, in.hidden);
}

void Mlp::backward(const Pass& pass, const Flow& in, const std::any& saved, Flow& gradient, bool propagate) const {
  const auto& [raised, up_low_rank, down] = std::any_cast<const Saved&>(saved);
  const Rows& rows = pass.batch.rows(stream);
  {
    const Arena::Scope scope(pass.scratch);
    const Tensor activated = pass.take(pass.scratch, rows.count, down_.in());  // holds its own gradient first
    down_.backward(pass, rows, down.low_rank, gradient.hidden, activated);
    pass.run(ops::ActivateBackward{activation_, raised, activated, down_.slots() > 0});
    down_.backward_from_input(pass, rows, activated, gradient.hidden);
  }
  const Tensor& d_raised = raised;
  up_.backward(pass, rows, in.hidden, up_low_rank, d_raised, propagate ? gradient.hidden : Tensor{});
}

}  // namespace floe

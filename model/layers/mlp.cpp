#include "model/layers/mlp.h"

namespace floe {
namespace {

ops::Project in_strips(const Pass& pass, ops::Project op) {
  op.workspace = pass.scratch.take(DType::F32, 1, op.strip_tiling().workspace);
  return op;
}

// An activation and the adapters' products next to it: in one pass over memory where they can be, else in turn.
void activate(const Pass& pass, const ops::Activate& activation, const ops::Project& down) {
  const Arena::Scope scope(pass.scratch);
  if (activation.kind == ops::Activation::SwiGlu && down.suits_strips()) {
    return pass.run(ops::AdaptedSwiGlu{activation, in_strips(pass, down)});
  }
  pass.run(activation);
  project(pass, down);
}

void activate_backward(const Pass& pass, const ops::ActivateBackward& activation, const ops::Project& down,
                       const ops::Project& up) {
  const Arena::Scope scope(pass.scratch);
  if (activation.kind == ops::Activation::SwiGlu && down.suits_strips() && up.adapters.size() == 2) {
    return pass.run(ops::AdaptedSwiGluBackward{activation, in_strips(pass, down), in_strips(pass, up)});
  }
  pass.run(activation);
  project(pass, down);
  project(pass, up);
}

}  // namespace

void Mlp::load(WeightLoader& loader) {
  up_.load(loader);
  down_.load(loader);
}

std::any Mlp::prepare(const Pass& pass, const Flow& in, Arena& keep) const {
  const Rows& rows = pass.batch.rows(stream);
  Saved saved{pass.take(keep, rows.count, up_.linear.out(), up_.linear.slots())};
  saved.up_low_rank = up_.forward(pass, rows, in.hidden, saved.raised, keep);
  const Tensor activated = pass.take(pass.scratch, rows.count, down_.in(), down_.slots());
  saved.down = down_.input(pass, activated, keep);
  activate(pass, {activation_, saved.raised, activated}, down_.forward_projection(pass, rows, saved.down));
  return saved;
}

void Mlp::output(const Pass& pass, const Flow& in, const std::any& saved, const Flow& out) const {
  down_.multiply(pass, std::any_cast<const Saved&>(saved).down, out.hidden, in.hidden);
}

void Mlp::backward(const Pass& pass, const Flow& in, const std::any& saved, Flow& gradient, bool propagate) const {
  const auto& [raised, up_low_rank, down] = std::any_cast<const Saved&>(saved);
  const Rows& rows = pass.batch.rows(stream);
  const Linear::Operand d_raised = up_.linear.output_gradient(pass, raised, up_low_rank);  // in place
  {
    const Arena::Scope scope(pass.scratch);
    const Tensor activated = pass.take(pass.scratch, rows.count, down_.in());  // holds its own gradient first
    down_.backward(pass, rows, down.low_rank, gradient.hidden, activated);
    activate_backward(pass, {activation_, raised, activated, down_.slots() > 0},
                      down_.a_projection(pass, rows, activated, gradient.hidden),
                      up_.linear.b_projection(pass, rows, d_raised));
  }
  up_.backward_projected(pass, rows, in.hidden, d_raised, propagate ? gradient.hidden : Tensor{});
}

}  // namespace floe

#include "kernels/ops/operands.h"

#include <algorithm>

#include "kernels/ops/shape_checks.h"

namespace floe::ops {
namespace {

constexpr int64_t kPanel = ClusterTiling::kPanelColumns;

int units_of(const LowRanks& adapters) {
  return static_cast<int>(ceil_div(adapters.rank(), ClusterTiling::kUnitRanks));
}

bool suits_clusters(const Project& op, const Tensor& norm_weight) {
  return !op.adapters.empty() && op.adapters.size() * units_of(op.adapters) <= ClusterTiling::kMostUnits &&
         op.x.cols % kPanel == 0 && (!norm_weight || norm_weight.cols == op.x.cols);
}

// The widest strip of whole steps, up to `most` columns, that divides `columns` evenly; or wider, if a cluster's
// strips would not cover the row.
int64_t strip_width(const Project& op, int64_t columns, int64_t most, int64_t step) {
  int64_t width = most;
  while (round_up(columns, step) % width != 0) width -= step;
  return std::max(width, round_up(ceil_div(op.x.cols, ClusterTiling::kMostStrips), step));
}

ClusterTiling cut_into_strips(const Project& op, int64_t width) {
  constexpr int64_t kMultiprocessors = 132;
  const int64_t rank = op.adapters.rank(),
                strips = std::max<int64_t>(2, ceil_div(op.x.cols, width));  // one is no cluster
  ClusterTiling tiling{{}, strips, width, units_of(op.adapters)};
  for (int64_t i = 0; i < kMaxStacked; ++i) {
    const int64_t first = op.adapters[i].column, columns = op.adapters[i].basis.cols;
    tiling.widest = std::max(tiling.widest, columns);
    tiling.first_blocks.at(i + 1) = tiling.first_blocks.at(i) + ceil_div(first + columns, width) - first / width;
  }
  // At most: a GPU takes as many as it can run at once. A partial gradient costs as much as a step.
  tiling.row_blocks = std::min(kMultiprocessors / std::min(strips, tiling.first_blocks.back()),
                               ceil_div(op.x.rows, int64_t{ClusterTiling::kStepRows} * (op.coefficients ? 2 : 1)));
  tiling.projected_floats = op.projected ? tiling.first_blocks.back() * op.x.rows * rank : 0;
  tiling.workspace =
      tiling.projected_floats + (op.coefficients ? op.adapters.slots() * tiling.row_blocks * tiling.widest : 0);
  return tiling;
}

// Of an op that moves only `bytes` where it is fused.
template <class Fused>
Work fused_work(const Fused& op, double bytes) {
  const Work products = checked_work(op.project);
  if (op.project.x.rows == 0) return {};
  FLOE_CHECK(op.fuses() && op.project.workspace.size() >= op.tiling().workspace);
  Work work{.kind = products.kind, .bytes = bytes, .flops = products.flops, .unfused_bytes = -bytes};
  op.for_each_part([&](const auto& part) { work.unfused_bytes += checked_work(part).bytes; });
  return work;
}

}  // namespace

ClusterTiling ReadyOperand::tiling() const {
  constexpr int64_t kInputStrip = 512;
  const LowRanks& adapters = project.adapters;
  if (!project.coefficients) return cut_into_strips(project, strip_width(project, project.x.cols, kInputStrip, kPanel));
  // Without codes, a strip that has no adapter is skipped. A warp adds up the projection onto each 8 ranks.
  const int64_t step = warp_columns(units_of(adapters)), fewest_warps = 2 * adapters.size() * units_of(adapters);
  const int64_t width = strip_width(project, coded ? project.x.cols : adapters[0].basis.cols, kMostWarps * step, step);
  return cut_into_strips(project, std::max(width, fewest_warps * step));
}

bool ReadyOperand::fuses() const {
  constexpr int64_t kWidestInputStrip = 640;  // leaves shared memory for enough warps' rows
  if (!suits_clusters(project, norm.weights.weight)) return false;
  if (coded && coded.codes.dtype != DType::E4M3) return false;
  if (!coded && !norm.x && project.adapters.size() == 1) return false;  // a Project alone is as fast
  if (!project.coefficients) return tiling().strip_columns <= kWidestInputStrip;
  if (units_of(project.adapters) > 2) return false;
  const int64_t step = warp_columns(units_of(project.adapters));
  return tiling().strip_columns <= kMostWarps * step &&
         std::ranges::all_of(project.adapters, [&](const LowRank& one) { return one.column % step == 0; });
}

ClusterTiling InputGradient::tiling() const {
  const int64_t most = int64_t{kWarpColumns} * most_warps(static_cast<bool>(project.dropout.token_keys));
  return cut_into_strips(project, strip_width(project, project.x.cols, most, kPanel));
}

bool InputGradient::fuses() const {
  constexpr int64_t kFewestRows = 1024;  // below that, the many partial gradients cost more than is saved
  if (!suits_clusters(project, norm.weights.weight)) return false;
  const bool masked = static_cast<bool>(project.dropout.token_keys);
  const bool gains = masked ? units_of(project.adapters) <= 2 && (norm.x || update.out)
                            : norm.x && project.adapters.size() == 1 && project.x.rows >= kFewestRows;
  return gains && tiling().strip_columns <= int64_t{kWarpColumns} * most_warps(masked);
}

Work work_of(const ReadyOperand& op) {
  const Project& project = op.project;
  FLOE_CHECK(project.projected && !(project.coefficients && (op.norm.x || project.dropout.token_keys)));
  FLOE_CHECK(!op.norm.x || (op.norm.out.data == project.x.data && !op.norm.coded && !op.norm.addend));
  if (op.coded) return fused_work(op, bytes_of(project.x, op.coded.codes));
  return fused_work(op, op.norm.x ? 2 * bytes_of(project.x) : checked_work(project).bytes);
}

Work work_of(const InputGradient& op) {
  const auto& [update, norm, project] = op;
  FLOE_CHECK(!project.projected && (!norm.x || (norm.add && norm.out.data == project.x.data)));
  FLOE_CHECK(!update.out || (project.dropout.token_keys && update.addend.data == update.out.data &&
                             (norm.x ? update.out.data == norm.d_out.data && !update.frozen : !!update.frozen)));
  return fused_work(op, 4 * bytes_of(project.x));
}

}  // namespace floe::ops

// How ops are cut into a GPU's blocks. For those that write partial sums, that decides the workspace on every back end.

#include <algorithm>

#include "kernels/ops/linear.h"

namespace floe::ops {
namespace {

// Cuts each adapter's columns into blocks of this width, and returns their count.
int64_t place_blocks(const LowRanks& adapters, int64_t width, Project::Tiling& tiling) {
  for (int64_t i = 0; i < kMaxStacked; ++i) {
    const int64_t columns = i < adapters.size() ? adapters[i].basis.cols : 0;
    tiling.widest = std::max(tiling.widest, columns);
    tiling.first_blocks.at(i + 1) = tiling.first_blocks.at(i) + ceil_div(columns, width);
  }
  return tiling.first_blocks.back();
}

}  // namespace

int64_t Matmul::deep_tile_rows(int64_t blocks) const {
  constexpr int64_t kLeastDepth = 2560;  // the tensor cores idle between tiles
  constexpr int64_t kTileCost = 24;      // in rows: fetching the weights
  constexpr double kLeastFill = 0.96;
  if (bias || size_of(out.dtype) != 2 || size_of(x.dtype) != 2 || x.cols < kLeastDepth) return 0;
  const auto turns = [&](int64_t rows) {
    return ceil_div(ceil_div(out.rows, rows) * ceil_div(out.cols, DeepTile::kColumns), blocks);
  };
  int64_t best = DeepTile::kMostRows;
  for (int64_t rows = best; rows >= DeepTile::kFewestRows; rows -= DeepTile::kRowStep) {
    if (turns(rows) * (rows + kTileCost) < turns(best) * (best + kTileCost)) best = rows;
  }
  const int64_t room = turns(best) * blocks * best * DeepTile::kColumns;
  return static_cast<double>(out.size()) >= kLeastFill * static_cast<double>(room) ? best : 0;
}

Project::Tiling Project::tiling() const {
  constexpr int64_t kBlocks = 264;  // one wave on the largest GPUs
  const int64_t rank = adapters.rank(), count = adapters.size();
  const int64_t blocks = std::max<int64_t>(1, kBlocks / ceil_div(rank, Tiling::kRankStep));
  const int64_t rows = std::max<int64_t>(1, ceil_div(x.rows, Tiling::kTile));
  Tiling tiling{.column_tiles = 1};
  const auto cut_columns = [&] { return place_blocks(adapters, tiling.column_tiles * Tiling::kTile, tiling); };
  int64_t most_row_blocks = 0;  // the workspace only grows with the rows, so that a plan holds for fewer
  if (projected) {
    tiling.row_tiles = coefficients ? joint_row_tiles(rank) : 1;
    most_row_blocks = ceil_div(rows, tiling.row_tiles);
    const int64_t most_blocks = std::max(blocks, count * most_row_blocks);
    while (cut_columns() * most_row_blocks > most_blocks) ++tiling.column_tiles;
    tiling.projected_floats = most_blocks * tiling.row_tiles * Tiling::kTile * rank;
  } else {
    most_row_blocks = std::max<int64_t>(1, blocks / cut_columns());
    tiling.row_tiles = ceil_div(rows, most_row_blocks);
  }
  tiling.row_blocks = ceil_div(rows, tiling.row_tiles);
  tiling.workspace = tiling.projected_floats + (coefficients ? adapters.slots() * most_row_blocks * tiling.widest : 0);
  return tiling;
}

Project::Tiling Project::strip_tiling() const {
  const int64_t blocks = x.rows < 4096 ? 132 : 264;  // two waves divide more evenly, for twice the partial sums
  Tiling tiling{};
  const int64_t strips = place_blocks(adapters, kStripColumns, tiling), rank = adapters.rank();
  tiling.row_blocks = std::max<int64_t>(1, blocks / tiling.first_blocks[1]);
  tiling.projected_floats = projected ? strips * x.rows * rank : 0;
  tiling.workspace =
      tiling.projected_floats + (coefficients ? adapters.slots() * tiling.row_blocks * tiling.widest : 0);
  return tiling;
}

QuantMatmul::Tiling QuantMatmul::tiling() const {
  constexpr int64_t kBlocks = 132;  // one on each multiprocessor of the largest GPUs
  int64_t bands = Tiling::bands(a.rows, false);
  for (const QuantMatrix& matrix : matrices) bands += Tiling::bands(matrix.rows, matrix.format.four_bit());
  const int64_t row_blocks = ceil_div(bands, Tiling::kWarps);
  const int64_t columns = round_up(ceil_div(x.cols, std::max<int64_t>(1, kBlocks / row_blocks)), kDepthStep);
  return {ceil_div(x.cols, columns), columns, row_blocks};
}

}  // namespace floe::ops

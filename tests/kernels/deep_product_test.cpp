// Hopper's own 16-bit product: which products it takes, and each of its kernels against cuBLASLt's sums in fp32.

#include "kernels/gpu.h"
#include "kernels/trials/op_rig.h"
#include "tests/support/test_support.h"

namespace floe {
namespace {

using DeepTile = ops::Matmul::DeepTile;
constexpr int64_t kBlocks = 132;  // an H100's

ops::Matmul product_of(int64_t rows, int64_t cols, int64_t depth, DType result = DType::BF16) {
  Arena memory = Arena::counting();
  return {memory.take(DType::BF16, rows, depth), memory.take(DType::BF16, cols, depth),
          memory.take(result, rows, cols)};
}

// How many values of `whole` are wrong: in op.out by more than a rounding, or around it by having been written.
int64_t wrong_values(Backend& backend, const ops::Matmul& op, const Tensor& whole, const Tensor& floats) {
  const Tensor sums = floats.row_range(0, op.out.rows);
  backend.run(ops::Matmul{op.x, op.w, sums, op.backward});
  const std::vector<float> exact = backend.download_floats(sums), before = backend.download_floats(whole);
  backend.run(op);
  const std::vector<float> after = backend.download_floats(whole);
  const float rounding = backend.dtype() == DType::BF16 ? 0x1p-8F : 0x1p-11F;
  int64_t wrong = 0;
  for (int64_t i = 0; i < whole.size(); ++i) {
    const int64_t row = i / whole.cols, column = i % whole.cols;
    const bool inside = row < sums.rows && column < sums.cols;
    const float expected = inside ? exact[row * sums.cols + column] + (op.addend ? before[i] : 0) : before[i];
    wrong += std::abs(after[i] - expected) <= (inside ? rounding * std::abs(expected) + 1e-4F : 0) ? 0 : 1;
  }
  return wrong;
}

// Each block takes two tiles, and the last row, column and step of tiles are cut short.
void try_every_tile(DType dtype) {
  constexpr int64_t kTilesDown = 22, kColumns = 12 * DeepTile::kColumns - 8, kWidest = kColumns + 8;
  open_gpu(0);
  const auto backend = make_gpu_backend(dtype, true);
  OpRig rig(*backend, backend->allocate(1 << 28), dtype);
  const Tensor x = rig.random(kTilesDown * DeepTile::kMostRows, kWidest), w = rig.random(kWidest, kWidest, 0.02F);
  const Tensor whole = rig.random(x.rows, kWidest), floats = rig.arena.take(DType::F32, x.rows, kColumns);
  int64_t depth = 2560;
  for (int64_t tile = DeepTile::kFewestRows; tile <= DeepTile::kMostRows; tile += DeepTile::kRowStep) {
    for (const auto& [backward, adds] : {std::pair{false, false}, {false, true}, {true, false}, {true, true}}) {
      const int64_t rows = kTilesDown * tile - 5;
      const Tensor out = whole.row_range(0, rows).columns(0, kColumns);
      const ops::Matmul op{.x = x.row_range(0, rows).columns(0, depth),
                           .w = w.row_range(0, backward ? depth : kColumns).columns(0, backward ? kColumns : depth),
                           .out = out,
                           .backward = backward,
                           .addend = adds ? out : Tensor{}};
      INFO("depth ", depth);
      REQUIRE(op.deep_tile_rows(kBlocks) == tile);
      CHECK(wrong_values(*backend, op, whole, floats) == 0);
      depth += 24;
    }
  }
}

}  // namespace

TEST_CASE("a deep product gets the tiles that keep every block busy") {
  CHECK(product_of(8192, 4096, 11'008).deep_tile_rows(kBlocks) == 200);
  CHECK(product_of(8448, 4096, 11'008).deep_tile_rows(kBlocks) == 208);
  CHECK(product_of(2048, 12'288, 4096).deep_tile_rows(kBlocks) == 192);
  CHECK(product_of(2390, 2808, 2808).deep_tile_rows(kBlocks) == 200);  // the trial in `floe check`
}

TEST_CASE("a product that is shallow, fills its tiles badly, has a bias or gives fp32 is left to cuBLASLt") {
  CHECK(product_of(8192, 4096, 1280).deep_tile_rows(kBlocks) == 0);
  CHECK(product_of(512, 4096, 11'008).deep_tile_rows(kBlocks) == 0);
  CHECK(product_of(8192, 4096, 11'008, DType::F32).deep_tile_rows(kBlocks) == 0);
  ops::Matmul biased = product_of(8192, 4096, 11'008);
  biased.bias = biased.out.row_range(0, 1);
  CHECK(biased.deep_tile_rows(kBlocks) == 0);
}

TEST_SUITE("gpu" * doctest::skip(gpu_count() == 0)) {
  TEST_CASE("GPU: deep products in every tile" * doctest::skip(gpu_architecture(0) != 90)) {
    SUBCASE("in bf16") { try_every_tile(DType::BF16); }
    SUBCASE("in fp16") { try_every_tile(DType::F16); }
  }
}

}  // namespace floe

// Every CUDA op against the CPU op, in each 16-bit type, on ragged and odd sizes.

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "kernels/gpu.h"
#include "kernels/random.h"
#include "tests/support/test_support.h"

namespace floe {
namespace {

// Builds the same inputs on either back end, and collects the outputs.
class OpRig {
 public:
  OpRig(Backend& on, Arena memory, DType rounding) : backend(on), arena(memory), rounding_(rounding) {}

  // Filled with NaN, so that an element that is never written shows.
  Tensor blank(int64_t rows, int64_t cols, int64_t spare = 0) {
    return filled(backend.dtype(), rows, cols, spare, [](int64_t) { return NAN; });
  }
  Tensor random(int64_t rows, int64_t cols, float deviation = 1, int64_t spare = 0) {
    return filled(backend.dtype(), rows, cols, spare,
                  [&, key = ++key_](int64_t i) { return deviation * random_normal(subkey(key, i)); });
  }
  Tensor floats(int64_t rows, int64_t cols, float deviation = 1, bool positive = false) {
    return filled(DType::F32, rows, cols, 0, [&, key = ++key_](int64_t i) {
      const float value = deviation * random_normal(subkey(key, i));
      return positive ? std::fabs(value) : value;
    });
  }
  Tensor integers(const std::vector<int32_t>& values, int64_t cols = 0) {
    const auto count = static_cast<int64_t>(values.size());
    const Tensor tensor = cols == 0 ? arena.take(DType::I32, 1, count) : arena.take(DType::I32, count / cols, cols);
    backend.upload(values.data(), tensor);
    return tensor;
  }
  Tensor integers_below(int64_t count, int32_t end, int32_t first = 0) {
    std::vector<int32_t> values(count);
    for (int32_t& value : values) value = first + static_cast<int32_t>(subkey(0, ++key_) % (end - first));
    return integers(values);
  }

  // Sequences of these lengths, `gap` rows apart.
  ops::Spans spans(const std::vector<int32_t>& lengths, int32_t gap = 0) {
    std::vector<int32_t> ranges;
    int32_t first = 0;
    for (const int32_t length : lengths) {
      ranges.insert(ranges.end(), {first, length});
      first += length + gap;
    }
    return {integers(ranges, 2), *std::max_element(lengths.begin(), lengths.end()),
            std::accumulate(lengths.begin(), lengths.end(), 0)};
  }

  QuantMatrix quantised(QuantFormat format, int64_t rows, int64_t cols) {
    QuantMatrix matrix = QuantMatrix::take(arena, format, rows, cols, backend.dtype());
    const Tensor source = random(rows, cols, 0.1F);
    if (format.quant == Quant::None) {
      backend.run(ops::Copy{source, matrix.codes});
      return matrix;
    }
    const QuantTables tables = standard_tables(format.quant);
    if (format.four_bit()) backend.upload(&tables, matrix.tables);
    const Tensor scales = format.packed_scales ? arena.take(DType::F32, 1, matrix.scales.cols) : matrix.scales;
    backend.run(ops::Quantize{source.row_range(0, 8), matrix, 0, scales});
    backend.run(ops::Quantize{source.row_range(8, rows - 8), matrix, 8, scales});
    if (format.packed_scales) backend.run(ops::PackScales{scales, matrix});
    return matrix;
  }

  // Adapters of one rank over these (column, width) ranges.
  ops::LowRanks adapters(int64_t rank, const std::vector<std::pair<int64_t, int64_t>>& ranges) {
    ops::LowRanks made;
    for (const auto& [column, width] : ranges) {
      const auto index = static_cast<uint32_t>(made.size());
      made.add({random(rank, width, 0.2F), floats(rank, width), column, rank * index, mix32(index + 1)});
    }
    return made;
  }

  ops::Dropout dropout(bool on, int64_t rows) {
    return on ? ops::Dropout{integers_below(rows, 1 << 30), 20000} : ops::Dropout{};
  }

  void keep(const Tensor& tensor) {
    const Tensor whole{tensor.data, tensor.dtype, 1, (tensor.rows - 1) * tensor.stride + tensor.cols, 0};
    const std::vector<float> all = backend.download_floats(whole);
    std::vector<float>& values = outputs.emplace_back();
    for (int64_t r = 0; r < tensor.rows; ++r) {
      values.insert(values.end(), all.begin() + r * tensor.stride, all.begin() + r * tensor.stride + tensor.cols);
    }
  }

  Backend& backend;
  Arena arena;
  std::vector<std::vector<float>> outputs;

 private:
  Tensor filled(DType dtype, int64_t rows, int64_t cols, int64_t spare, const std::function<float(int64_t)>& value_at) {
    const Tensor tensor = arena.take(dtype, rows, cols, spare);
    const int64_t count = rows * tensor.stride;
    std::vector<float> values(count), stored(count);
    for (int64_t i = 0; i < count; ++i) values[i] = value_at(i);
    convert_floats(values.data(), DType::F32, stored.data(), rounding_, count);
    convert_floats(stored.data(), rounding_, values.data(), DType::F32, count);
    backend.upload(dtype == DType::F32 ? values.data() : stored.data(), {tensor.data, dtype, 1, count, count});
    return tensor;
  }

  DType rounding_;
  uint64_t key_ = 0;
};

// `slack` multiplies the type's own tolerance.
void compare_back_ends(const std::function<void(OpRig&)>& scenario, double slack = 1, bool fp8 = false) {
  static const int architecture = open_gpu(0).architecture;
  for (const DType dtype : {DType::BF16, DType::F16}) {
    if ((dtype == DType::BF16 && architecture < 80) || (fp8 && (dtype == DType::F16 || architecture < 89))) continue;
    static const std::array backends{make_cpu_backend(4), make_gpu_backend(DType::F16, false),
                                     make_gpu_backend(DType::BF16, false)};
    static const std::array memory{backends[0]->allocate(1 << 28), backends[1]->allocate(1 << 28),
                                   backends[2]->allocate(1 << 28)};
    const auto gpu = static_cast<size_t>(dtype);
    OpRig reference(*backends[0], memory[0], dtype), tested(*backends.at(gpu), memory.at(gpu), dtype);
    scenario(reference);
    scenario(tested);
    REQUIRE(!reference.outputs.empty());
    for (size_t output = 0; output < reference.outputs.size(); ++output) {
      double miss = 0, size = 1e-30;
      for (size_t i = 0; i < reference.outputs[output].size(); ++i) {
        miss += std::pow(tested.outputs[output][i] - reference.outputs[output][i], 2);
        size += std::pow(reference.outputs[output][i], 2);
      }
      INFO(name_of(dtype), ", output ", output);
      CHECK(std::sqrt(miss / size) <= slack * (dtype == DType::BF16 ? 4e-3 : 5e-4));
    }
  }
}

const std::vector<QuantFormat> kFormats{{Quant::None}, {Quant::Int8}, {Quant::Nf4, true}, {Quant::Fp4, false}};

}  // namespace

TEST_SUITE("gpu" * doctest::skip(gpu_count() == 0)) {
  TEST_CASE("GPU: copying, gathering and unfolding rows") {
    compare_back_ends([](OpRig& rig) {
      const Tensor table = rig.random(37, 72, 1, 8), copy = rig.blank(37, 72), wide = rig.floats(37, 72);
      rig.backend.run(ops::Copy{table, copy});
      rig.backend.run(ops::Copy{table, wide});
      rig.backend.run(ops::ScatterRows{rig.random(3, 72), rig.integers({36, 0, 5}), copy});
      const Tensor gathered = rig.blank(101, 72, 16);
      rig.backend.run(ops::GatherRows{table, rig.integers_below(101, 37, -3), gathered});
      rig.backend.run(ops::GatherRows{table, rig.integers_below(101, 37, -3), gathered, true, rig.floats(1, 101)});
      rig.backend.run(ops::Zero{gathered.columns(8, 16)});
      const Tensor noise = rig.blank(5, 40);
      rig.backend.run(ops::RandomNormal{noise, 7, 0.5F});
      for (const Tensor& output : {copy, wide, gathered, noise}) rig.keep(output);
      for (const int64_t step : {1, 2}) {
        const Tensor windows = rig.blank(42 / step, 240);
        rig.backend.run(ops::Unfold{rig.random(42, 80), 14, step, windows});
        rig.keep(windows);
      }
    });
  }

  TEST_CASE("GPU: norms") {
    for (const int64_t width : {72, 128, 1280, 4096, 8200}) {
      for (const bool centred : {false, true}) {
        CAPTURE(width);
        compare_back_ends([&](OpRig& rig) {
          const int64_t cols = width == 128 ? 3 * width : width;
          const ops::NormWeights weights{rig.random(1, width), centred ? rig.random(1, width) : Tensor{}, 1e-5F};
          const Tensor x = rig.random(13, cols, 2), out = rig.blank(13, cols, 16), d_out = rig.random(13, cols);
          const Tensor d_x = rig.random(13, cols, 1, 8), in_place = rig.random(13, cols);
          rig.backend.run(ops::Norm{weights, x, out});
          rig.backend.run(ops::NormBackward{weights, x, d_out, d_x, true, d_out});
          rig.backend.run(ops::NormBackward{weights, x, in_place, in_place});
          for (const Tensor& output : {out, d_x, d_out, in_place}) rig.keep(output);
        });
      }
    }
  }

  TEST_CASE("GPU: RoPE, activations and the loss") {
    compare_back_ends([](OpRig& rig) {
      for (const int64_t half : {32, 64}) {
        const Tensor x = rig.random(19, 80 * half, 1, 8);
        rig.backend.run(ops::Rope{x, rig.integers_below(19, 100001), rig.floats(1, half, 0.3F, true)});
        rig.keep(x);
      }
      for (const auto kind : {ops::Activation::SwiGlu, ops::Activation::Gelu, ops::Activation::Relu}) {
        const Tensor x = rig.random(23, kind == ops::Activation::SwiGlu ? 656 : 328, 3, 8);
        const Tensor out = rig.blank(23, 328, 8), d_out = rig.random(23, 328);
        rig.backend.run(ops::Activate{kind, x, out});
        rig.backend.run(ops::ActivateBackward{kind, x, d_out, true});
        for (const Tensor& output : {out, x, d_out}) rig.keep(output);
      }
      for (const int32_t vocabulary : {515, 51865}) {
        const Tensor logits = rig.random(7, round_up(vocabulary, 64), 3), losses = rig.floats(1, 7);
        rig.backend.run(ops::CrossEntropy{logits, vocabulary, rig.integers_below(7, vocabulary), losses, true});
        rig.keep(logits);
        rig.keep(losses);
      }
    });
  }

  TEST_CASE("GPU: quantising, and dequantising with adapters folded in") {
    for (const QuantFormat& format : kFormats) {
      CAPTURE(name_of(format.quant));
      compare_back_ends([&](OpRig& rig) {
        const std::array stack{rig.quantised(format, 264, 200), rig.quantised(format, 24, 200),
                               rig.quantised({Quant::Int8}, 40, 200)};
        const Tensor beside = rig.blank(328, 216, 8), below = rig.blank(344, 200);
        rig.backend.run(
            ops::Dequantize{stack, beside, ops::Dequantize::Fold::Forward, rig.adapters(8, {{0, 264}, {288, 40}})});
        rig.backend.run(
            ops::Dequantize{stack, below, ops::Dequantize::Fold::Backward, rig.adapters(8, {{0, 200}, {0, 200}})});
        rig.keep(beside);
        rig.keep(below);
      });
    }
  }

  TEST_CASE("GPU: products") {
    compare_back_ends([](OpRig& rig) {
      for (const int64_t rows : {1, 77, 333}) {
        const Tensor x = rig.random(rows, 136, 1, 8), out = rig.blank(rows, 200, 8), back = rig.random(rows, 72);
        rig.backend.run(ops::Matmul{x, rig.random(200, 136), out, false, rig.random(1, 200), rig.random(rows, 200)});
        const Tensor logits = rig.floats(rows, 64), w = rig.random(136, 72);
        rig.backend.run(ops::Matmul{x, rig.random(64, 136), logits});
        rig.backend.run(ops::Matmul{x, w, back, true, {}, back});
        for (const Tensor& output : {out, back, logits}) rig.keep(output);
      }
      const Tensor x = rig.random(300, 256), w = rig.random(512, 256), out = rig.blank(300, 512);
      for (int call = 0; call < 70; ++call) {  // long enough to try every candidate
        rig.backend.run(ops::Matmul{x, w, out});
        if (call >= 32 && call < 40) rig.keep(out);
      }
      rig.keep(out);
    });
  }

  TEST_CASE("GPU: products straight from quantised weights") {
    for (const QuantFormat& format : kFormats) {
      compare_back_ends([&](OpRig& rig) {
        const std::array stack{rig.quantised(format, 72, 1152), rig.quantised(format, 24, 1152),
                               rig.quantised({Quant::None}, 8, 1152)};
        for (const int64_t rows : {1, 7, 19, 32}) {
          const Tensor out = rig.blank(rows, 104);
          rig.backend.run(
              ops::QuantMatmul{rig.random(rows, 1152, 1, 8), stack, out, rig.random(1, 104), rig.random(rows, 104)});
          rig.keep(out);
        }
      });
    }
  }

  TEST_CASE("GPU: FP8 products") {
    for (const QuantFormat& format : kFormats) {
      compare_back_ends(
          [&](OpRig& rig) {
            const std::array stack{rig.quantised(format, 272, 208), rig.quantised(format, 48, 208)};
            const Tensor weights_largest = rig.floats(1, 1, 0);
            rig.backend.run(ops::Largest{rig.random(3, 8), weights_largest});
            for (const bool backward : {false, true}) {
              const int64_t in = backward ? 320 : 208, out_width = backward ? 208 : 320;
              const Tensor x = rig.random(77, in, 1, 8), out = rig.random(77, out_width, 1, 8),
                           largest = rig.floats(1, 1, 0);
              const Tensor x8 = rig.arena.take(backward ? DType::E5M2 : DType::E4M3, 77, in);
              const Tensor w8 = rig.arena.take(DType::E4M3, out_width, in), factor = rig.floats(1, 1);
              rig.backend.run(ops::Largest{x, largest});
              rig.backend.run(ops::CastFp8{x, largest, x8, weights_largest, factor});
              rig.backend.run(ops::DequantizeFp8{stack, weights_largest, w8, backward});
              rig.backend.run(
                  ops::Matmul{x8, w8, out, false, backward ? Tensor{} : rig.random(1, out_width), out, factor});
              rig.keep(out);
            }
          },
          2, true);
    }
  }

  TEST_CASE("GPU: adapter products") {
    for (const int64_t rank : {8, 16, 24, 48, 72}) {
      for (const int64_t rows : {5, 643}) {
        CAPTURE(rank);
        CAPTURE(rows);
        compare_back_ends([&](OpRig& rig) {
          const Tensor x = rig.random(rows, 1416, 1, 8);
          for (const int mode : {0, 1, 2, 3, 4}) {  // projection and gradient, without and with dropout; then both
            const bool projects = mode % 2 == 0, accumulates = mode % 2 == 1 || mode == 4;
            const auto adapters =
                mode == 4 ? rig.adapters(rank, {{0, 1144}, {1280, 136}}) : rig.adapters(rank, {{0, 1416}, {0, 1416}});
            ops::Project op{x, adapters, rig.dropout(mode / 2 == 1, rows), 0.7F};
            if (accumulates) op.coefficients = rig.random(rows, 2 * rank);
            if (projects) {
              op.projected = rig.blank(rows, 2 * rank, 8);
              op.kept = rig.blank(rows, 2 * rank);
              op.largest = rig.floats(1, 1, 0);
            }
            op.workspace = rig.arena.take(DType::F32, 1, op.tiling().workspace);
            rig.backend.run(op);
            for (const Tensor& output :
                 {op.projected, op.kept, op.largest, adapters[0].gradient, adapters[1].gradient}) {
              if (output) rig.keep(output);
            }
          }
          const Tensor coefficients = rig.random(rows, 2 * rank, 1, 8), fresh = rig.blank(rows, 328, 8),
                       sum = rig.random(rows, 328);
          rig.backend.run(ops::Expand{coefficients, rig.adapters(rank, {{0, 72}, {136, 192}}), {}, fresh});
          rig.backend.run(ops::Expand{coefficients, rig.adapters(rank, {{0, 328}, {0, 328}}), rig.dropout(true, rows),
                                      sum, sum, rig.random(rows, 328, 1, 8)});
          rig.keep(fresh);
          rig.keep(sum);
        });
      }
    }
  }

  TEST_CASE("GPU: SwiGLU fused with its adapters") {
    for (const int64_t rank : {8, 16}) {
      for (const int64_t rows : {5, 1643}) {
        CAPTURE(rank);
        CAPTURE(rows);
        compare_back_ends([&](OpRig& rig) {
          constexpr int64_t kInner = 808;
          const Tensor raised = rig.random(rows, 2 * kInner, 1, 8), activated = rig.blank(rows, kInner, 8);
          const auto ready = [&](ops::Project op) {
            op.workspace = rig.arena.take(DType::F32, 1, op.strip_tiling().workspace);
            return op;
          };
          const ops::Project forward = ready({activated,
                                              rig.adapters(rank, {{0, kInner}}),
                                              {},
                                              0.7F,
                                              rig.blank(rows, rank, 8),
                                              rig.blank(rows, rank),
                                              {},
                                              rig.floats(1, 1, 0)});
          rig.backend.run(ops::AdaptedSwiGlu{{ops::Activation::SwiGlu, raised, activated}, forward});
          const Tensor d_out = rig.random(rows, kInner);
          const ops::Project down =
              ready({.x = d_out, .adapters = forward.adapters, .coefficients = rig.random(rows, rank, 1, 8)});
          const ops::Project up = ready({raised,
                                         rig.adapters(rank, {{0, kInner}, {kInner, kInner}}),
                                         {},
                                         0.7F,
                                         rig.blank(rows, 2 * rank, 8),
                                         {},
                                         rig.random(rows, 2 * rank),
                                         rig.floats(1, 1, 0)});
          rig.backend.run(ops::AdaptedSwiGluBackward{{ops::Activation::SwiGlu, raised, d_out, true}, down, up});
          for (const Tensor& output :
               {activated, forward.projected, forward.kept, forward.largest, raised, down.adapters[0].gradient,
                up.projected, up.largest, up.adapters[0].gradient, up.adapters[1].gradient}) {
            rig.keep(output);
          }
        });
      }
    }
  }

  TEST_CASE("GPU: attention") {
    struct Shape {
      std::vector<int32_t> queries, keys;
      int64_t heads, key_heads;
      bool causal, backward;
    };
    const std::vector<Shape> shapes{{{1, 63, 129, 700, 64, 257}, {1, 63, 129, 700, 64, 257}, 4, 2, true, true},
                                    {{5}, {5}, 1, 1, true, true},
                                    {{97, 390, 2, 192}, {97, 390, 2, 192}, 32, 16, true, true},  // many jobs a block
                                    {{333, 200}, {333, 200}, 3, 3, false, true},
                                    {{7, 70}, {1500, 1500}, 2, 2, false, true},
                                    {{1, 1, 40}, {300, 1, 171}, 8, 2, true, false}};
    for (const int64_t head_size : {64, 128}) {
      for (const Shape& shape : shapes) {
        CAPTURE(head_size);
        CAPTURE(shape.queries.back());
        compare_back_ends(
            [&](OpRig& rig) {
              const ops::Spans queries = rig.spans(shape.queries), keys = rig.spans(shape.keys, shape.backward ? 0 : 9);
              const int64_t width = shape.heads * head_size, key_width = shape.key_heads * head_size;
              const Tensor kv = rig.random(keys.total + (shape.backward ? 0 : 27), 2 * key_width, 1, 8);
              const ops::Attention op{rig.random(queries.total, width, 1.5F),
                                      kv.columns(0, key_width),
                                      kv.columns(key_width, key_width),
                                      queries,
                                      keys,
                                      head_size,
                                      shape.causal,
                                      rig.blank(queries.total, width, 16),
                                      rig.floats(shape.heads, 2 * queries.total)};
              rig.backend.run(op);
              rig.keep(op.out);
              if (!shape.backward) return;
              const ops::AttentionBackward backward{op,
                                                    rig.random(queries.total, width),
                                                    rig.blank(queries.total, width, 8),
                                                    rig.blank(keys.total, key_width),
                                                    rig.blank(keys.total, key_width),
                                                    shape.causal ? rig.floats(1, head_size / 2, 0.5F, true) : Tensor{}};
              rig.backend.run(backward);
              for (const Tensor& output : {backward.d_q, backward.d_k, backward.d_v}) rig.keep(output);
            },
            2);
      }
    }
  }

  // Hopper's blocks take jobs in an order that differs from run to run.
  TEST_CASE("GPU: attention repeats bit for bit") {
    open_gpu(0);
    const auto backend = make_gpu_backend(DType::F16, true);
    const Arena memory = backend->allocate(1 << 28);
    for (const int64_t head_size : {64, 128}) {
      OpRig rig(*backend, memory, DType::F16);
      const ops::Spans spans = rig.spans({97, 390, 2, 192, 33, 130});
      const int64_t width = 32 * head_size;
      const Tensor inputs = rig.random(spans.total, 3 * width), results = rig.blank(spans.total, 3 * width);
      const auto keys = [&](const Tensor& all, int64_t which) {
        return all.columns(width + which * width / 2, width / 2);
      };
      const ops::Attention forward{inputs.columns(0, width),
                                   keys(inputs, 0),
                                   keys(inputs, 1),
                                   spans,
                                   spans,
                                   head_size,
                                   true,
                                   results.columns(2 * width, width),
                                   rig.floats(32, 2 * spans.total)};
      std::vector<uint16_t> first, latest(results.size());
      int different = 0;
      for (int repeat = 0; repeat < 200; ++repeat) {
        backend->run(forward);
        backend->run(ops::AttentionBackward{forward, inputs.columns(2 * width, width), results.columns(0, width),
                                            keys(results, 0), keys(results, 1)});
        backend->download(results, latest.data());
        if (first.empty()) first = latest;
        different += latest != first ? 1 : 0;
      }
      CHECK(different == 0);
    }
  }

  TEST_CASE("GPU: the optimiser and AdaLoRA") {
    compare_back_ends([](OpRig& rig) {
      constexpr int64_t kCount = 20008;
      const ops::AdamW step{rig.floats(1, kCount, 0.1F),
                            rig.floats(1, kCount),
                            rig.floats(1, kCount),
                            rig.floats(1, kCount, 1, true),
                            rig.blank(1, kCount),
                            0.5F,
                            0.1F,
                            0.2F,
                            0.3F,
                            0.01F,
                            rig.floats(1, kCount, 1, true),
                            rig.floats(1, kCount, 1, true),
                            0.85F,
                            0.8F};
      const ops::AdaLoraModules modules{rig.integers({0, 1152, 6400, 72, 328, 6416, 11664, 12816, 328, 72}, 5), 12};
      const Tensor total = rig.floats(1, 1), scores = rig.floats(2, 12);
      rig.backend.run(ops::AdaLoraGradient{modules, step.parameters, step.gradients, 3});
      rig.keep(step.gradients);
      rig.backend.run(ops::Sum{step.gradients, true, total, rig.floats(1, ops::Sum::kPartials)});
      rig.backend.run(step);
      rig.backend.run(ops::AdaLoraScores{modules, step.importance, step.uncertainty, scores});
      rig.backend.run(ops::GateAdaLora{modules, step.parameters, step.working, rig.floats(2, 12)});
      for (const Tensor& output : {total, scores, step.parameters, step.gradients, step.momentum, step.variance,
                                   step.working, step.importance, step.uncertainty}) {
        rig.keep(output);
      }
    });
  }
}

}  // namespace floe

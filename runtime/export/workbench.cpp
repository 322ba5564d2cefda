#include "runtime/export/workbench.h"

namespace floe {
namespace {

// A matrix in memory as the module "matrix", so that it is quantised just as a checkpoint's would be.
class MatrixStore final : public TensorStore {
 public:
  explicit MatrixStore(const Tensor& values)
      : tensor_{values.dtype, {values.rows, values.cols}, {values.data, static_cast<size_t>(values.bytes())}} {}

  const StoredTensor* find(const std::string& name) const override { return name == kName ? &tensor_ : nullptr; }
  std::vector<std::string> names() const override { return {kName}; }
  std::string origin() const override { return "memory"; }

 private:
  static constexpr const char* kName = "matrix.weight";
  StoredTensor tensor_;
};

Tensor host_matrix(std::vector<float>& values, int64_t rows, int64_t cols) {
  return {reinterpret_cast<std::byte*>(values.data()), DType::F32, rows, cols, cols};
}

}  // namespace

// Results are at most a quantised matrix, its values, and those quantised again. Scratch holds one of the loader's
// pieces and a matrix's scales. Pages that are never touched cost nothing.
Workbench::Workbench(int threads, int64_t largest)
    : backend_(make_cpu_backend(threads)),
      results_(backend_->allocate(7 * largest + (1 << 20))),
      scratch_(backend_->allocate(largest / 16 + (64 << 20))) {}

QuantMatrix Workbench::load(const WeightSource& source, const Projection& projection) {
  results_.clear();
  return WeightLoader(*backend_, results_, scratch_, source).frozen(projection.module, projection.out, projection.in);
}

Tensor Workbench::values_of(const QuantMatrix& matrix) {
  if (matrix.format.quant == Quant::None) return matrix.codes;
  const Tensor values = results_.take(DType::F32, matrix.rows, matrix.cols);
  backend_->run(ops::Dequantize{{&matrix, 1}, values});
  return values;
}

QuantMatrix Workbench::quantize(const Tensor& values, const QuantFormat& format) {
  const MatrixStore store(values);
  return WeightLoader(*backend_, results_, scratch_, {&store, format}).frozen("matrix", values.rows, values.cols);
}

void Workbench::add_update(const Tensor& values, const AdapterWeights& adapter, float scale) {
  const int64_t rank = std::ssize(adapter.a) / adapter.in;
  std::vector<float> a = adapter.a, b = adapter.b;
  for (int64_t i = 0; i < std::ssize(b); ++i) b[i] *= adapter.e.empty() ? scale : scale * adapter.e[i % rank];
  backend_->run(ops::Matmul{.x = host_matrix(b, adapter.out, rank),
                            .w = host_matrix(a, rank, adapter.in),
                            .out = values,
                            .backward = true,
                            .addend = values});
}

}  // namespace floe

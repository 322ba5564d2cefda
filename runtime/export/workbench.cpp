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

}  // namespace

// Results are at most a quantised matrix, its values, and those quantised again. Scratch holds one of the loader's
// pieces and a matrix's scales. Pages that are never touched cost nothing.
Workbench::Workbench(int threads, int64_t largest)
    : backend_(make_cpu_backend(threads)),
      results_(backend_->allocate(7 * largest + (1 << 20))),
      scratch_(backend_->allocate(largest / 16 + (64 << 20))) {}

QuantMatrix Workbench::load(const WeightSource& source, const Projection& projection) {
  results_.clear();
  return WeightLoader(*backend_, results_, scratch_, source).frozen(results_, projection);
}

Tensor Workbench::values_of(const QuantMatrix& matrix) {
  if (matrix.format.quant == Quant::None) return matrix.codes;
  const Tensor values = results_.take(DType::F32, matrix.rows, matrix.cols);
  backend_->run(ops::Dequantize{{&matrix, 1}, {values}});
  return values;
}

QuantMatrix Workbench::quantize(const Tensor& values, const QuantFormat& format) {
  const MatrixStore store(values);
  return WeightLoader(*backend_, results_, scratch_, {&store, format})
      .frozen(results_, {"matrix", values.cols, values.rows});
}

}  // namespace floe

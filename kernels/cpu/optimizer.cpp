#include "kernels/cpu/cpu.h"
#include "kernels/formulas.h"

namespace floe::cpu {
namespace {

const ops::AdaLoraModule& module_at(const ops::AdaLoraModules& modules, int64_t index) {
  return *reinterpret_cast<const ops::AdaLoraModule*>(modules.table.row<int32_t>(index));
}

// With G = M M' - I, the gradient of |G| is 2 G M / |G|.
void add_penalty_gradient(const Tensor& matrix, const Tensor& gradient, float weight) {
  const Temporary gram(matrix.rows, matrix.rows);
  gemm(matrix, false, matrix, true, gram.view);
  for (int64_t i = 0; i < matrix.rows; ++i) gram.view.row<float>(i)[i] -= 1;
  float squares = 0;
  for (int64_t i = 0; i < gram.view.size(); ++i) squares += gram.values[i] * gram.values[i];
  if (squares > 0) gemm(gram.view, false, matrix, false, gradient, 2 * weight / std::sqrt(squares), 1);
}

}  // namespace

void run(const ops::Sum& op) {
  const auto* x = op.x.row<float>();
  double sum = 0;
  for (int64_t i = 0; i < op.x.size(); ++i) sum += op.squares ? static_cast<double>(x[i]) * x[i] : x[i];
  *op.total.row<float>() += static_cast<float>(sum);
}

void run(const ops::AdamW& op) {
  auto* working = op.working.row<float>();
#pragma omp parallel for
  for (int64_t i = 0; i < op.parameters.size(); ++i) working[i] = adamw_element(op, i);
}

void run(const ops::GateAdaLora& op) {
  auto *parameters = op.parameters.row<float>(), *working = op.working.row<float>();
  for (int64_t m = 0; m < op.modules.table.rows; ++m) {
    const ops::AdaLoraModule& module = module_at(op.modules, m);
    for (int64_t j = 0; j < op.modules.rank; ++j) {
      float& gate = parameters[module.e + j];
      if (op.keep) gate *= op.keep.row<float>(m)[j];
      for (int64_t i = module.a + j * module.in; i < module.a + (j + 1) * module.in; ++i) {
        working[i] = gate * parameters[i];
      }
    }
  }
}

void run(const ops::AdaLoraGradient& op) {
  auto *parameters = op.parameters.row<float>(), *gradients = op.gradients.row<float>();
  const int64_t rank = op.modules.rank;
#pragma omp parallel for
  for (int64_t m = 0; m < op.modules.table.rows; ++m) {
    const ops::AdaLoraModule& module = module_at(op.modules, m);
    for (int64_t j = 0; j < rank; ++j) {
      float d_gate = 0;
      for (int64_t i = module.a + j * module.in; i < module.a + (j + 1) * module.in; ++i) {
        d_gate += gradients[i] * parameters[i];
        gradients[i] *= parameters[module.e + j];
      }
      gradients[module.e + j] = d_gate;
    }
    add_penalty_gradient(op.parameters.block(module.a, rank, module.in), op.gradients.block(module.a, rank, module.in),
                         op.penalty_weight);
    add_penalty_gradient(op.parameters.block(module.b, rank, module.out),
                         op.gradients.block(module.b, rank, module.out), op.penalty_weight);
  }
}

void run(const ops::AdaLoraScores& op) {
  const auto mean_score = [&](int64_t first, int64_t count) {
    double sum = 0;
    for (int64_t i = first; i < first + count; ++i)
      sum += op.importance.row<float>()[i] * op.uncertainty.row<float>()[i];
    return static_cast<float>(sum / static_cast<double>(count));
  };
  for (int64_t m = 0; m < op.modules.table.rows; ++m) {
    const ops::AdaLoraModule& module = module_at(op.modules, m);
    for (int64_t j = 0; j < op.modules.rank; ++j) {
      op.scores.row<float>(m)[j] = mean_score(module.e + j, 1) + mean_score(module.a + j * module.in, module.in) +
                                   mean_score(module.b + j * module.out, module.out);
    }
  }
}

}  // namespace floe::cpu

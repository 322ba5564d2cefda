#include "kernels/cuda/common.cuh"
#include "kernels/cuda/plain.h"
#include "kernels/formulas.h"

namespace floe::cuda {
namespace {

template <class From, class To>
void copy(Matrix<From> from, Matrix<To> to, const Tensor& shape) {
  for_each_eight(shape, [=] __device__(int row, int column) { store(to.at(row, column), load(from.at(row, column))); });
}

template <class T>
void fill_normal(const ops::RandomNormal& op) {
  const Matrix<T> out = op.out;
  for_each_eight(op.out, [out, key = op.key, deviation = op.deviation] __device__(int row, int column) {
    Eight values;
    for (int i = 0; i < 8; ++i) values[i] = deviation * random_normal(subkey(key, out.at(row, column + i) - out.data));
    store(out.at(row, column), values);
  });
}

template <class T>
void gather(const ops::GatherRows& op) {
  const Matrix<T> table = op.table, out = op.out;
  const int32_t* index = op.index.row<int32_t>();
  const float* weights = op.weights.row<float>();
  for_each_eight(op.out, [=, add = op.add] __device__(int row, int column) {
    Eight sum = add ? load(out.at(row, column)) : Eight{};
    if (index[row] >= 0) {
      const Eight from = load(table.at(index[row], column));
      const float weight = weights != nullptr ? weights[row] : 1;
      for (int i = 0; i < 8; ++i) sum[i] += weight * from[i];
    }
    store(out.at(row, column), sum);
  });
}

template <ops::Activation kKind>
constexpr bool kIsGated = ops::is_gated(kKind);

template <class T>
void scale(const ops::Scale& op) {
  const Matrix<T> x = op.x, addend = op.addend, out = op.out;
  const float *scalar = op.scalar.row<float>(), factor = op.factor, cap = op.soft_cap;
  for_each_eight(op.out, [=] __device__(int row, int column) {
    Eight values = load(x.at(row, column));
    const Eight onto = addend ? load(addend.at(row, column)) : Eight{};
    const float whole = scalar != nullptr ? factor * *scalar : factor;
    for (int i = 0; i < 8; ++i)
      values[i] = onto[i] + (cap > 0 ? soft_capped(whole * values[i], cap).value : whole * values[i]);
    store(out.at(row, column), values);
  });
}

template <class T, ops::Activation kKind>
void activate(const ops::Activate& op) {
  const Matrix<T> x = op.x, out = op.out;
  for_each_eight(op.out, [=] __device__(int row, int column) {
    constexpr bool kGated = kIsGated<kKind>;
    Eight values = load(x.at(row, column));
    const Eight up = kGated ? load(x.at(row, out.cols + column)) : Eight{};
    for (int i = 0; i < 8; ++i) values[i] = activated<kKind>(values[i]).value * (kGated ? up[i] : 1);
    store(out.at(row, column), values);
  });
}

template <class T, ops::Activation kKind>
void activate(const ops::ActivateBackward& op) {
  const Matrix<T> x = op.x, d_out = op.d_out;
  for_each_eight(op.d_out, [=, rebuild = op.rebuild] __device__(int row, int column) {
    constexpr bool kGated = kIsGated<kKind>;
    Eight input = load(x.at(row, column)), gradient = load(d_out.at(row, column));
    Eight up = kGated ? load(x.at(row, d_out.cols + column)) : Eight{};
    for (int i = 0; i < 8; ++i) {
      const Activated gate = activated<kKind>(input[i]);
      const float factor = kGated ? up[i] : 1;
      input[i] = gradient[i] * factor * gate.slope;
      up[i] = gradient[i] * gate.value;
      gradient[i] = gate.value * factor;
    }
    store(x.at(row, column), input);
    if (kGated) store(x.at(row, d_out.cols + column), up);
    if (rebuild) store(d_out.at(row, column), gradient);
  });
}

template <class Op>
void activate_any(const Op& op, DType dtype) {
  with_type(dtype,
            [&]<class T>(T) { with_activation(op.kind, [&](auto kind) { activate<T, decltype(kind)::value>(op); }); });
}

template <class T>
void gate_heads(const ops::GateHeads& op) {
  const Matrix<T> pairs = op.pairs, x = op.x, out = op.out, d_pairs = op.d_pairs;
  for_each_eight(op.x, [=, head_size = static_cast<int>(op.head_size)] __device__(int row, int column) {
    const int gate_column = column + (column / head_size + 1) * head_size;
    const Eight values = load(x.at(row, column));
    Eight gates = load(pairs.at(row, gate_column)), result = d_pairs ? load(out.at(row, column)) : values;
    for (int i = 0; i < 8; ++i) {
      const float open = logistic(gates[i]);
      result[i] *= open;
      gates[i] = result[i] * values[i] * (1 - open);
    }
    store(out.at(row, column), result);
    if (d_pairs) store(d_pairs.at(row, gate_column), gates);
  });
}

template <class T>
void start_product(Matrix<T> addend, Matrix<T> bias, const Tensor& out) {
  for_each_eight(out, [=, to = Matrix<T>(out)] __device__(int row, int column) {
    Eight sum = addend ? load(addend.at(row, column)) : Eight{};
    const Eight shift = bias ? load(bias.at(0, column)) : Eight{};
    for (int i = 0; i < 8; ++i) sum[i] += shift[i];
    store(to.at(row, column), sum);
  });
}

__global__ void probe_kernel() {}

}  // namespace

int kernel_architecture() {
  static const int architecture = [] {
    cudaFuncAttributes attributes{};
    if (cudaFuncGetAttributes(&attributes, probe_kernel) != cudaSuccess) return 0;
#ifdef FLOE_PLAIN_KERNELS
    return 52;
#else
    return attributes.ptxVersion;
#endif
  }();
  return architecture;
}

void run(const ops::Copy& op, DType) {
  with_float_type(op.from.dtype, [&]<class From>(From) {
    with_float_type(op.to.dtype, [&]<class To>(To) { copy<From, To>(op.from, op.to, op.to); });
  });
}

void run(const ops::Scale& op, DType) {
  with_float_type(op.out.dtype, [&]<class T>(T) { scale<T>(op); });
}

void run(const ops::RandomNormal& op, DType) {
  with_float_type(op.out.dtype, [&]<class T>(T) { fill_normal<T>(op); });
}

void run(const ops::GatherRows& op, DType dtype) {
  with_type(dtype, [&]<class T>(T) { gather<T>(op); });
}

void run(const ops::ScatterRows& op, DType) {
  const Matrix<uint16_t> from = op.from, table = op.table;
  const int32_t* index = op.index.row<int32_t>();
  for_each_eight(op.from, [=] __device__(int row, int column) {
    store_raw(table.at(index[row], column), load_raw(from.at(row, column)));
  });
}

void run(const ops::SplitHeads& op, DType) {
  const Matrix<uint16_t> pairs = op.pairs, heads = op.heads;
  for_each_eight(op.heads, [=, head_size = static_cast<int>(op.head_size), backward = op.backward] __device__(
                               int row, int column) {
    uint16_t *paired = pairs.at(row, column + column / head_size * head_size), *alone = heads.at(row, column);
    store_raw(backward ? paired : alone, load_raw(backward ? alone : paired));
  });
}

void run(const ops::GateHeads& op, DType dtype) {
  with_type(dtype, [&]<class T>(T) { gate_heads<T>(op); });
}

void start_plain_product(const ops::Matmul& op) {
  with_float_type(op.out.dtype, [&]<class T>(T) { start_product<T>(op.addend, op.bias, op.out); });
}

void run(const ops::Activate& op, DType dtype) { activate_any(op, dtype); }
void run(const ops::ActivateBackward& op, DType dtype) { activate_any(op, dtype); }

void run(const ops::Unfold& op, DType) {
  const Matrix<uint16_t> x = op.x, out = op.out;
  const int frames = op.frames, step = op.step;
  for_each_eight(op.out, [=] __device__(int row, int column) {
    __align__(16) uint16_t values[8];
    const int frame = row * step % frames;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int shift = (column + i) % 3 - 1;
      values[i] = frame + shift >= 0 && frame + shift < frames ? *x.at(row * step + shift, (column + i) / 3) : 0;
    }
    store_raw(out.at(row, column), load_raw(values));
  });
}

}  // namespace floe::cuda

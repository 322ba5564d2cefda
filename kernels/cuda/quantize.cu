#include "kernels/cuda/common.cuh"
#include "kernels/formulas.h"

namespace floe::cuda {
namespace {

// Eight threads to a block of 64 values.
template <class Source>
__global__ void __launch_bounds__(256)
    quantize_four_bit_kernel(const Source* source, int64_t eights, CodeBounds sorted, uint32_t* codes, float* scales) {
  follow_previous_kernel();
  const int64_t index = static_cast<int64_t>(blockIdx.x) * 256 + threadIdx.x;
  const Eight values = index < eights ? load(source + index * 8) : Eight{};
  const float most = reduce<8>(largest_magnitude(values), Max{}), factor = 1 / fmaxf(most, 1e-38F);
  uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    uint32_t code = sorted.codes[0];
#pragma unroll
    for (int bound = 0; bound < 15; ++bound) {
      if (values[i] * factor > sorted.bounds[bound]) code = sorted.codes[bound + 1];
    }
    word |= code << (i ^ 1) * 4;
  }
  if (index >= eights) return;
  codes[index] = word;
  if (index % 8 == 0) scales[index / 8] = most;
}

// One block per row. bitsandbytes passes weights through fp16 on their way to int8.
template <class Source>
__global__ void __launch_bounds__(256)
    quantize_int8_kernel(Matrix<Source> source, Matrix<int8_t> codes, float* scales) {
  follow_previous_kernel();
  const auto load_halves = [&](int column) { return unpack<half>(pack<half>(load(source.at(blockIdx.x, column)))); };
  float most = 0;
  for (int column = threadIdx.x * 8; column < source.cols; column += 256 * 8) {
    most = largest_magnitude(load_halves(column), most);
  }
  most = reduce<256>(most, Max{});
  if (threadIdx.x == 0) scales[blockIdx.x] = most;
  const float factor = most > 0 ? 127 / most : 0;
  for (int column = threadIdx.x * 8; column < source.cols; column += 256 * 8) {
    const Eight values = load_halves(column);
    uint64_t word = 0;
    for (int i = 0; i < 8; ++i) word |= static_cast<uint64_t>(__float2int_rn(values[i] * factor) & 255) << i * 8;
    *reinterpret_cast<uint64_t*>(codes.at(blockIdx.x, column)) = word;
  }
}

__global__ void __launch_bounds__(256) group_sums_kernel(Matrix<float> scales, float* sums) {
  follow_previous_kernel();
  const int index = blockIdx.x * 256 + threadIdx.x;
  const float sum = reduce<256>(index < scales.cols ? scales.data[index] : 0, Add{});
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

__global__ void __launch_bounds__(1024) scale_offset_kernel(Matrix<float> sums, float count, QuantTables* tables) {
  follow_previous_kernel();
  float sum = 0;
  for (int i = threadIdx.x; i < sums.cols; i += 1024) sum += sums.data[i];
  sum = reduce<1024>(sum, Add{});
  if (threadIdx.x == 0) tables->scale_offset = sum / count;
}

__global__ void __launch_bounds__(256)
    pack_scales_kernel(Matrix<float> scales, const QuantTables* tables, uint8_t* packed, float* group_scales) {
  follow_previous_kernel();
  const int index = blockIdx.x * 256 + threadIdx.x;
  const float centred = index < scales.cols ? scales.data[index] - tables->scale_offset : 0;
  const float most = reduce<256>(fabsf(centred), Max{});
  if (threadIdx.x == 0) group_scales[blockIdx.x] = most;
  if (index < scales.cols) packed[index] = nearest_index(tables->scales, centred * (1 / fmaxf(most, 1e-38F)));
}

}  // namespace

void run(const ops::Quantize& op, DType) {
  const Tensor codes = op.matrix.codes.row_range(op.first_row, op.source.rows);
  with_float_type(op.source.dtype, [&]<class Source>(Source) {
    if (op.matrix.format.four_bit()) {
      const int64_t eights = op.source.size() / 8;
      launch(quantize_four_bit_kernel<Source>, ceil_div(eights, 256), 256, 0, op.source.row<Source>(), eights,
             code_bounds(op.matrix.format.quant), reinterpret_cast<uint32_t*>(codes.data),
             op.scales.row<float>() + op.first_row * op.source.cols / 64);
    } else {
      launch(quantize_int8_kernel<Source>, op.source.rows, 256, 0, op.source, codes,
             op.matrix.scales.row<float>() + op.first_row);
    }
  });
}

void run(const ops::PackScales& op, DType) {
  const Tensor& groups = op.matrix.group_scales;  // holds the partial sums first
  auto* tables = reinterpret_cast<QuantTables*>(op.matrix.tables.data);
  launch(group_sums_kernel, groups.cols, 256, 0, op.scales, groups.row<float>());
  launch(scale_offset_kernel, 1, 1024, 0, groups, op.scales.cols, tables);
  launch(pack_scales_kernel, groups.cols, 256, 0, op.scales, tables, op.matrix.scales.row<uint8_t>(),
         groups.row<float>());
}

}  // namespace floe::cuda

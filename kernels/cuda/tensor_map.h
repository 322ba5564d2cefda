#pragma once

#include <cuda.h>

#include "kernels/tensor.h"

namespace floe::cuda {

// Describes a matrix of 8- or 16-bit values to Hopper's copy engine, in boxes of `box_rows` swizzled rows of 128 bytes.
// Beyond the matrix, a box reads zeros and writes nothing.
CUtensorMap tensor_map(const Tensor& tensor, int box_rows);
// The same for a box of several such panels side by side. The matrix's width is a whole number of them.
CUtensorMap panels_map(const Tensor& tensor, int box_rows, int box_panels);

}  // namespace floe::cuda

#include "model/weight_loader.h"

#include <fmt/ranges.h>

#include "kernels/random.h"
#include "model/mxfp4.h"

namespace floe {

const StoredTensor& required_tensor(const TensorStore& store, std::string_view name) {
  const StoredTensor* tensor = store.find(std::string(name));
  if (tensor == nullptr) {
    refuse("{}: the tensor {} is missing; the weights do not belong to this config.json, or are incomplete",
           store.origin(), name);
  }
  return *tensor;
}

const StoredTensor* WeightLoader::stored_floats(const std::string& name, const std::vector<int64_t>& shape) const {
  if (source_.store == nullptr) return nullptr;
  const StoredTensor& stored = required_tensor(*source_.store, name);
  if (stored.shape != shape || !is_float(stored.dtype)) {
    refuse("{}: {} is {} [{}], but config.json implies floating point [{}]", source_.store->origin(), name,
           name_of(stored.dtype), fmt::join(stored.shape, ", "), fmt::join(shape, ", "));
  }
  return &stored;
}

void WeightLoader::stream(const StoredPart& part, int64_t cols,
                          const std::function<void(int64_t, const Tensor&)>& use) {
  constexpr int64_t kPieceValues = int64_t{8} << 20;
  const std::string& name = part.name;
  const StoredTensor* stored = stored_floats(name, part.shape);
  const int64_t step = round_up(ceil_div(kPieceValues, cols), kVector), whole = part.turned ? part.shape[2] : part.rows;
  for (int64_t first = 0, count = 0; first < part.rows; first += count) {
    const Arena::Scope scope(scratch);
    count = std::min(step, whole - first % whole);
    const Tensor piece = scratch.take(stored != nullptr ? stored->dtype : DType::F32, count, cols);
    const int64_t element = size_of(piece.dtype);
    if (stored != nullptr && part.turned && backend.computes()) {
      std::vector<std::byte> turned(piece.bytes());
      transpose_columns(stored->bytes.data() + first / whole * whole * cols * element, cols, whole, element,
                        first % whole, count, turned.data());
      backend.upload(turned.data(), piece);
    } else if (stored != nullptr) {
      backend.upload(stored->bytes.data() + first * cols * element, piece);
    } else if (part.shape.size() == 1 && name.ends_with(".weight")) {
      backend.upload(std::vector<float>(cols, 1).data(), piece);  // a norm
    } else {
      backend.run(ops::RandomNormal{piece, subkey(first, name),
                                    name.ends_with("embed_tokens.weight") ? source_.random_embedding : 0.02F});
    }
    use(part.first_row + first, piece);
  }
}

void WeightLoader::dense_into(const std::string& name, const std::vector<int64_t>& shape, const Tensor& out) {
  stream({name, shape, 0, out.rows}, out.cols, [&](int64_t first, const Tensor& piece) {
    backend.run(ops::Copy{piece, out.row_range(first, piece.rows)});
  });
}

Tensor WeightLoader::dense(const FrozenTensor& tensor) {
  if (!tensor.indices.empty()) {
    const Tensor out = persistent.take(DType::I32, 1, std::ssize(tensor.indices));
    backend.upload(tensor.indices.data(), out);
    return out;
  }
  const std::vector<int64_t>& shape = tensor.shape;
  int64_t size = 1;
  for (const int64_t extent : shape) size *= extent;
  const int64_t rows = shape.size() == 1 ? 1 : shape[0];
  std::vector<float> given = tensor.constants;
  if (tensor.exact) {
    given.assign(size, 1);
    if (const StoredTensor* stored = stored_floats(tensor.name, shape))
      convert_floats(stored->bytes.data(), stored->dtype, given.data(), DType::F32, size);
  }
  const Tensor out =
      persistent.take(given.empty() ? backend.dtype() : DType::F32, rows + tensor.zero_rows, size / rows);
  backend.run(ops::Zero{out.row_range(rows, tensor.zero_rows)});
  if (!given.empty()) {
    backend.upload(given.data(), out.row_range(0, rows));
  } else if (tensor.name.empty()) {
    backend.run(ops::Zero{out});
  } else {
    dense_into(tensor.name, shape, out.row_range(0, rows));
  }
  return out;
}

void WeightLoader::quantize(const Projection& projection, const QuantMatrix& matrix) {
  const QuantFormat& format = matrix.format;
  const Arena::Scope scope(scratch);
  const bool packs = format.four_bit() && format.packed_scales;
  const Tensor scales = packs ? scratch.take(DType::F32, 1, matrix.scales.cols) : matrix.scales;
  if (format.four_bit()) {
    const QuantTables tables = standard_tables(format.quant);
    backend.upload(&tables, matrix.tables);
  }
  backend.run(ops::Zero{matrix.codes.row_range(matrix.rows - projection.zero_rows, projection.zero_rows)});
  for (const StoredPart& part : stored_parts(source_.store, projection)) {
    stream(part, matrix.cols, [&](int64_t first, const Tensor& piece) {
      format.quant == Quant::None ? backend.run(ops::Copy{piece, matrix.codes.row_range(first, piece.rows)})
                                  : backend.run(ops::Quantize{piece, matrix, first, scales});
    });
  }
  if (packs) backend.run(ops::PackScales{scales, matrix});
}

std::optional<StoredQuant> WeightLoader::stored_quant(const Projection& projection) const {
  if (source_.store == nullptr) return std::nullopt;
  if (holds_mxfp4(*source_.store, projection)) return StoredQuant{kMxfp4};
  return find_stored_quant(*source_.store, projection.module, projection.out, projection.in);
}

QuantMatrix WeightLoader::take_frozen(Arena& place, const Projection& projection) const {
  const std::optional<StoredQuant> stored = stored_quant(projection);
  const bool only_experts = source_.format.quant == Quant::Mxfp4;
  const QuantFormat wanted =
      projection.never_quantised || (only_experts && projection.experts == 0) ? QuantFormat{} : source_.format;
  return QuantMatrix::take(place, stored ? stored->format : wanted, projection.out, projection.in, backend.dtype());
}

QuantMatrix WeightLoader::frozen(Arena& place, const Projection& projection) {
  const QuantMatrix matrix = take_frozen(place, projection);
  const std::optional<StoredQuant> stored = stored_quant(projection);
  if (!stored || matrix.format.quant == Quant::Mxfp4) {
    matrix.format.quant == Quant::Mxfp4 ? load_mxfp4(backend, source_.store, projection, matrix)
                                        : quantize(projection, matrix);
    return matrix;
  }
  backend.upload(stored->codes, matrix.codes);
  backend.upload(stored->scales, matrix.scales);
  if (matrix.group_scales) backend.upload(stored->group_scales, matrix.group_scales);
  if (matrix.tables) backend.upload(&stored->tables, matrix.tables);
  return matrix;
}

}  // namespace floe

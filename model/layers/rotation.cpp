#include "model/layers/rotation.h"

namespace floe {

Rotation::Rotation(ModelBuilder& builder, const Description& rope, int64_t head_size)
    : frequencies_(builder.constants(rope.frequencies)),
      long_frequencies_(builder.constants(rope.long_frequencies)),
      head_size_(head_size),
      original_length_(rope.original_length),
      amplitude_(rope.amplitude),
      query_growth_(rope.query_growth),
      plain_(2 * std::ssize(rope.frequencies) == head_size && !long_frequencies_ && amplitude_ == 1 &&
             query_growth_ == 0) {}

ops::Rope Rotation::rope(const Pass& pass, const Tensor& x, float growth, bool backward, const ops::Norm& norm) const {
  return {.x = x,
          .positions = pass.batch.text.positions,
          .frequencies = pass.weights[frequencies_],
          .head_size = head_size_,
          .backward = backward,
          .amplitude = amplitude_,
          .growth = growth,
          .original_length = original_length_,
          .long_frequencies = pass.weights[long_frequencies_],
          .lengths = pass.batch.lengths,
          .norm = norm};
}

void Rotation::turn(const Pass& pass, const Tensor& qk, int64_t query_width, bool backward) const {
  if (!frequencies_) return;
  if (query_growth_ == 0) return pass.run(rope(pass, qk, 0, backward));
  pass.run(rope(pass, qk.columns(0, query_width), query_growth_, backward));
  pass.run(rope(pass, qk.columns(query_width, qk.cols - query_width), 0, backward));
}

void Rotation::turn_normed(const Pass& pass, const ops::Norm& norm, float growth) const {
  frequencies_ ? pass.run(rope(pass, norm.out, growth, false, norm)) : pass.run(norm);
}

}  // namespace floe

#pragma once

// Ops that treat each row on its own. Tensors have the back end's compute type unless a type is given.

#include "kernels/ops/coded_rows.h"

namespace floe::ops {

struct Zero {
  Tensor out;  // any type
};

// Converts between floating-point types.
struct Copy {
  Tensor from, to;
};

// out = addend + factor * scalar * x. With a soft cap, that product p becomes cap * tanh(p / cap).
struct Scale {
  Tensor x, out;  // of one floating-point type; they may be the same
  float factor = 1;
  Tensor addend;  // optional; may be out
  Tensor scalar;  // F32 [1, 1], optional
  float soft_cap = 0;
};

struct RandomNormal {
  Tensor out;  // dense, any floating-point type
  uint64_t key = 0;
  float deviation = 1;
};

// out[i] (+)= weights[i] * table[index[i]]; a negative index gives a row of zeros.
struct GatherRows {
  Tensor table;
  Tensor index;  // I32 [1, rows]
  Tensor out;
  bool add = false;
  Tensor weights;  // F32 [1, rows], optional
};

// table[index[i]] = from[i]
struct ScatterRows {
  Tensor from;
  Tensor index;  // I32 [1, rows]
  Tensor table;
};

// out[i, j] = 1 where ids[i] is tokens[j], and 0 elsewhere.
struct MatchTokens {
  Tensor ids, tokens;  // I32 [1, rows] and [1, out.cols]
  Tensor out;
};

// narrow[:, j] = wide[:, columns[j]], or zeros where that is negative.
struct PickColumns {
  Tensor wide;
  Tensor columns;  // I32 [1, narrow.cols]
  Tensor narrow;
};

// wide[:, columns[j]] += narrow[:, j], unless that is negative. No column is named twice.
struct AddColumns {
  Tensor narrow;
  Tensor columns;  // I32 [1, narrow.cols]
  Tensor wide;     // the compute type or F32
};

// LayerNorm with a bias, RMSNorm without. A row several times as wide as the weight is several groups.
struct NormWeights {
  Tensor weight, bias;  // [1, group]
  float epsilon = 0;
  float offset = 0;  // added to the weight
};
constexpr int64_t kMaxNormWidth = 16384;

struct Norm {
  NormWeights weights;
  Tensor x, out;
  AlsoCoded coded;  // of one group to a row
  Tensor addend;    // optional, and never with codes; may be out
};

// Recomputes the statistics, so the forward pass keeps only x.
struct NormBackward {
  NormWeights weights;
  Tensor x, d_out;
  Tensor d_x;  // may be d_out, or x
  bool add = false;
  Tensor out;  // optional: the forward output, rebuilt; may be d_out if d_x is not
};

// Turns columns j and j + pairs of each head in place, by position * frequencies[j]. A GPU reads the lists while
// earlier ops still run, so an upload must come between this op and one that writes those.
struct Rope {
  Tensor x;               // [tokens, heads * head_size]
  Tensor positions;       // I32 [1, tokens]
  Tensor frequencies;     // F32 [1, pairs]
  int64_t head_size = 0;  // 0 for 2 * pairs; further columns stay as they are
  bool backward = false;  // turns the other way
  // The turned columns are multiplied by amplitude * (1 + growth * ln(1 + position / original_length, rounded down)).
  float amplitude = 1, growth = 0;
  int64_t original_length = 1;
  Tensor long_frequencies, lengths;  // optional: taken where a token's sequence, I32 [1, tokens], is longer than that
  Norm norm;                         // optional: makes x first, in the same pass where it can

  int64_t head_columns() const { return head_size > 0 ? head_size : 2 * frequencies.cols; }
};

// A gated one reads [gate | up] and is half as wide as its input. GeGlu's GELU is the approximation by tanh.
enum class Activation : uint8_t { SwiGlu, Gelu, Relu, GeGlu };
constexpr bool is_gated(Activation kind) { return kind == Activation::SwiGlu || kind == Activation::GeGlu; }

struct Activate {
  Activation kind = Activation::Gelu;
  Tensor x, out;
  AlsoCoded coded;  // if gated, only within AdaptedSwiGlu
};

// In place: x becomes its gradient, and with `rebuild`, d_out becomes the forward output.
struct ActivateBackward {
  Activation kind = Activation::Gelu;
  Tensor x, d_out;
  bool rebuild = false;
  AlsoCoded coded;  // the gradient; if gated, only within AdaptedSwiGluBackward
};

// The windows of a zero-padded convolution of size 3: out[t, 3 * c + k] = x[t * step + k - 1, c] within each clip.
struct Unfold {
  Tensor x;  // [clips * frames, channels]
  int64_t frames = 0, step = 1;
  Tensor out;  // [clips * frames / step, 3 * channels]
};

// Where each row's largest value first stands. A row of NaN gives 0.
struct FindLargest {
  Tensor x;        // F32
  Tensor columns;  // F32 [1, rows]
};

// Uses up the logits. With `gradient` they become softmax - onehot, and zero beyond the vocabulary.
struct CrossEntropy {
  Tensor logits;  // [rows, at least vocabulary]
  int64_t vocabulary = 0;
  Tensor targets;  // I32 [1, rows]
  Tensor losses;   // F32 [1, rows]
  bool gradient = false;
  float soft_cap = 0;  // as in Scale, on the logits; the gradient is of those before it
};

}  // namespace floe::ops

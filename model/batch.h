#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "kernels/backend.h"

namespace floe {

// The packed rows of one kind, the decoder's tokens or the encoder's frames or tokens, on the device.
struct Rows {
  int64_t count = 0;
  ops::Spans spans;
  Tensor positions;     // I32 [1, count]
  Tensor dropout_keys;  // I32 [1, count]; absent when nothing is dropped
};

enum class Stream : uint8_t { Text, Encoder };

// Gives a clip's log-mel features, [2 * frames, mel bins] at the compute type.
// Only the stem asks. Absent in a rehearsal.
using ClipFeatures = std::function<const std::byte*()>;  // valid until the next call

// A micro-batch as layers read it.
struct Batch {
  Rows text, encoder;
  Tensor ids, source_ids;  // I32 [1, rows] of each stream; a clip has none
  Tensor lengths;          // I32 [1, tokens]: of each token's sequence. When generating, the most that it may come to
  std::span<const ClipFeatures> features;  // of each encoded clip

  // The head scores only the rows that have a target.
  Tensor scored_rows, targets;  // I32 [1, scored]
  Tensor score_of_row;          // I32 [1, tokens]: a row's index among the scored, or -1
  Tensor losses;                // F32 [1, scored], written by the head
  Tensor row_weights;           // F32 [1, tokens]: each loss's weight in the gradient, written by the objective
  Tensor logits;                // F32 [scored, padded vocabulary]; if present, the head writes these instead

  // Generation: the cache rows that take this batch's keys and values, and those that each sequence attends to.
  Tensor cache_rows;
  ops::Spans cached;
  Tensor state_rows;  // I32 [1, sequences]: of each, in a cache of states
  // For each sequence, the rows that it attends to across: among `encoder`'s, or when generating in the cache, where
  // those rows go to `encoder_cache_rows`.
  ops::Spans heard;
  Tensor encoder_cache_rows;

  const Rows& rows(Stream stream) const { return stream == Stream::Text ? text : encoder; }
};

// Builds a micro-batch on the host.
class PackedBatch {
 public:
  explicit PackedBatch(bool dropout = false) : dropout_(dropout) {}

  // Token i is scored against targets[i], unless that is negative or missing. `key` seeds the sequence's dropout.
  void add_sequence(std::span<const int32_t> tokens, std::span<const int32_t> targets, uint64_t key);
  struct CachePlace {
    int64_t first_row = 0, rows = 0;  // that the sequence may come to fill
    int64_t state_row = 0;
  };
  // The next tokens of a sequence whose `earlier` ones are cached. The last one is scored.
  void add_continuation(std::span<const int32_t> tokens, int64_t earlier, const CachePlace& place);
  // The audio of the latest sequence. `index` is its place in the batch, or in the cache, which alone has the keys and
  // values of one that is not `encoded` now.
  void add_clip(int64_t index, int64_t frames, bool encoded, uint64_t key, ClipFeatures features = {});
  // The same for tokens that an encoder reads. When generating, they have the cache's rows from cache_start on.
  void add_source(std::span<const int32_t> tokens, uint64_t key, std::optional<int64_t> cache_start = {},
                  bool encoded = true);

  int64_t count(Stream stream) const {
    return static_cast<int64_t>((stream == Stream::Text ? text_ : encoder_).positions.size());
  }
  int64_t scored() const { return static_cast<int64_t>(targets_.size()); }
  // For each sequence, how many of its rows are scored.
  const std::vector<int32_t>& scored_by_sequence() const { return scored_by_sequence_; }
  std::span<const int32_t> ranges() const { return text_.ranges; }

  // Memory depends on the numbers of rows alone, not on how they divide into sequences.
  Batch upload(Backend& backend, Arena& arena) const;

 private:
  struct HostRows {
    std::vector<int32_t> ranges, positions, keys;
  };
  void add_rows(HostRows& rows, int64_t count, int64_t first_position, uint64_t key) const;
  void add_encoder_rows(int64_t first, int64_t count, bool encoded, uint64_t key);

  bool dropout_;
  HostRows text_, encoder_;
  std::vector<ClipFeatures> features_;
  std::vector<int32_t> ids_, scored_rows_, targets_, score_of_row_, scored_by_sequence_, cache_rows_, cached_ranges_;
  std::vector<int32_t> lengths_, state_rows_, source_ids_, heard_ranges_, encoder_cache_rows_;
};

}  // namespace floe

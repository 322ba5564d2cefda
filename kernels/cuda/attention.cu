// Launches flash attention's sweeps, over the stream of tiles that suits the GPU.

#include <numeric>

#include "kernels/cuda/attention_sweeps.cuh"
#include "kernels/cuda/plain.h"
#include "kernels/cuda/resident.h"
#include "kernels/gpu_attention.h"
#if FLOE_ARCHITECTURE == 90
#include "kernels/cuda/attention_stream_hopper.cuh"
#else
#include "kernels/cuda/attention_stream.cuh"
#endif

namespace floe::cuda {
namespace {

template <class T, int kHead, Sweep kSweep>
constexpr bool kRuns = (kArchitecture == 90 || kSweep <= Sweep::KeyGradient) &&
                       has_fast_attention(kArchitecture, kHead, std::is_same_v<T, bfloat>) &&
                       (kArchitecture >= 80 || std::is_same_v<T, half>);

template <class T, int kHead, Scores kScores, Sweep kSweep>
__global__ void __launch_bounds__(attention_tiling(kArchitecture, kSweep, kHead).threads(),
                                  attention_tiling(kArchitecture, kSweep, kHead).blocks())
    attention_kernel(const __grid_constant__ AttentionProblem<T> problem) {
  if constexpr (kRuns<T, kHead, kSweep>) {
    TileStream<kSweep, kHead>::for_each_job(problem.jobs, [&](const Job& job, auto& stream) {
      if constexpr (is_forward(kSweep)) attend<T, kHead, kScores>(problem, job, stream);
      if constexpr (kSweep == Sweep::QueryGradient) query_gradient<T, kHead, kScores>(problem, job, stream);
      if constexpr (kSweep == Sweep::KeptQueryGradient) kept_query_gradient<T, kHead>(problem, job, stream);
      if constexpr (attention_tiling(kArchitecture, kSweep, kHead).splits_results()) {
        __all_sync(kWholeWarp, job.takes_values)
            ? key_gradient<T, kHead, kScores, false, true, kSweep>(problem, job, stream)
            : key_gradient<T, kHead, kScores, true, false, kSweep>(problem, job, stream);
      } else if constexpr (owns_keys(kSweep)) {
        key_gradient<T, kHead, kScores, true, true, kSweep>(problem, job, stream);
      }
    });
  }
}

TileSource tile_source(const Tensor& tensor, int tile_rows) {
  return {kernel_architecture() == 90 ? tensor_map(tensor, tile_rows) : CUtensorMap{}, tensor};
}

template <class T, int kHead, Scores kScores, Sweep kSweep>
void launch_sweep(const ops::AttentionBackward& op) {
  constexpr bool kOwnsKeys = owns_keys(kSweep);
  const ops::Attention& forward = op.forward;
  const AttentionTiling tiling = attention_tiling(kernel_architecture(), kSweep, kHead);
  const Tensor query_side[] = {forward.q, op.d_out, forward.out}, key_side[] = {forward.k, forward.v};
  const Tensor& query_result = is_forward(kSweep) ? forward.out : op.d_q;
  const int heads = kOwnsKeys ? forward.key_heads() : forward.heads(), sequences = forward.queries.ranges.rows;
  const int row_tiles = ceil_div((kOwnsKeys ? forward.keys : forward.queries).longest, tiling.rows());
  AttentionProblem<T> problem{{.queries = reinterpret_cast<const int2*>(forward.queries.ranges.data),
                               .keys = reinterpret_cast<const int2*>(forward.keys.ranges.data),
                               .statistics = forward.statistics,
                               .sequences = sequences,
                               .heads_at_once = std::gcd(heads, 4),
                               .row_tiles = row_tiles,
                               .count = sequences * heads * row_tiles * tiling.parts(),
                               .group = static_cast<int>(forward.heads() / forward.key_heads()),
                               .window = ScoreRule(forward).window,
                               .kept_tiles = static_cast<int>(op.kept_tiles_of_head()),
                               .causal = forward.causal},
                              kSweep == Sweep::AllGradients ? tensor_map(op.d_q, 16) : CUtensorMap{},
                              {kOwnsKeys ? op.d_k : query_result, op.d_v},
                              op.rope_frequencies.row<float>(),
                              ScoreRule(forward),
                              reinterpret_cast<uint4*>(op.kept_scores.data)};
  AttentionJobs& jobs = problem.jobs;
  jobs.statistics.stride /= 2;
  for (int i = 0; i < tiling.scored() + (kSweep == Sweep::QueryGradient); ++i) {
    jobs.own[i] = tile_source((kOwnsKeys ? key_side : query_side)[i], tiling.rows());
  }
  for (int i = 0; i < 2; ++i) jobs.streamed[i] = tile_source((kOwnsKeys ? query_side : key_side)[i], tiling.step);
  if (kSweep == Sweep::KeptQueryGradient) jobs.streamed[1] = tile_source(op.kept_scores, tiling.step);
  const int resident = (multiprocessor_count() - multiprocessors_for_transfers) * tiling.blocks();
  launch(attention_kernel<T, kHead, kScores, kSweep>, tiling.hopper ? std::min(jobs.count, resident) : jobs.count,
         tiling.threads(), tiling.shared_bytes(), problem);
}

template <Sweep kSweep, class T, Scores kScores, int... kHeads>
bool launch_if_one_of(const ops::AttentionBackward& op, DType dtype, Scores scores) {
  if (scores != kScores || (dtype == DType::BF16) != std::is_same_v<T, bfloat>) return false;
  return ((op.forward.head_size == kHeads && (launch_sweep<T, kHeads, kScores, kSweep>(op), true)) || ...);
}

Scores scores_of(const ops::Attention& op) {
  if (op.scoring.soft_cap > 0) return Scores::Capped;
  return op.scoring.bias ? Scores::Biased : Scores::Scaled;
}

// Returns false if there is no such kernel. Caps and biases have them for the heads of the models that use those.
template <Sweep kSweep>
bool run_sweep(const ops::AttentionBackward& op, DType dtype) {
  const ops::Attention& forward = op.forward;
  const Scores scores = scores_of(forward);
  if (!has_fast_attention(kernel_architecture(), forward.head_size, dtype == DType::BF16)) return false;
  if (scores == Scores::Biased && forward.heads() != forward.key_heads()) return false;
  return launch_if_one_of<kSweep, bfloat, Scores::Scaled, 64, 80, 96, 128, 256, 512>(op, dtype, scores) ||
         launch_if_one_of<kSweep, half, Scores::Scaled, 64, 80, 96, 128>(op, dtype, scores) ||
         launch_if_one_of<kSweep, bfloat, Scores::Capped, 128, 256>(op, dtype, scores) ||
         launch_if_one_of<kSweep, bfloat, Scores::Biased, 64, 128>(op, dtype, scores);
}

constexpr int kNarrowHead = 64;

bool is_narrow_on_hopper(const ops::Attention& op) {
  return kernel_architecture() == 90 && op.head_size == kNarrowHead && scores_of(op) == Scores::Scaled;
}

// As in Whisper's encoder and cross-attention. Each job rounds d_q's sum once more, which limits the keys.
bool suits_one_sweep(const ops::AttentionBackward& op) {
  constexpr int kMostKeys = 8 * attention_tiling(90, Sweep::AllGradients, kNarrowHead).rows();
  const ops::Attention& forward = op.forward;
  return is_narrow_on_hopper(forward) && forward.keys.longest <= kMostKeys && !forward.causal &&
         forward.heads() == forward.key_heads() && !op.rope_frequencies;
}

// With no query sweep before it, a key sweep needs dot(out, d_out) found, and d_q cleared if it adds to that.
template <class T, int kHead, Sweep kSweep>
void find_dots(const ops::AttentionBackward& op) {
  const Matrix<T> out = op.forward.out, d_out = op.d_out, d_q = op.d_q;
  const Matrix<float> statistics = op.forward.statistics;
  const float scale = kScalesEarly<T, kSweep> ? ScoreRule(op.forward).scale : 1;
  for_each_eight(op.d_q, [=] __device__(int row, int column) {
    const Eight values = load(out.at(row, column)), gradient = load(d_out.at(row, column));
    if (kSweep == Sweep::AllGradients) store_raw(d_q.at(row, column), {});
    const float along = dot_across<kHead>(values, gradient);
    if (column % kHead == 0) *statistics.at(column / kHead, 2 * row + 1) = scale * along;
  });
}

template <class T>
void run_in_one_sweep(const ops::AttentionBackward& op) {
  find_dots<T, kNarrowHead, Sweep::AllGradients>(op);
  launch_sweep<T, kNarrowHead, Scores::Scaled, Sweep::AllGradients>(op);
}

template <class T>
void run_keeping_scores(const ops::AttentionBackward& op, DType dtype) {
  static_assert(KeptScores::kHeadSize == ops::Project::Tiling::kTile);
  op.project.adapters.empty() ? find_dots<T, KeptScores::kHeadSize, Sweep::KeepingKeyGradient>(op)
                              : run(op.project, dtype, {op.d_out, op.forward.statistics});
  launch_sweep<T, KeptScores::kHeadSize, Scores::Scaled, Sweep::KeepingKeyGradient>(op);
  launch_sweep<T, KeptScores::kHeadSize, Scores::Scaled, Sweep::KeptQueryGradient>(op);
}

}  // namespace

void run(const ops::Attention& op, DType dtype) {
  if (op.decoding && op.head_size <= kWidestDecodingHead) return run_decoding(op, dtype);
  op.for_each_join([&](const ops::ScatterRows& join) { run(join, dtype); });
  if (is_narrow_on_hopper(op) && op.queries.longest <= attention_tiling(90, Sweep::ShortForward, kNarrowHead).rows())
    return with_type(dtype,
                     [&]<class T>(T) { launch_sweep<T, kNarrowHead, Scores::Scaled, Sweep::ShortForward>({op}); });
  if (!run_sweep<Sweep::Forward>({op}, dtype)) run_plain(op, dtype);
}

void run(const ops::AttentionBackward& op, DType dtype, bool deterministic) {
  if (op.kept_scores && kernel_architecture() == 90)
    return with_type(dtype, [&]<class T>(T) { run_keeping_scores<T>(op, dtype); });
  if (!op.project.adapters.empty()) run(op.project, dtype);
  if (!deterministic && suits_one_sweep(op)) return with_type(dtype, [&]<class T>(T) { run_in_one_sweep<T>(op); });
  if (!run_sweep<Sweep::QueryGradient>(op, dtype)) return run_plain(op, dtype);
  run_sweep<Sweep::KeyGradient>(op, dtype);
}

}  // namespace floe::cuda

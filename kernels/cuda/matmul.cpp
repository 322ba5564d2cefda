#include "kernels/cuda/matmul.h"

#include <cublasLt.h>
#include <cublas_v2.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <deque>
#include <future>
#include <map>
#include <optional>
#include <vector>

#include "kernels/cuda/eight_bit.h"
#include "kernels/cuda/plain.h"
#include "kernels/cuda/resident.h"
#include "kernels/error.h"

namespace floe::cuda {
namespace {

constexpr int kCandidates = 6, kTrials = 5, kCallsBeforeTuning = 32;
constexpr int64_t kRowBucket = 128, kManyOutputs = 8 << 20;

void check_blas(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLASLt: {}", cublasLtGetStatusString(status));
}

cudaDataType_t blas_type(DType dtype) {
  if (dtype == DType::E4M3) return CUDA_R_8F_E4M3;
  if (!is_float(dtype)) return dtype == DType::I8 ? CUDA_R_8I : CUDA_R_32I;
  return dtype == DType::F32 ? CUDA_R_32F : dtype == DType::F16 ? CUDA_R_16F : CUDA_R_16BF;
}

// cuBLASLt is column-major, so it computes out' = w x' from the same bytes.
struct Descriptors {
  explicit Descriptors(const ops::Matmul& op) : outputs(op.out.size()) {
    check_blas(op.x.dtype == DType::I8 ? cublasLtMatmulDescInit(&product, CUBLAS_COMPUTE_32I, CUDA_R_32I)
                                       : cublasLtMatmulDescInit(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    set(CUBLASLT_MATMUL_DESC_TRANSA, op.backward ? CUBLAS_OP_N : CUBLAS_OP_T);
    if (op.bias) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, op.bias.data);
    }
    if (op.x.dtype == DType::E4M3) set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
    describe(w, op.w);
    describe(x, op.x);
    describe(addend, op.addend ? op.addend : op.out);
    describe(out, op.out);
  }

  template <class Value>
  void set(cublasLtMatmulDescAttributes_t attribute, Value value) {
    check_blas(cublasLtMatmulDescSetAttribute(&product, attribute, &value, sizeof(Value)));
  }

  static void describe(cublasLtMatrixLayoutOpaque_t& layout, const Tensor& tensor) {
    check_blas(cublasLtMatrixLayoutInit(&layout, blas_type(tensor.dtype), tensor.cols, tensor.rows, tensor.stride));
  }

  int64_t outputs;
  cublasLtMatmulDescOpaque_t product{};
  cublasLtMatrixLayoutOpaque_t w{}, x{}, addend{}, out{};
};

// The algorithms for one shape, best first, and the timings that may reorder them.
class Contest {
 public:
  std::vector<cublasLtMatmulAlgo_t> algorithms;

  template <class Multiply>
  void run(bool tune, const Multiply& multiply) {
    const size_t trials = algorithms.size() * kTrials;
    if (tune && algorithms.size() > 1 && ++calls_ > kCallsBeforeTuning && marks_.size() < 2 * trials) {
      const size_t trial = marks_.size() / 2;
      marks_.emplace_back(true).record();
      multiply(algorithms[trial % algorithms.size()]);
      marks_.emplace_back(true).record();
      return;
    }
    if (!marks_.empty() && marks_.back().reached()) keep_fastest();
    multiply(algorithms[0]);
  }

 private:
  // By the best trial, since the clock dips at the power limit. The library's own choice has a head start.
  void keep_fastest() {
    size_t fastest = 0;
    double least = INFINITY;
    for (size_t trial = 0; trial < marks_.size() / 2; ++trial) {
      const size_t candidate = trial % algorithms.size();
      const double seconds = marks_[2 * trial + 1].seconds_since(marks_[2 * trial]) * (candidate == 0 ? 0.995 : 1);
      if (seconds < least) fastest = candidate;
      least = std::min(least, seconds);
    }
    algorithms = {algorithms[fastest]};
    marks_.clear();
  }

  int64_t calls_ = 0;
  std::deque<Event> marks_;
};

// Before Volta. cuBLAS documents 16-bit products with fp32 sums from Maxwell on, and cuBLASLt promises nothing there.
class PlainMultiplier {
 public:
  explicit PlainMultiplier(const Tensor& workspace) {
    check_blas(cublasCreate(&handle_));
    check_blas(cublasSetStream(handle_, stream()));
    check_blas(cublasSetWorkspace(handle_, workspace.data, workspace.bytes()));
    check_blas(cublasSetMathMode(handle_, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
  }
  ~PlainMultiplier() { cublasDestroy(handle_); }
  PlainMultiplier(const PlainMultiplier&) = delete;
  PlainMultiplier& operator=(const PlainMultiplier&) = delete;

  void run(const ops::Matmul& op) const {
    const bool adds = op.addend || op.bias;
    if (adds) start_plain_product(op);
    const float alpha = 1, beta = adds ? 1 : 0;
    check_blas(cublasGemmEx(handle_, op.backward ? CUBLAS_OP_N : CUBLAS_OP_T, CUBLAS_OP_N, op.out.cols, op.x.rows,
                            op.x.cols, &alpha, op.w.data, blas_type(op.w.dtype), op.w.stride, op.x.data,
                            blas_type(op.x.dtype), op.x.stride, &beta, op.out.data, blas_type(op.out.dtype),
                            op.out.stride, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
  }

 private:
  cublasHandle_t handle_ = nullptr;
};

}  // namespace

struct Multiplier::State {
  // Given a workspace, Hopper's kernels deal out tiles by a counter there, and clearing it parts them from the kernel
  // before. A large product that has the GPU to itself needs neither that nor a split of its depth.
  uint64_t workspace_bytes(const Descriptors& product) const {
    const bool fills_gpu =
        kernel_architecture() == 90 && multiprocessors_for_transfers == 0 && product.outputs >= kManyOutputs;
    return fills_gpu ? 0 : workspace.bytes();
  }

  // Hopper's kernels in clusters of 2 x 4 blocks can fault when processes take turns on the GPU; in 2 x 2 they do not.
  cublasLtMatmulAlgo_t in_small_clusters(const cublasLtMatmulAlgo_t& algorithm, Descriptors& product) const {
    constexpr auto kCluster = CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID;
    if (kernel_architecture() != 90) return algorithm;
    uint16_t shape = 0;
    check_blas(cublasLtMatmulAlgoConfigGetAttribute(&algorithm, kCluster, &shape, sizeof(shape), nullptr));
    if (shape != CUBLASLT_CLUSTER_SHAPE_2x4x1 && shape != CUBLASLT_CLUSTER_SHAPE_4x2x1) return algorithm;
    cublasLtMatmulAlgo_t smaller = algorithm;
    shape = CUBLASLT_CLUSTER_SHAPE_2x2x1;
    check_blas(cublasLtMatmulAlgoConfigSetAttribute(&smaller, kCluster, &shape, sizeof(shape)));
    cublasLtMatmulHeuristicResult_t needs{};
    const cublasStatus_t status = cublasLtMatmulAlgoCheck(handle, &product.product, &product.w, &product.x,
                                                          &product.addend, &product.out, &smaller, &needs);
    return status == CUBLAS_STATUS_SUCCESS && needs.workspaceSize <= workspace_bytes(product) ? smaller : algorithm;
  }

  std::vector<cublasLtMatmulAlgo_t> candidates(Descriptors& product) const {
    cublasLtMatmulPreferenceOpaque_t preference{};
    check_blas(cublasLtMatmulPreferenceInit(&preference));
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check_blas(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value)));
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes(product));
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    for (const auto operand :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      prefer(operand, uint32_t{16});
    }
    std::array<cublasLtMatmulHeuristicResult_t, kCandidates> results{};
    int count = 0;
    check_blas(cublasLtMatmulAlgoGetHeuristic(handle, &product.product, &product.w, &product.x, &product.addend,
                                              &product.out, &preference, tune ? kCandidates : 1, results.data(),
                                              &count));
    if (count == 0) fail("cuBLASLt has no kernel for a product of this shape on this GPU");
    std::vector<cublasLtMatmulAlgo_t> algorithms(count);
    for (int i = 0; i < count; ++i) algorithms[i] = in_small_clusters(results.at(i).algo, product);
    return algorithms;
  }

  Tensor workspace;
  bool tune = false;
  cublasLtHandle_t handle = nullptr;
  std::map<std::array<int64_t, 11>, Contest> contests;
  std::future<void> library_loaded;
  std::optional<PlainMultiplier> plain;
};

Multiplier::Multiplier(DType dtype, Tensor workspace, bool tune) : tune(tune), state_(new State{workspace, tune}) {
  check_blas(cublasLtCreate(&state_->handle));
  if (kernel_architecture() < 70) {
    state_->plain.emplace(workspace);
    return;
  }
  // cuBLASLt takes a fifth of a second to answer its first question, so one is asked while the weights load.
  int device = 0;
  check(cudaGetDevice(&device));
  state_->library_loaded = std::async(std::launch::async, [this, device, dtype] {
    check(cudaSetDevice(device));
    const Tensor square{nullptr, dtype, 1024, 1024, 1024};
    for (const DType result : {dtype, DType::F32}) {  // logits are in fp32, and those kernels load apart
      Descriptors product({square, square, {nullptr, result, 1024, 1024, 1024}});
      state_->candidates(product);
    }
  });
}

Multiplier::~Multiplier() {
  state_->library_loaded = {};  // waits for it
  cublasLtDestroy(state_->handle);
}

void Multiplier::run(const ops::Matmul& op) {
  if (std::optional<PlainMultiplier>& plain = state_->plain) return plain->run(op);
  if (multiply_deep(op)) return;
  if (state_->library_loaded.valid()) state_->library_loaded.get();
  // Algorithms are chosen for the bucket's size, so the choice does not depend on which sizes came first.
  ops::Matmul bucket = op;
  bucket.x.rows = bucket.out.rows = bucket.addend.rows = round_up(op.x.rows, op.x.rows <= kRowBucket ? 8 : kRowBucket);
  Contest& contest =
      state_
          ->contests[{bucket.x.rows, op.x.cols, op.out.cols, op.x.stride, op.out.stride, op.addend.stride, op.w.stride,
                      op.backward, op.bias.cols, static_cast<int64_t>(op.x.dtype), static_cast<int64_t>(op.out.dtype)}];
  if (contest.algorithms.empty()) {
    Descriptors product(bucket);
    contest.algorithms = state_->candidates(product);
  }
  Descriptors product(op);
  const int32_t alpha = op.x.dtype == DType::I8 ? 1 : std::bit_cast<int32_t>(1.F), beta = op.addend ? alpha : 0;
  const auto attempt = [&](const cublasLtMatmulAlgo_t& algorithm) {
    return cublasLtMatmul(state_->handle, &product.product, &alpha, op.w.data, &product.w, op.x.data, &product.x, &beta,
                          op.addend ? op.addend.data : op.out.data, &product.addend, op.out.data, &product.out,
                          &algorithm, state_->workspace.data, state_->workspace_bytes(product), stream());
  };
  contest.run(tune, [&](const cublasLtMatmulAlgo_t& algorithm) {
    const cublasStatus_t status = attempt(algorithm);
    // An algorithm for the bucket may not take this very number of rows.
    check_blas(status == CUBLAS_STATUS_NOT_SUPPORTED ? attempt(state_->candidates(product)[0]) : status);
  });
}

void Multiplier::run(const ops::CodedMatmul& op, DType dtype) {
  if (kernel_architecture() == 90) return multiply_on_hopper(op, dtype);
  for (int64_t first = 0; first < op.update.out.rows; first += op.sums.rows) {
    const int64_t count = std::min(op.sums.rows, op.update.out.rows - first);
    ops::CodedMatmul part = op;
    for (Tensor* rows : {&part.x.codes, &part.update.coefficients, &part.update.addend, &part.update.out}) {
      if (rows->size() > 0) *rows = rows->row_range(first, count);
    }
    for (Tensor* list : {&part.x.scales, &part.largest, &part.update.dropout.token_keys}) {
      if (*list) *list = list->columns(first, count);
    }
    part.sums.rows = count;
    if (op.x.codes.dtype == DType::E4M3) part.sums.dtype = DType::BF16;
    run(ops::Matmul{part.x.codes, op.w.codes, part.sums});
    finish_sums(part, dtype);
  }
}

}  // namespace floe::cuda

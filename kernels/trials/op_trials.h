#pragma once

// Every op on ragged and odd sizes, to compare a back end with the CPU's. The tests and `floe check` run them.

#include <optional>

#include "kernels/trials/op_rig.h"

namespace floe {

constexpr std::array<QuantFormat, 4> kTriedFormats{
    {{Quant::None}, {Quant::Int8}, {Quant::Nf4, true}, {Quant::Fp4, false}}};

struct OpTrial {
  struct Terms {
    std::string kind, detail;
    double slack = 1;            // multiplies the type's own tolerance
    std::optional<DType> codes;  // I8 needs sm_75. E4M3 needs sm_89, and bf16 around it
  };
  Terms terms;
  std::function<void(OpRig&)> run;
};

std::vector<OpTrial> op_trials();

using AddTrial = std::function<void(OpTrial::Terms, std::function<void(OpRig&)>)>;
void add_row_trials(const AddTrial& add);
void add_attention_trials(const AddTrial& add);
void add_expert_trials(const AddTrial& add);
void add_delta_trials(const AddTrial& add);
void add_product_trials(const AddTrial& add);
void add_eight_bit_trials(const AddTrial& add);
void add_operand_trials(const AddTrial& add);

// A value near a tie may round to another code on each back end.
constexpr double kCodingSlack = 8;
ops::CodedRows room_for_codes(OpRig& rig, DType type, int64_t rows, int64_t cols);
// Keeps their scales, and a product of theirs.
void keep_codes(OpRig& rig, const ops::CodedRows& coded);

class OpJudge {
 public:
  OpJudge(Backend& reference, Backend& tested);
  // Of the trial's worst output. Up to 1 passes, and an output that is not finite gives infinity.
  double error_over_tolerance(const OpTrial& trial) const;

 private:
  Backend &reference_, &tested_;
  Arena reference_memory_, tested_memory_;
};

}  // namespace floe

#include <nlohmann/json.hpp>

#include "runtime/job/cards.h"
#include "tests/program/small_training.h"

namespace floe::test {
namespace {

nlohmann::json plan_json(const std::string& flags) {
  return nlohmann::json::parse(floe_output(SmallTraining::words("plan --json " + flags)));
}

}  // namespace

TEST_CASE("plan: Llama-2-70B fits two GPUs of 23 GiB, and one only by offloading") {
  const std::string job = "--shape llama-2-70b --gpu-memory 23GiB --offload none --num-gpus ";
  const nlohmann::json plan = plan_json(job + "2");
  CHECK(plan.at("fits") == true);
  CHECK(plan.at("dp") == 1);
  CHECK(plan.at("pp") == 2);
  CHECK(plan.at("idle_fraction").get<double>() > 0);
  CHECK(plan.at("idle_fraction").get<double>() < 0.15);
  CHECK(plan.at("trainable_parameters") == 207'093'760);
  REQUIRE(plan.at("stages").size() == 2);
  for (const nlohmann::json& stage : plan.at("stages")) {
    CHECK(stage.at("peak_bytes").get<int64_t>() > int64_t{16} << 30);
    CHECK(stage.at("peak_bytes").get<int64_t>() <= int64_t{23} << 30);
  }
  CHECK(plan_json(job + "2 --batch-size 2").at("fits") == true);
  CHECK(plan_json(job + "1").at("fits") == false);
  CHECK(plan_json(job + "1 --offload auto").at("fits") == true);
}

TEST_CASE("plan: an adapter too large for one GPU is split over stages") {
  const std::string job = "--shape qwen3-30b-a3b --gpu-type h100 --offload none --interleave 1 --batch-size 2 ";
  CHECK(plan_json(job + "--lora-r 64 --num-gpus 1").at("fits") == false);
  const nlohmann::json plan = plan_json(job + "--lora-r 64 --num-gpus 2");
  CHECK(plan.at("trainable_parameters").get<int64_t>() > int64_t{1} << 31);
  CHECK(plan.at("fits") == true);
  CHECK(plan.at("pp") == 2);
  CHECK_CONTAINS(run_floe(SmallTraining::words("plan --lora-r 128 " + job)).failure(), "over 2^32 values");
}

TEST_CASE("plan: a model that fits one GPU is replicated") {
  const nlohmann::json plan = plan_json("--shape llama-2-7b --gpu-memory 23GiB --num-gpus 4");
  CHECK(plan.at("dp") == 4);
  CHECK(plan.at("pp") == 1);
}

TEST_CASE("plan: a pipeline is chosen over replicas that would recompute heavily") {
  const std::string job =
      "--shape llama-2-7b --gpu-type 3090 --gpu-memory 8GiB --num-gpus 2 --batch-size 64 --offload none";
  const nlohmann::json chosen = plan_json(job), replicated = plan_json(job + " --pp 1");
  CHECK(replicated.at("fits") == true);
  CHECK(chosen.at("pp") == 2);
  CHECK(chosen.at("recomputed_layers") < replicated.at("recomputed_layers"));
  CHECK(chosen.at("step_seconds") < replicated.at("step_seconds"));
}

TEST_CASE("plan: memory that recomputation does not need keeps weights expanded") {
  const std::string job = "--shape llama-2-7b --batch-size 4 --gpu-memory ";
  const nlohmann::json tight = plan_json(job + "20GiB"), some = plan_json(job + "34GiB"),
                       ample = plan_json(job + "44GiB");
  CHECK(some.at("expanded_layers") > 0);
  CHECK(some.at("recomputed_layers") == 0);
  CHECK(some.at("stages").at(0).at("peak_bytes") <= int64_t{34} << 30);
  CHECK(tight.at("fits") == true);
  CHECK(ample.at("expanded_layers") == 66);
  CHECK(ample.at("step_seconds") < some.at("step_seconds"));
  for (const char* flag : {"--expand-weights none", "--recompute full", "--device cpu"})
    CHECK(plan_json(job + "44GiB " + flag).at("expanded_layers") == 0);
  CHECK(plan_json(job + "12GiB --expand-weights all").at("fits") == false);
}

TEST_CASE("plan: on Hopper, spare memory keeps attention's scores, unless runs must repeat") {
  const auto kept_bytes = [](const std::string& flags) {
    const auto peak_with = [&](const std::string& more) -> int64_t {
      return plan_json("--shape llama-2-7b --batch-size 4 --gpu-memory 44GiB " + flags + more)
          .at("stages")
          .at(0)
          .at("peak_bytes");
    };
    return peak_with("") - peak_with(" --deterministic");
  };
  const int64_t kept = kept_bytes("--gpu-type h100");
  CHECK(kept > 0);
  CHECK(kept < int64_t{1} << 30);
  for (const char* flags :
       {"--gpu-type a100", "--gpu-type h100 --expand-weights none", "--gpu-type h100 --recompute full"})
    CHECK(kept_bytes(flags) == 0);
}

TEST_CASE("plan: a replayed block's weights are held for its backward pass only where that fits") {
  const std::string job = "--shape llama-2-7b --batch-size 1 --recompute full --offload none --gpu-memory ";
  const nlohmann::json least = plan_json(job + "44GiB --expand-weights none"), ample = plan_json(job + "44GiB");
  CHECK(ample.at("step_seconds") < least.at("step_seconds"));
  const int64_t least_bytes = least.at("stages").at(0).at("peak_bytes");
  const nlohmann::json tight = plan_json(job + fmt::format("{}MiB", (least_bytes >> 20) + 1));
  CHECK(tight.at("stages").at(0).at("peak_bytes") == least_bytes);
}

TEST_CASE("plan: int8 is predicted to gain most where 16-bit products are slowest") {
  const auto gain = [](const std::string& card) {
    const std::string job = "--shape llama-2-7b --batch-size 1 --gpu-type " + card;
    return plan_json(job).at("step_seconds").get<double>() /
           plan_json(job + " --compute int8").at("step_seconds").get<double>();
  };
  CHECK(gain("3090") > gain("t4"));
  CHECK(gain("t4") > 1);
  CHECK_CONTAINS(run_floe(SmallTraining::words("plan --shape llama-2-7b --gpu-type v100 --compute int8")).failure(),
                 "sm_75");
}

TEST_CASE("plan: GPUs that get no row count as idle") {
  const std::string job = "--shape llama-2-7b --num-gpus 4 --pp 1 --batch-size ";
  CHECK(plan_json(job + "1").at("idle_fraction").get<double>() == doctest::Approx(0.75));
  CHECK(plan_json(job + "6").at("idle_fraction").get<double>() == doctest::Approx(0.25));
  CHECK(plan_json(job + "8").at("idle_fraction").get<double>() == doctest::Approx(0));
}

TEST_CASE("plan: a real GPU takes the rates of its card, or of one like it") {
  const auto key = [](const char* name, int architecture) { return all_cards()[nearest_card(name, architecture)].key; };
  CHECK(key("NVIDIA A100-SXM4-40GB", 80) == "a100");
  CHECK(key("NVIDIA A10", 86) == "a10");
  CHECK(key("NVIDIA L40S", 89) == "l40s");
  CHECK(key("NVIDIA H200", 90) == "h100");
  CHECK(key("GeForce GTX TITAN X", 52) == "t4");
}

TEST_CASE("plan: a card gives the memory and the rates") {
  const std::string job = "--shape llama-2-70b --num-gpus 2 --batch-size 2 --offload none --gpu-type ";
  const nlohmann::json t4 = plan_json(job + "t4"), a100 = plan_json(job + "a100"), h100 = plan_json(job + "h100");
  CHECK(t4.at("fits") == false);
  CHECK(a100.at("fits") == true);
  const double ratio = a100.at("step_seconds").get<double>() / h100.at("step_seconds").get<double>();
  CHECK(ratio > 3350. / 2039);  // between those of their memory's speed and their products'
  CHECK(ratio < 989. / 312);
  CHECK_CONTAINS(run_floe(SmallTraining::words("plan " + job + "t4 --compute bf16")).failure(), "use --compute fp16");
}

TEST_CASE("plan: a step's time grows with its rows, beyond those that are simulated") {
  const auto seconds = [](int rows) {
    const std::string job =
        fmt::format("--shape llama-2-7b --num-gpus 2 --pp 2 --micro-batch-size 1 --batch-size {}", rows);
    return plan_json(job).at("step_seconds").get<double>();
  };
  CHECK(seconds(512) / seconds(64) == doctest::Approx(8).epsilon(0.03));
}

TEST_CASE_FIXTURE(SmallTraining, "plan: with --data it predicts the whole run") {
  use_llama(20);
  const Arguments job =
      Arguments{"plan", "--model", model, "--data", data} + words("--batch-size 4 --epochs 2 --gpu-type t4");
  const auto plan = nlohmann::json::parse(floe_output(job + Arguments{"--json"}));
  CHECK(plan.at("steps") == 10);
  CHECK(plan.at("run_seconds").get<double>() == doctest::Approx(10 * plan.at("step_seconds").get<double>()).scale(0));
  CHECK_CONTAINS(floe_output(job), "Predicted from the T4's data sheet, not measured");
}

TEST_CASE_FIXTURE(SmallTraining, "plan: passes on the CPU are interleaved only if they outweigh their exchanges") {
  use_llama(1, R"({"num_hidden_layers": 16, "hidden_size": 128, "num_attention_heads": 2})");
  const std::string job =
      "--device cpu --num-gpus 2 --pp 2 --batch-size 32 --micro-batch-size 1 --threads 1 --model " + model.string();
  CHECK(plan_json(job + " --seq-len 16").at("interleave") == 1);
  CHECK(plan_json(job + " --seq-len 256").at("interleave") > 1);
}

TEST_CASE("plan: Whisper large-v2 has the trainable parameters of PEFT's examples") {
  const std::string job = "--shape whisper-large-v2 --batch-size 1 ";
  CHECK(plan_json(job + "--adapter adalora").at("trainable_parameters") == 21'633'024);
  CHECK(plan_json(job + "--lora-r 32 --target-modules q_proj,v_proj").at("trainable_parameters") == 15'728'640);
}

TEST_CASE_FIXTURE(SmallTraining, "plan: each stage's peak is what bench allocates") {
  use_llama(1);
  const Arguments job = Arguments{"--model", model} + words("--device cpu --json --seq-len 48 --batch-size 4 --pp 2");
  const auto plan = nlohmann::json::parse(floe_output(words("plan --num-gpus 2") + job));
  const auto bench = nlohmann::json::parse(floe_output(words("bench --max-steps 1") + job, 2));
  for (const int stage : {0, 1}) {
    CHECK(plan.at("stages").at(stage).at("peak_bytes") == bench.at("gpus").at(stage).at("peak_bytes"));
  }
  CHECK(bench.at("tokens_per_second_per_gpu").get<double>() > 0);
}

TEST_CASE_FIXTURE(SmallTraining, "bench: --profile counts a step's work by kind") {
  use_llama(1);
  const auto profile_of = [&](const std::string& flags) {
    const Arguments job = words("bench --device cpu --json --profile --max-steps 1 --batch-size 2 " + flags);
    std::map<std::string, nlohmann::json> lines;
    const auto result = nlohmann::json::parse(floe_output(job + Arguments{"--model", model}));
    for (const nlohmann::json& line : result.at("profile")) lines[line.at("kind")] = line;
    return lines;
  };
  const auto brief = profile_of("--seq-len 16"), longer = profile_of("--seq-len 32");
  CHECK(brief.at("attention").at("calls") == 2);  // one for each block
  CHECK(longer.at("attention").at("flops") == 4 * brief.at("attention").at("flops").get<double>());
  CHECK(profile_of("--seq-len 16 --recompute full").at("attention").at("calls") == 3);  // not the last block
}

TEST_CASE_FIXTURE(SmallTraining, "bench: --num-gpus projects a pipeline from one device, and says so") {
  use_llama(1);
  const Arguments job =
      words("bench --device cpu --seq-len 128 --batch-size 16 --micro-batch-size 1 --num-gpus 2 --pp 2 --model") +
      Arguments{model};
  const auto result = nlohmann::json::parse(floe_output(job + Arguments{"--json"}));
  CHECK(result.at("projected") == true);
  CHECK(result.at("pp") == 2);
  CHECK(result.at("tokens_per_second_per_gpu") > result.at("one_at_a_time_tokens_per_second_per_gpu"));
  CHECK_CONTAINS(floe_output(job), "Projected for 2 GPUs");
  CHECK_CONTAINS(run_floe(job, 2).failure(), "without mpirun");
}

TEST_CASE_FIXTURE(SmallTraining, "bench: a step that is not finite is a failure, not a rate") {
  use_llama(1);
  const Outcome outcome = run_floe(words("bench --device cpu --seq-len 16 --learning-rate 1e3 --lora-alpha 1e6 "
                                         "--max-grad-norm 0 --weight-decay 1e3 --model") +
                                   Arguments{model});
  CHECK(outcome.status == 1);
  CHECK_CONTAINS(outcome.failure(), "not finite");
  CHECK(outcome.out.empty());
}

}  // namespace floe::test

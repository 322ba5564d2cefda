#include "kernels/gpu.h"
#include "tests/program/small_training.h"

namespace floe::test {

TEST_CASE_FIXTURE(SmallTraining, "layouts: with dropout on, each gives Llama the same losses, rates and adapter") {
  use_llama(19);
  common = "--batch-size 8 --max-steps 4 --warmup-steps 1 --lora-dropout 0.2";
  const auto alone = train();
  check_same_as(alone, "--micro-batch-size 1 --recompute full --threads 2", 1);
  check_same_as(alone, "--micro-batch-size 3", 2);
  check_same_as(alone, "", 3);
  check_same_as(alone, "--pp 2 --interleave 1 --micro-batch-size 1", 2);
  check_same_as(alone, "--pp 2 --interleave 3 --micro-batch-size 1 --recompute full", 2);
  check_same_as(alone, "--pp 3 --interleave 2 --micro-batch-size 2", 3);
  check_same_as(alone, "--pp 2 --recompute full", 4);
  check_same_as(alone, "--pp 4 --micro-batch-size 1", 4);
  CHECK(relative_distance(metric(train("--lora-dropout 0"), "grad_norm"), metric(alone, "grad_norm")) > 1e-3);
}

TEST_CASE_FIXTURE(SmallTraining, "layouts: AdaLoRA prunes the same ranks on a grid as alone") {
  use_llama(19);
  common = "--batch-size 8 --max-steps 6 --lora-dropout 0.2 --adapter adalora --adalora-target-r 3 --adalora-tinit 2";
  const auto alone = train();
  check_same_as(alone, "--pp 2", 4);
  CHECK(file_content(output / "adapter_config.json") == file_content(alone / "adapter_config.json"));
}

TEST_CASE_FIXTURE(SmallTraining, "layouts: every cut of Whisper gives the same run") {
  use_whisper(2, R"({"d_model": 32})");
  common = "--batch-size 2 --micro-batch-size 1 --max-steps 2 --lora-dropout 0.2";
  std::vector<int> cuts{1, 2, 3, 4, 5, 6, 7};  // stem, two encoder layers, bridge, three decoder layers, head
  SUBCASE("adapters everywhere") { check_refused("--pp 2 --cuts 8", 2, "from 1 to 7"); }
  SUBCASE("adapters in the decoder only") {
    common += " --target-modules encoder_attn.k_proj,encoder_attn.v_proj,decoder.layers.0.fc2";
    cuts = {2, 4, 5, 6, 7};
  }
  const auto alone = train();
  for (const int cut : cuts) {
    check_same_as(alone, fmt::format("--pp 2 --cuts {} --recompute {}", cut, cut % 2 == 0 ? "full" : "none"), 2);
  }
}

TEST_CASE_FIXTURE(SmallTraining, "layouts: 1, 5 or 7 rows on 4 ranks finish, and every row counts once") {
  for (const int rows : {1, 5, 7}) {
    CAPTURE(rows);
    use_llama(rows);
    common = "--batch-size 4 --epochs 2 --eval-data " + data.string();
    const auto alone = train();
    CHECK(metric(alone, "loss").size() == (rows == 1 ? 2 : 4));
    check_same_as(alone, rows == 7 ? "--pp 2" : "", 4);
    CHECK(relative_distance(metric(output, "eval_loss"), metric(alone, "eval_loss")) < 1e-5);
  }
}

TEST_CASE_FIXTURE(SmallTraining, "layouts: packed and unpacked rows give the same run") {
  use_llama(12);
  common = "--batch-size 12 --max-steps 3 --seq-len 64";
  check_same_as(train(), "--packing", 1);
}

TEST_CASE_FIXTURE(SmallTraining, "layouts: the CPU's 8-bit products round a little, and alike on a grid") {
  std::string compute = "int8";
  SUBCASE("Llama in int8") { use_llama(8); }
  SUBCASE("Llama in fp8") {
    use_llama(8);
    compute = "fp8";
  }
  SUBCASE("Whisper in int8") { use_whisper(4, R"({"d_model": 32})"); }
  common = "--batch-size 4 --max-steps 2 --lora-dropout 0.2";
  const auto exact = train();
  common += " --compute " + compute;
  const auto alone = train();
  CHECK(relative_distance(metric(alone, "grad_norm"), metric(exact, "grad_norm")) > 1e-5);
  CHECK(relative_distance(metric(alone, "loss"), metric(exact, "loss")) < 0.02);
  check_same_as(alone, "--pp 2 --recompute full --expand-weights all", 4, 2e-3);
}

TEST_CASE_FIXTURE(SmallTraining, "the CPU imitates only 8 bits, only when it is named, and says so") {
  use_llama(2);
  common = "--batch-size 2 --max-steps 1";
  check_refused("--compute bf16", 1, "the CPU computes in fp32");
  if (gpu_count() == 0) check_refused("--compute int8 --device auto", 1, "With --device cpu it imitates");
  const Outcome imitated = run_floe(training("--compute int8"));
  CHECK(imitated.status == 0);
  CHECK_CONTAINS(imitated.err, "warning: the CPU only imitates 8-bit products");
}

TEST_SUITE("gpu" * doctest::skip(gpu_count() == 0)) {
  TEST_CASE_FIXTURE(SmallTraining, "GPU: with dropout on, each layout gives the same run") {
    SUBCASE("Llama") { use_llama(8); }
    SUBCASE("Whisper") { use_whisper(8); }
    common = "--device cuda --batch-size 8 --max-steps 4 --lora-dropout 0.2";
    const auto alone = train();
    check_same_as(alone, "--micro-batch-size 1 --recompute full", 1, 2e-3);
    check_same_as(alone, "--pp 2", 4, 2e-3);
  }

  TEST_CASE_FIXTURE(SmallTraining, "GPU: heads of 128 follow the CPU's run, whether or not their scores are kept") {
    use_llama(8, R"({"head_dim": 128, "max_position_embeddings": 512})");
    data = folder.write("long.jsonl", token_rows(8, 500));
    common = "--batch-size 4 --max-steps 3";
    const auto on_cpu = train();
    for (const char* flags : {"", "--micro-batch-size 1", "--expand-weights none"})
      check_same_as(on_cpu, fmt::format("--device cuda {}", flags), 1, 5e-3);
    common += " --device cuda --deterministic";
    CHECK(adapter_values(train()) == adapter_values(train("--expand-weights none")));
  }

  TEST_CASE_FIXTURE(SmallTraining, "GPU: fp16 with loss scaling follows the CPU's run, on any ranks") {
    use_llama(8);
    common = "--batch-size 8 --max-steps 4";
    check_same_as(train(), "--device cuda --compute fp16", 2, 2e-3);
  }

  TEST_CASE_FIXTURE(SmallTraining, "GPU: fp8 follows the CPU's losses, or is refused before Ada") {
    use_llama(8);
    common = "--batch-size 8 --max-steps 4";
    const auto exact = train();
    if (open_gpu(0).architecture < 89) return check_refused("--device cuda --compute fp8", 1, "sm_89");
    CHECK(relative_distance(metric(train("--device cuda --compute fp8"), "loss"), metric(exact, "loss")) < 0.02);
  }

  TEST_CASE_FIXTURE(SmallTraining, "GPU: int8 follows the CPU's losses on any layout, or is refused before Turing") {
    SUBCASE("Llama") { use_llama(8); }
    SUBCASE("Whisper") { use_whisper(8); }
    common = "--batch-size 8 --max-steps 4 --lora-dropout 0.2";
    const auto exact = train();
    if (open_gpu(0).architecture < 75) return check_refused("--device cuda --compute int8", 1, "sm_75");
    common += " --device cuda --compute int8";
    const auto alone = train();
    CHECK(relative_distance(metric(alone, "loss"), metric(exact, "loss")) < 0.01);
    check_same_as(alone, "--pp 2 --expand-weights none", 4, 2e-3);
  }
}

}  // namespace floe::test

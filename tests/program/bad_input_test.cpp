// Each ends every rank before step 1, with status 2 and one message.

#include "tests/program/small_training.h"
#include "tests/support/test_tokenizer.h"

namespace floe::test {

TEST_CASE_FIXTURE(SmallTraining, "bad input: weights and configs") {
  use_llama(4);
  const std::filesystem::path weights = model / "model.safetensors";
  SUBCASE("a missing file") {
    remove(weights);
    check_refused("", 2, "has no weights");
  }
  SUBCASE("a truncated file") {
    resize_file(weights, file_size(weights) - 100);
    check_refused("", 2, "model.safetensors is truncated");
  }
  SUBCASE("a tensor that only the last stage misses") {
    const std::string untied = file_content(model / "config.json");
    use_llama(4, R"({"tie_word_embeddings": true})");
    folder.write("model/config.json", untied);
    check_refused("--pp 3", 3, "lm_head.weight is missing");
  }
  SUBCASE("an unsupported config") {
    folder.write("model/config.json", R"({"model_type": "mamba"})");
    check_refused("", 2, "mamba");
  }
}

TEST_CASE_FIXTURE(SmallTraining, "bad input: rows") {
  use_llama(4);
  folder.write("rows.jsonl", token_rows(2) + "{\"input_ids\": [1, 2,]}\n");
  check_refused("", 2, "row 3: not valid JSON");
  folder.write("rows.jsonl", token_rows(2) + R"({"input_ids": [3, 300], "labels": [3, 4]})");
  check_refused("", 2, "token id 300 is outside");
}

TEST_CASE_FIXTURE(SmallTraining, "bad input: a missing file is named before the model is looked for") {
  use_llama(4);
  for (const std::string flag : {"--data", "--eval-data", "--init-adapter"}) {
    check_refused("--model ./absent " + flag + " typo", 1, flag + " typo does not exist");
  }
}

TEST_CASE_FIXTURE(SmallTraining, "control characters in rows are spelled out in messages and in the summary") {
  use_llama(4);
  write_tiny_tokenizer(folder);
  const std::string text = R"(a\u0000\u001b[2J\u009b\r\u007f\u00a3{})", shown = R"(a\x00\x1b[2J\x9b\x0d\x7f£{})";
  folder.write("rows.jsonl", R"({"text": ")" + text + R"("})");
  CHECK_CONTAINS(run_floe(training("")).err, shown);
  folder.write("rows.jsonl", R"({")" + text + R"(": "b"})");
  check_refused("", 2, shown);
}

TEST_CASE_FIXTURE(SmallTraining, "bad input: a job that does not fit, and impossible layouts") {
  use_llama(4, R"({"num_hidden_layers": 1})");
  check_refused("--gpu-memory 64KiB", 2, "does not fit");
  check_refused("--pp 2", 3, "does not divide the 3 ranks");
  check_refused("--pp 5", 5, "the model's 4 layers");
}

TEST_CASE_FIXTURE(SmallTraining, "bad input: ranks with different flags or data") {
  use_llama(4);
  const Arguments launcher = words("mpirun --oversubscribe --allow-run-as-root -np 1");
  const Arguments rank = floe_command(training("--data rows.jsonl"));
  folder.write("other/rows.jsonl", token_rows(4, 24, 1));
  const auto beside_rank_0 = [&](const std::filesystem::path& home, const Arguments& flags) {
    return Process(launcher + Arguments{"-wdir", folder.path()} + rank + Arguments{":", "-np", "1", "-wdir", home} +
                   rank + flags)
        .wait();
  };
  check_refused(beside_rank_0(folder.path(), {"--seed", "1"}), "different flags: '--seed");
  check_refused(beside_rank_0(folder.path(), {"--lora-r", "none"}), "--lora-r");
  check_refused(beside_rank_0(folder / "other", {}), "different data");
}

}  // namespace floe::test

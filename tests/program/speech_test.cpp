#include <nlohmann/json.hpp>

#include "tests/program/small_training.h"
#include "tests/support/test_audio.h"
#include "tests/support/test_tokenizer.h"

namespace floe::test {
namespace {

// Five clips, for a Whisper with large-v3's 128 mel bins that can write only the letters a to z.
struct Transcribing : SmallTraining {
  Transcribing() {
    nlohmann::json config{{"d_model", 32},     {"num_mel_bins", 128},           {"max_target_positions", 20},
                          {"vocab_size", 135}, {"decoder_start_token_id", 128}, {"eos_token_id", 127}};
    for (int id = 0; id < 135; ++id) {
      if (id < 'a' || id > 'z') config["suppress_tokens"].push_back(id);
    }
    write_tiny_whisper(model, config.dump());
    write_tiny_whisper_tokenizer(folder);
    std::string rows = "audio\n";
    for (int row = 0; row < 5; ++row) {
      rows += write_clip(folder / fmt::format("{}.wav", row), tone(200 + 700 * row, 0.2)).filename().string() + "\n";
    }
    data = folder.write("clips.csv", rows);
  }

  std::string run(const std::string& name, const std::string& flags, int ranks) const {
    return floe_output(command(name, "--language en " + flags), ranks);
  }
  double wer(const std::string& flags, int ranks) const {
    return json_numbers(run("eval", "--metric wer --json " + flags, ranks), "wer").at(0);
  }
};

}  // namespace

TEST_CASE_FIXTURE(Transcribing, "speech: transcripts and WER count every row once, on any ranks") {
  const std::string transcripts = run("generate", "", 1);
  CHECK(run("generate", "--pp 2", 4) == transcripts);

  // Row i's reference is its one predicted word and i more, so 10 of 15 words are missed.
  std::istringstream lines(transcripts);
  std::string rows = "audio,text\n", more;
  for (std::string line; std::getline(lines, line); more += " x") {
    const nlohmann::json row = nlohmann::json::parse(line);
    rows += row.at("audio").get<std::string>() + "," + row.at("prediction").get<std::string>() + more + "\n";
  }
  data = folder.write("references.csv", rows);
  for (const int ranks : {1, 4}) CHECK(wer("", ranks) == doctest::Approx(100. * 10 / 15));
}

TEST_CASE_FIXTURE(Transcribing, "speech: training evaluates WER across stages, and best/ has the lowest") {
  const std::string first =
      nlohmann::json::parse(run("generate", "--data " + folder.write("one.csv", "audio\n0.wav").string(), 1))
          .at("prediction");
  // Training on another word spoils the one that the base model gets right.
  const auto held_out = folder.write("held.csv", "audio,text\n0.wav," + first);
  data = folder.write("rows.csv", std::string("audio,text\n0.wav,") + std::string(12, first.at(0) == 'a' ? 'b' : 'a'));
  train("--language en --max-steps 6 --warmup-steps 1 --learning-rate 0.1 --eval-steps 1 --pp 2 --eval-data " +
            held_out.string(),
        2);
  const std::vector<double> logged = metric(output, "eval_wer");
  REQUIRE(logged.size() == 6);
  CHECK(logged.front() == 0);  // the first step's rate is 0
  CHECK(logged.back() == 100);
  data = held_out;
  CHECK(wer("--init-adapter " + (output / "best").string(), 1) == 0);
}

}  // namespace floe::test

#include "runtime/data/speech_dataset.h"

#include <algorithm>

#include "runtime/data/utterance_reader.h"
#include "tests/support/test_audio.h"
#include "tests/support/test_tokenizer.h"

namespace floe::test {
namespace {

// A Whisper folder with no weights.
struct SpeechFixture {
  static constexpr int32_t kEnd = 127, kStart = 128, kEnglish = 129, kMarathi = 130, kTranslate = 131,
                           kTranscribe = 132, kNoTimestamps = 133, kFirstTimestamp = 134;

  SpeechFixture() {
    write_tiny_whisper_tokenizer(folder);
    folder.write("model/config.json", R"({"decoder_start_token_id": 128, "eos_token_id": 127, "vocab_size": 135,
        "max_target_positions": 12, "suppress_tokens": [5, 9000], "begin_suppress_tokens": [32]})");
    write_clip(folder / "a.wav", tone(440, 0.1));
    write_clip(folder / "long.wav", tone(100, 30.01, 1000), 1000);
  }

  std::unique_ptr<SpeechDataset> load(const std::string& rows, const char* name = "rows.csv") const {
    return std::make_unique<SpeechDataset>(folder.write(name, rows), options);
  }
  std::string refusal_of(const std::string& rows, const char* name = "rows.csv") const {
    return refusal([&] { load(rows, name); });
  }
  static std::vector<int32_t> ids(std::span<const int32_t> span) { return {span.begin(), span.end()}; }

  TempFolder folder;
  SpeechOptions options{.model_folder = folder / "model", .language = "en", .leading_space = false};
};

}  // namespace

TEST_CASE_FIXTURE(SpeechFixture, "speech: one start token, then language, task, no-timestamps, text and the end") {
  const auto data = load("file_name,transcription,language\na.wav,hi,\na.wav,ho,Marathi\n");
  const Example example = data->at(0);
  CHECK(example.audio->parts[0].clip.path == folder / "a.wav");
  CHECK(ids(example.sequences[0].input_ids) ==
        std::vector<int32_t>{kStart, kEnglish, kTranscribe, kNoTimestamps, 'h', 'i', kEnd});
  CHECK(ids(example.sequences[0].labels) ==
        std::vector<int32_t>{kNoLabel, kEnglish, kTranscribe, kNoTimestamps, 'h', 'i', kEnd});
  CHECK(ids(data->utterances[1].steering) == std::vector<int32_t>{kStart, kMarathi, kTranscribe, kNoTimestamps});
  CHECK(data->utterances[1].reference == "ho");
  CHECK(spoken_text(data->tokens(), *data->tokenizer,
                    std::vector<int32_t>{kStart, kFirstTimestamp, ' ', 'o', 'k', kEnd}) == "ok");
  CHECK(data->tokens().suppress == std::vector<int32_t>{5});
  CHECK(data->tokens().begin_suppress == std::vector<int32_t>{32});
  CHECK(data->tokens().max_length == 12);
  CHECK_CONTAINS(data->notes.summary, "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>hi<|endoftext|>");

  options.language = "mr-IN";
  options.task = SpeechTask::Translate;
  CHECK(ids(load("audio,text\na.wav,hi\n")->utterances[0].steering) ==
        std::vector<int32_t>{kStart, kMarathi, kTranslate, kNoTimestamps});
}

TEST_CASE_FIXTURE(SpeechFixture, "speech: an English-only model has no language or task token") {
  folder.write("model/generation_config.json", R"({"is_multilingual": false})");
  options.language = "";
  CHECK(ids(load("audio,text\na.wav,x\n")->at(0).sequences[0].input_ids) ==
        std::vector<int32_t>{kStart, kNoTimestamps, 'x', kEnd});
  CHECK_CONTAINS(refusal_of("audio,text,language\na.wav,x,mr\n"), "row 1 (line 2): the model is English-only");
  options.task = SpeechTask::Translate;
  CHECK_CONTAINS(refusal_of("audio,text\na.wav,x\n"), "--task translate needs a multilingual");
}

TEST_CASE_FIXTURE(SpeechFixture, "speech: training needs a language, and transcription detects it") {
  options.language = "Klingon";
  CHECK_CONTAINS(refusal_of("audio,text\na.wav,x\n"), "no language 'Klingon'");
  options.language = "yue";
  CHECK_CONTAINS(refusal_of("audio,text\na.wav,x\n"), "no token for the language 'yue'");
  options.language = "";
  CHECK_CONTAINS(refusal_of("audio,text\na.wav,x\n"), "give --language");
  options.purpose = SpeechPurpose::Score;
  CHECK(ids(load("audio,text\na.wav,x\n")->utterances[0].steering) ==
        std::vector<int32_t>{kStart, kDetectLanguage, kTranscribe, kNoTimestamps});
  folder.write("model/generation_config.json", R"({"language": "marathi"})");
  CHECK(load("audio,text\na.wav,x\n")->utterances[0].steering[1] == kMarathi);
}

TEST_CASE_FIXTURE(SpeechFixture, "speech: every layout of rows gives the same dataset") {
  const uint64_t expected = load("audio,text\na.wav,\"\"\"Hi\"\"\"\n")->fingerprint();
  CHECK(load("audio,text\na.wav,Hi\n")->fingerprint() != expected);
  CHECK(load(R"({"audio_filepath": "a.wav", "offset": 0.0, "text": "\"Hi\""})", "nemo.jsonl")->fingerprint() ==
        expected);
  CHECK(load(R"([{"audio": {"path": "a.wav"}, "sentence": "\"Hi\""}])", "rows.json")->fingerprint() == expected);

  write_clip(folder / "voice/clips/a.wav", tone(440, 0.1));
  const auto voice = load("client_id\tpath\tsentence\n7\ta.wav\t\"Hi\"\n", "voice/train.tsv");
  CHECK(voice->at(0).audio->parts[0].clip.path == folder / "voice/clips/a.wav");
  CHECK(voice->fingerprint() == expected);
}

TEST_CASE_FIXTURE(SpeechFixture, "speech: over-long clips and labels are left out, counted and named") {
  const auto data = load("audio,text\nlong.wav,x\na.wav,123456789\na.wav,12345678\n");
  REQUIRE(data->size() == 1);
  CHECK(data->at(0).row == 2);
  CHECK(data->at(0).sequences[0].labels.size() == 13);
  CHECK_CONTAINS(data->notes.summary, "for each part: row 1 (long.wav)");
  CHECK_CONTAINS(data->notes.summary, "1 left out for over 12 labels: row 2 (a.wav)");
  CHECK_CONTAINS(refusal_of("audio,text\nlong.wav,x\n"), "no usable row");
}

TEST_CASE_FIXTURE(SpeechFixture, "speech: bad rows and clips are refused by row") {
  folder.write("broken.wav", "not audio");
  const std::string message = refusal_of("audio,text\na.wav,x\ngone.wav,x\nbroken.wav,x\n");
  CHECK_CONTAINS(message, "2 of 3 clips");
  CHECK_CONTAINS(message, "row 2 (line 3): there is no file");
  CHECK_CONTAINS(message, "broken.wav cannot be read");
  CHECK_CONTAINS(refusal_of("audio,words\na.wav,x\n"), "the columns are 'audio', 'words'");
  CHECK_CONTAINS(refusal_of("sound,text\na.wav,x\n"), "no clip is named");
  CHECK_CONTAINS(refusal_of("audio,text\na.wav,<|startoftranscript|>x\n"), "holds <|startoftranscript|>");
  CHECK_CONTAINS(refusal_of("audio,text,offset\na.wav,x,0.5\n"), "a.wav ends before 0.5 s");
  CHECK_CONTAINS(refusal_of("audio,text,start,end\na.wav,x,0:01,2\n"), "'start' is '0:01'; it must be seconds");
  CHECK_CONTAINS(refusal_of(R"({"audio": "a.wav", "labels": [135]})", "rows.jsonl"), "row 1: 'labels' holds 135");
}

TEST_CASE_FIXTURE(SpeechFixture, "speech: tokenised rows need no tokenizer, and never double the start token") {
  const std::string rows = R"({"audio": "a.wav", "labels": [5, -100, 127]}
{"audio": "a.wav", "labels": [128, 130, 132, 133, 65, 127]}
{"audio": "a.wav", "labels": [-100]})";
  const auto decoded = load(rows, "rows.jsonl");
  CHECK(decoded->utterances[1].reference == "A");
  CHECK(ids(decoded->utterances[1].steering) == std::vector<int32_t>{kStart, kMarathi, kTranscribe, kNoTimestamps});

  std::filesystem::remove(folder / "model/tokenizer.json");
  const auto data = load(rows, "rows.jsonl");
  REQUIRE(data->size() == 2);
  CHECK(!data->tokenizer);
  CHECK(ids(data->at(0).sequences[0].input_ids) == std::vector<int32_t>{kStart, 5, kEnd, kEnd});
  CHECK(ids(data->at(0).sequences[0].labels) == std::vector<int32_t>{kNoLabel, 5, kNoLabel, kEnd});
  CHECK(ids(data->at(1).sequences[0].input_ids) == std::vector<int32_t>{kStart, 130, 132, 133, 65, kEnd});
  CHECK_CONTAINS(data->notes.summary, "1 left out for no label: row 3");
  CHECK_CONTAINS(refusal_of("audio,text\na.wav,x\n"), "has no tokenizer.json");
}

TEST_CASE_FIXTURE(SpeechFixture, "speech: ranks share the checking of clips") {
  options.rank = 1;
  options.ranks = 2;
  options.sum_over_ranks = [](std::span<double> seconds) {
    CHECK(std::vector<double>(seconds.begin(), seconds.end()) == std::vector<double>{0, 0, 0, 0.1, 0, 1, 0, 0, 0});
    seconds[0] += 30.01;  // what rank 0 found
    seconds[6] += 0.1;
  };
  CHECK(load("audio,text\nlong.wav,x\na.wav,y\na.wav,z\n")->size() == 2);
}

TEST_CASE_FIXTURE(SpeechFixture, "speech: large-v3's tokenizer gives transformers' labels" * needs_shared()) {
  options.model_folder = shared("data/tokenizers/whisper-large-v3");
  options.language = "english";
  const auto data = load("audio,text\na.wav,in being comparatively modern.\n");
  CHECK(data->tokens().languages.size() == 100);
  CHECK(ids(data->at(0).sequences[0].input_ids) ==
        std::vector<int32_t>{50258, 50259, 50360, 50364, 259, 885, 6311, 19020, 4363, 13, 50257});
}

}  // namespace floe::test

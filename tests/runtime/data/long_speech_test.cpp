// Whisper's own labels, parts of recordings, packing, and corpora that are not a file of rows.

#include <set>

#include "runtime/data/packed_clips.h"
#include "runtime/data/row_formats.h"
#include "runtime/text/whisper_languages.h"
#include "tests/support/test_audio.h"
#include "tests/support/test_tokenizer.h"

namespace floe::test {
namespace {

struct Recordings {
  Recordings() {
    write_tiny_whisper_tokenizer(folder);
    folder.write(
        "model/config.json",
        R"({"decoder_start_token_id": 128, "eos_token_id": 127, "vocab_size": 1635, "max_target_positions": 40, "prev_sot_token_id": 1})");
    write_clip(folder / "a.wav", tone(100, 2, 1000), 1000);
    write_clip(folder / "long.wav", tone(100, 70, 1000), 1000);
  }

  std::shared_ptr<SpeechDataset> load(const std::filesystem::path& path) const {
    return std::make_shared<SpeechDataset>(path, options);
  }
  std::shared_ptr<SpeechDataset> load_rows(const std::string& rows) const {
    return load(folder.write("rows.csv", rows));
  }

  // Timestamps as <seconds>, other special tokens as a letter in braces, and the labels after a bar.
  static std::string shown(const Example& example) {
    const auto& [ids, labels, source] = example.sequences[0];
    std::string text;
    for (size_t at = 0; at < ids.size(); ++at) {
      if (at > 0 && labels[at] != kNoLabel && labels[at - 1] == kNoLabel) text += '|';
      const int32_t id = ids[at];
      text += id >= 134   ? fmt::format("<{:g}>", (id - 134) * 0.02)
              : id >= 127 ? fmt::format("{{{}}}", "ESemxtn"[id - 127])
              : id == 1   ? "{P}"
                          : std::string(1, static_cast<char>(id));
    }
    return text;
  }

  TempFolder folder;
  SpeechOptions options{
      .model_folder = folder / "model", .language = "en", .timestamp_share = 0.5, .prompt_share = 0.5};
};

}  // namespace

TEST_CASE_FIXTURE(Recordings, "native labels have a leading space, and timestamps and earlier text on their shares") {
  const auto data = load_rows("audio,start,end,text\nlong.wav,1,3.5,one\nlong.wav,4,5,two\n");
  CHECK(shown(data->at(1)) == "{S}|{e}{t}{n} two{E}");
  CHECK(data->at(1).audio->parts[0].clip == Clip{folder / "long.wav", 4, 5});
  CHECK(shown(data->drawn(0, std::nullopt)) == "{S}|{e}{t}<0> one<2.5>{E}");
  std::map<std::string, int> counts;
  for (int step = 0; step < 400; ++step) ++counts[shown(data->drawn(1, draw_key(42, step, 1)))];
  for (const char* form : {"{S}|{e}{t}{n} two{E}", "{S}|{e}{t}<0> two<1>{E}", "{P} one{S}|{e}{t}{n} two{E}",
                           "{P} one{S}|{e}{t}<0> two<1>{E}"}) {
    CHECK_MESSAGE(std::abs(counts[form] - 100) < 35, form);
  }
}

TEST_CASE_FIXTURE(Recordings, "a duration counts beside an offset, even of 0, and not alone") {
  const auto data = load_rows("audio,offset,duration,text\na.wav,0,0.5,x\na.wav,,0.5,x\na.wav,\"1,5\",9,x\n");
  for (size_t row = 0; const double seconds : {0.5, 2., 0.5}) CHECK(data->utterances.at(row++).seconds == seconds);
  CHECK_CONTAINS(data->notes.summary, "past the recording's end: row 3");
}

TEST_CASE_FIXTURE(Recordings, "subtitles are cut into windows at their cues, however they were saved") {
  options.prompt_share = 0;
  const std::string srt =
      "1\n00:00:02,000 --> 00:00:10,000\n<i>a</i>\nb\n\n2\n00:00:20,000 --> 00:00:30,500\nc\n\n3\n00:00:30,500 --> "
      "00:01:00,000\nd\n";
  const std::string vtt =
      "\uFEFFWEBVTT\r\n\r\nNOTE x\r\n\r\n00:02.000 --> 00:10.000 align:start\r\n<v Kit>a\r\nb\r\n\r\n00:20.000 --> "
      "00:30.500\r\nc\r\n\r\nid\r\n00:30.500 --> 01:00.000\r\nd";
  for (const auto& file : {folder.write("long.vtt", vtt), folder.write("long.srt", srt)}) {
    const auto data = load_rows("audio,subtitles\nlong.wav," + file.filename().string());
    REQUIRE(data->size() == 2);
    CHECK(shown(data->drawn(0, std::nullopt)) == "{S}|{e}{t}<1> a b<9><19> c<29.5>{E}");
    CHECK(data->at(1).audio->parts[0].clip == Clip{folder / "long.wav", 30.5, 60});
    CHECK(load(folder / "long.wav")->size() == 2);
  }
  options.purpose = SpeechPurpose::Score;
  CHECK(load(folder / "long.wav")->utterances.at(0).reference == "a b c d");
  folder.write("long.srt", "1\n00:00:09,000 --> 00:00:02,000\nx\n");
  CHECK_CONTAINS(refusal([&] { load(folder / "long.wav"); }), "long.srt");
}

TEST_CASE_FIXTURE(Recordings, "packing puts every clip in one window of its language, within its time and labels") {
  options.timestamp_share = 1;
  const auto clips = load_rows(
      "audio,end,text,language\nlong.wav,12,a,en\nlong.wav,5,b,mr\nlong.wav,12.515,c,en\nlong.wav,12,d,en\nlong.wav,"
      "1," +
      std::string(32, 'x') + ",en\n");
  const PackedClips packed(clips, {0, 1, 2, 3, 4}, std::nullopt);
  REQUIRE(packed.size() == 5);
  CHECK(shown(packed.drawn(0, 1)) == "{S}|{e}{t}<0> a<12><12> c<24.52>{E}");
  CHECK(shown(packed.drawn(1, 1)) == "{S}|{m}{t}<0> b<5>{E}");
  CHECK(packed.drawn(0, 1).audio->parts.at(1).first_sample == 12 * kSampleRate);
  const PackedClips shuffled(clips, {0, 2}, 42);
  std::set<std::string> orders;
  for (uint64_t key = 0; key < 20; ++key) orders.insert(shown(shuffled.drawn(0, key)));
  CHECK(orders.size() == 2);
  std::set<std::string> lone;
  for (uint64_t key = 0; key < 20; ++key) lone.insert(shown(packed.drawn(4, key)));
  CHECK(lone == std::set<std::string>{shown(clips->labeller.plain_example(clips->utterances[0])),
                                      shown(clips->labeller.plain_example(clips->utterances[2]))});
}

TEST_CASE_FIXTURE(Recordings, "packing puts at most eight clips in a window, or four brief ones") {
  const auto clips_by_window = [&](const char* seconds) {
    std::string rows = "audio,end,text\n";
    for (int row = 0; row < 9; ++row) rows += fmt::format("long.wav,{},x\n", seconds);
    const auto clips = load_rows(rows);
    clips->labeller.max_labels = 400;
    const PackedClips packed(clips, {0, 1, 2, 3, 4, 5, 6, 7, 8}, 42);
    std::vector<size_t> counts(packed.size());
    for (int64_t window = 0; window < packed.size(); ++window) counts[window] = packed.at(window).audio->parts.size();
    return counts;
  };
  CHECK(clips_by_window("2") == std::vector<size_t>{8, 1, 1});
  CHECK(clips_by_window("0.5") == std::vector<size_t>{4, 4, 1, 1, 1});  // the last two draw a clip each
}

TEST_CASE_FIXTURE(Recordings, "SpecAugment masks training's windows by key, and never the held-out ones") {
  options.masks = SpecAugment{{0.2, 10, 2}};
  const auto data = load_rows("audio,text\na.wav,x\n");
  const LogMel log_mel(80);
  const auto features = [&](const Example& example) { return example.audio->features(log_mel); };
  CHECK(std::ranges::count(features(data->at(0)), 0.F) == 0);
  CHECK(std::ranges::count(features(data->drawn(0, 1)), 0.F) >= 10 * 80);
  CHECK((features(data->drawn(0, 1)) == features(data->drawn(0, 1))));
  CHECK((features(data->drawn(0, 1)) != features(data->drawn(0, 2))));
}

TEST_CASE_FIXTURE(Recordings, "LJ Speech, Kaldi and a folder of clips with text files are read as rows") {
  for (const char* name : {"lj/wavs/u1.wav", "plain/u1.wav"}) write_clip(folder / name, tone(100, 2, 1000), 1000);
  folder.write("plain/u1.txt", "\uFEFF\"two\",\r\nsaid\r\n");
  folder.write("kaldi/wav.scp", "r1 ../long.wav\n");
  folder.write("kaldi/segments", "u1 r1 3.0 5.0\r\n");
  folder.write("kaldi/text", "u1\t\"two\", said\n");
  for (const auto& place : {folder.write("lj/metadata.csv", "\uFEFFu1|\"2\", said|\"two\", said\r\n\r\n"),
                            folder / "kaldi", folder / "plain"}) {
    const auto data = load(place);
    REQUIRE(data->size() == 1);
    CHECK(data->utterances[0].seconds == 2);
    CHECK(data->utterances[0].reference == "\"two\", said");
  }
  folder.write("kaldi/wav.scp", "r1 sox long.wav -t wav - |\n");
  CHECK_CONTAINS(refusal([&] { load(folder / "kaldi"); }), "which is not run");
}

TEST_CASE_FIXTURE(Recordings,
                  "the language is the row's, the flag's, the locale, then the checkpoint's in either spelling") {
  const auto steering = [&](const std::string& rows) { return load_rows(rows)->utterances[0].steering; };
  CHECK(steering("audio,text,locale\na.wav,x,rw\n")[1] == 129);
  options.language = "";
  CHECK(steering("audio,text,locale\na.wav,x,mr\n")[1] == 130);
  CHECK_CONTAINS(refusal([&] { steering("audio,text,locale\na.wav,x,rw\n"); }), "borrow the token of the nearest");
  options.purpose = SpeechPurpose::Score;
  for (const char* settings :
       {R"({"language": "mr", "task": "translate"})", R"({"forced_decoder_ids": [[1, 130], [2, 131]]})"}) {
    folder.write("model/generation_config.json", settings);
    CHECK(steering("audio,text\na.wav,x\n") == std::vector<int32_t>{128, 130, 131, 133});
  }
  for (const auto& [given, code] : {std::pair{"nb", "no"}, {"jv", "jw"}, {"fil-PH", "tl"}})
    CHECK(whisper_language_code(given) == code);
}

TEST_CASE_FIXTURE(Recordings, "a file that is cut off is named, and is not trained on") {
  folder.write("cut.wav", file_content(folder / "a.wav").substr(0, 4000));
  const auto data = load_rows("audio,text\na.wav,x\ncut.wav,y\n");
  CHECK(data->size() == 1);
  CHECK_CONTAINS(data->notes.summary, "warning: 1 left out, as the file ends before its header says: row 2 (cut.wav)");
}

// pyarrow wrote tests/data/clips.parquet, as the datasets library does: a tone of 0.1 s as WAV, and of 0.2 s as FLAC.
TEST_CASE_FIXTURE(Recordings,
                  "clips inside Parquet are read, also from a damaged cache" * doctest::skip(!reads_parquet())) {
  for (int run = 0; run < 2; ++run) {
    const auto data = load("tests/data/clips.parquet");
    REQUIRE(data->size() == 2);
    CHECK(load_clip(data->utterances[0].clip).size() == 1600);
    CHECK(load_clip(data->utterances[1].clip).size() == 3200);
    for (const std::filesystem::path& file : std::filesystem::directory_iterator(cache_file(0, "").parent_path())) {
      if (file.extension() == ".audio") write_file(file, "damaged");
    }
  }
}

}  // namespace floe::test

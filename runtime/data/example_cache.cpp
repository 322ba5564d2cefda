#include "runtime/data/example_cache.h"

#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <thread>

#include "kernels/error.h"
#include "runtime/io/file_lock.h"
#include "runtime/io/files.h"

// The file, in the host's byte order:
//   for each example  int64 row, then for each sequence: int64 length, int32 input_ids[length], int32 labels[length]
//   uint64 offsets[examples + 1], the summary, CacheTrailer
namespace floe {
namespace {

struct CacheTrailer {
  uint64_t version, examples, example_bytes, summary_bytes, fingerprint;
};

template <class T>
std::string_view object_bytes(const T* first, size_t count = 1) {
  return {reinterpret_cast<const char*>(first), count * sizeof(T)};
}

class MappedExamples final : public Dataset {
 public:
  explicit MappedExamples(const std::filesystem::path& path) : path_(path), file_(path) {
    const std::string_view bytes = file_.content();
    if (bytes.size() >= sizeof trailer_)
      std::memcpy(&trailer_, bytes.data() + bytes.size() - sizeof trailer_, sizeof trailer_);
  }

  bool holds(uint64_t version) const {
    const size_t bytes = file_.content().size();
    return trailer_.version == version &&
           std::max({trailer_.examples, trailer_.example_bytes, trailer_.summary_bytes}) < bytes &&
           summary_offset() + trailer_.summary_bytes + sizeof trailer_ == bytes;
  }

  int64_t size() const override { return trailer_.examples; }
  uint64_t fingerprint() const override { return trailer_.fingerprint; }
  std::string summary() const override {
    return std::string(file_.content().substr(summary_offset(), trailer_.summary_bytes));
  }

  Example at(int64_t index) const override {
    FLOE_CHECK(index >= 0 && index < size());
    uint64_t offset = word_at(trailer_.example_bytes + 8 * index);
    const uint64_t end = word_at(trailer_.example_bytes + 8 * (index + 1));
    check_intact(offset % 8 == 0 && end % 8 == 0 && offset < end && end <= trailer_.example_bytes);
    Example example{.row = static_cast<int64_t>(word_at(offset))};
    for (offset += 8; offset < end;) {
      const uint64_t length = word_at(offset);
      check_intact(length < (end - offset) / 8);
      const auto* ids = reinterpret_cast<const int32_t*>(file_.content().data() + offset + 8);
      example.sequences.push_back({{ids, length}, {ids + length, length}});
      offset += 8 + 8 * length;
    }
    return example;
  }

 private:
  uint64_t summary_offset() const { return trailer_.example_bytes + 8 * (trailer_.examples + 1); }

  uint64_t word_at(uint64_t offset) const {
    uint64_t word = 0;
    std::memcpy(&word, file_.content().data() + offset, sizeof word);
    return word;
  }

  void check_intact(bool intact) const {
    if (!intact) fail("the token cache {} is damaged; remove it", path_.string());
  }

  std::filesystem::path path_;
  MappedFile file_;
  CacheTrailer trailer_{};
};

std::filesystem::path token_cache_folder() {
  const char *cache = std::getenv("XDG_CACHE_HOME"), *home = std::getenv("HOME");
  if ((!cache || !*cache) && (!home || !*home)) refuse("there is no place for the token cache; set XDG_CACHE_HOME");
  return (cache && *cache ? cache : std::filesystem::path(home) / ".cache") / "floe" / "tokens";
}

std::unique_ptr<Dataset> open_if_current(const std::filesystem::path& path, uint64_t version) {
  if (!std::filesystem::exists(path)) return nullptr;
  auto examples = std::make_unique<MappedExamples>(path);
  return examples->holds(version) ? std::move(examples) : nullptr;
}

}  // namespace

void ExampleWriter::write(std::string_view bytes) {
  written_ += bytes.size();
  buffer_ += bytes;
  if (buffer_.size() < (size_t{1} << 20)) return;
  file_.append(buffer_);
  buffer_.clear();
}

void ExampleWriter::start_example(int64_t row) {
  offsets_.push_back(written_);
  fingerprint_.add(offsets_.size());
  write(object_bytes(&row));
}

void ExampleWriter::add(Sequence sequence) {
  const uint64_t length = sequence.input_ids.size();
  FLOE_CHECK(!offsets_.empty() && sequence.labels.size() == length);
  write(object_bytes(&length));
  for (const int32_t* ids : {sequence.input_ids.data(), sequence.labels.data()}) {
    fingerprint_.add(object_bytes(ids, length));
    write(object_bytes(ids, length));
  }
}

void ExampleWriter::commit(uint64_t version, std::string_view summary) {
  const CacheTrailer trailer{version, offsets_.size(), written_, summary.size(), fingerprint_.value()};
  offsets_.push_back(written_);
  file_.append(buffer_);
  file_.append(object_bytes(offsets_.data(), offsets_.size()));
  file_.append(summary);
  file_.append(object_bytes(&trailer));
  file_.commit();
}

std::unique_ptr<Dataset> cached_examples(uint64_t name, uint64_t version,
                                         const std::function<std::string(ExampleWriter&)>& build) {
  const std::filesystem::path folder = token_cache_folder(), path = folder / fmt::format("{:016x}.tokens", name);
  if (auto examples = open_if_current(path, version)) return examples;

  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error || access(folder.c_str(), W_OK) != 0) {
    refuse("cannot write the token cache in {}; set XDG_CACHE_HOME to a folder that can be written", folder.string());
  }
  FileLock lock(folder / fmt::format("{:016x}.lock", name));
  while (!lock.try_lock()) std::this_thread::sleep_for(std::chrono::milliseconds(20));
  if (auto examples = open_if_current(path, version)) return examples;

  ExampleWriter writer(path);
  writer.commit(version, build(writer));
  return std::make_unique<MappedExamples>(path);
}

}  // namespace floe

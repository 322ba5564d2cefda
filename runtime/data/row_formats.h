#pragma once

#include <filesystem>
#include <fstream>
#include <memory>
#include <string>
#include <string_view>

#include "runtime/data/rows.h"

// What the readers behind open_rows share.
namespace floe {

// A file read in blocks, past any byte-order mark. It is not mapped, so that reading holds no memory.
class RowFile {
 public:
  explicit RowFile(const std::filesystem::path& path);

  // The bytes that are read but not yet consumed; empty at the end of the file.
  std::string_view peek();
  void consume(size_t count) { rest_.remove_prefix(count); }
  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
  std::ifstream stream_;
  std::string block_;
  std::string_view rest_;
};

[[noreturn]] void refuse_row_encoding(const std::string& location);

std::unique_ptr<RowReader> open_json_rows(const std::filesystem::path& path);
std::unique_ptr<RowReader> open_table_rows(const std::filesystem::path& path, const RowOptions& options);

// One JSON value, within the limits of nesting and columns. Refusals do not say where it came from.
Row parse_row_json(std::string_view text);

}  // namespace floe

#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace floe {

// A JSON object from column name to value, in the file's order. Cells of CSV and TSV are strings.
using Row = nlohmann::ordered_json;

constexpr size_t kMaxRowBytes = size_t{64} << 20;
constexpr size_t kMaxRowColumns = 4096;  // also the keys of any object inside a row

struct RowOptions {
  // Names that a table's header is likely to hold. They tell the header from a title above it.
  std::vector<std::string> expected_columns;
  // Quotes in a TSV file are always plain text, as in Common Voice. Otherwise they are so unless the whole file is
  // quoted as a spreadsheet would.
  bool plain_tsv = false;
};

// Streams JSON Lines, a JSON array, CSV or TSV in bounded memory. Blank rows are skipped. A malformed row is refused
// with its file and line.
class RowReader {
 public:
  RowReader() = default;
  RowReader(const RowReader&) = delete;
  RowReader& operator=(const RowReader&) = delete;
  virtual ~RowReader() = default;

  // False at the end of the file.
  virtual bool next(Row& row) = 0;
  // The line, from 1, on which the latest row starts.
  virtual int64_t line() const = 0;
};

std::unique_ptr<RowReader> open_rows(const std::filesystem::path& path, const RowOptions& options = {});

// "rows.csv, row 3 (line 5)", the start of a message about a row. `index` counts from 0.
std::string row_location(const std::filesystem::path& path, int64_t index, int64_t line);

// Column names match whatever their case and outer spaces, and a space matches an underscore.
bool same_column(std::string_view left, std::string_view right);
// Null if the row has no such column.
const Row* find_column(const Row& row, std::string_view name);
// A string as it is, a number or boolean as JSON spells it, null as "". Refuses a list or an object, naming the column.
std::string cell_text(const Row& cell, std::string_view column);
// A list, or a cell that holds one as JSON text. Refuses anything else, naming the column.
Row cell_list(const Row& cell, std::string_view column);
// "'id', 'question', 'answer'", for messages.
std::string column_names(const Row& row);

}  // namespace floe

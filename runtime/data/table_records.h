#pragma once

#include <csv.h>

#include <string>
#include <vector>

#include "runtime/data/row_formats.h"

namespace floe {

struct TableDialect {
  char delimiter = ',';
  bool quoted = true;   // otherwise quotes are plain text
  bool padded = false;  // spaces around a cell are layout, as in "a, b"
};

// The records of a CSV or TSV file, through libcsv. Line breaks in cells become "\n".
class TableRecords {
 public:
  enum Outcome { kRecord, kEnd, kStrayQuote, kOpenQuote, kTooLarge };

  // Starts after `skipped_lines`, whose quotes mean nothing.
  TableRecords(const std::filesystem::path& path, TableDialect dialect, int64_t skipped_lines);
  ~TableRecords() { csv_free(&parser_); }
  TableRecords(const TableRecords&) = delete;
  TableRecords& operator=(const TableRecords&) = delete;

  // Skips records whose cells are all blank.
  Outcome next();
  std::vector<std::string>& cells() { return cells_; }
  // The lines, from 1, on which the record starts and ends.
  int64_t first_line() const { return first_line_; }
  int64_t last_line() const { return lines_read_; }

 private:
  bool read_line();
  Outcome read_record();

  RowFile file_;
  csv_parser parser_{};
  std::string line_;
  std::vector<std::string> cells_;
  bool record_ended_ = false;
  int64_t first_line_ = 0, lines_read_ = 0;
};

bool is_blank_cell(std::string_view cell);

}  // namespace floe

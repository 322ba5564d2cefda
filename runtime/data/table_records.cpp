#include "runtime/data/table_records.h"

#include <algorithm>

#include "kernels/error.h"

namespace floe {

bool is_blank_cell(std::string_view cell) { return cell.find_first_not_of(" \t\n") == std::string_view::npos; }

TableRecords::TableRecords(const std::filesystem::path& path, TableDialect dialect, int64_t skipped_lines)
    : file_(path) {
  while (lines_read_ < skipped_lines && read_line()) continue;
  csv_init(&parser_, CSV_STRICT | CSV_REPALL_NL);
  csv_set_delim(&parser_, dialect.delimiter);
  csv_set_quote(&parser_, dialect.quoted ? '"' : '\r');  // libcsv never sees a carriage return
  csv_set_space_func(
      &parser_, dialect.padded ? +[](unsigned char c) -> int { return c == ' '; } : +[](unsigned char) { return 0; });
  csv_set_blk_size(&parser_, size_t{1} << 16);
}

// A line ends with LF, CRLF or CR, and is kept with LF.
bool TableRecords::read_line() {
  line_.clear();
  if (file_.peek().empty()) return false;
  for (std::string_view bytes = file_.peek(); !bytes.empty() && line_.size() <= kMaxRowBytes; bytes = file_.peek()) {
    const size_t length = std::ranges::find_if(bytes, [](char c) { return c == '\n' || c == '\r'; }) - bytes.begin();
    line_ += bytes.substr(0, length);
    file_.consume(length);
    if (length == bytes.size()) continue;
    const bool carriage_return = bytes[length] == '\r';
    file_.consume(1);
    if (carriage_return && file_.peek().starts_with('\n')) file_.consume(1);
    break;
  }
  line_ += '\n';
  ++lines_read_;
  return true;
}

TableRecords::Outcome TableRecords::read_record() {
  const auto on_cell = [](void* bytes, size_t size, void* self) {
    std::vector<std::string>& cells = static_cast<TableRecords*>(self)->cells_;
    if (cells.size() <= kMaxRowColumns) cells.emplace_back(std::string_view(static_cast<char*>(bytes), size));
  };
  const auto on_record = [](int, void* self) { static_cast<TableRecords*>(self)->record_ended_ = true; };
  cells_.clear();
  record_ended_ = false;
  first_line_ = lines_read_ + 1;
  for (size_t size = 0; !record_ended_;) {
    if (!read_line()) return size == 0 ? kEnd : kOpenQuote;
    size += line_.size();
    if (size > kMaxRowBytes) return kTooLarge;
    if (csv_parse(&parser_, line_.data(), line_.size(), on_cell, on_record, this) == line_.size()) continue;
    if (csv_error(&parser_) == CSV_EPARSE) return kStrayQuote;
    fail("cannot read {}: {}", file_.path().string(), csv_strerror(csv_error(&parser_)));
  }
  return cells_.size() > kMaxRowColumns ? kTooLarge : kRecord;
}

TableRecords::Outcome TableRecords::next() {
  while (true) {
    const Outcome outcome = read_record();
    if (outcome != kRecord || !std::ranges::all_of(cells_, is_blank_cell)) return outcome;
  }
}

}  // namespace floe

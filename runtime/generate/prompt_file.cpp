#include "runtime/generate/prompt_file.h"

#include <nlohmann/json.hpp>

#include "kernels/error.h"

namespace floe {

void for_each_prompt_row(const std::filesystem::path& file, const TextOptions& options,
                         const std::function<void(Row&)>& use) {
  const std::unique_ptr<RowReader> reader = open_rows(file, text_row_options(options));
  int64_t index = 0;
  for (Row row; reader->next(row); ++index) {
    try {
      use(row);
    } catch (const InputError& error) {
      refuse("{}: {}", row_location(file, index, reader->line()), error.what());
    }
  }
  if (index == 0) refuse("{} has no rows", file.string());
}

}  // namespace floe

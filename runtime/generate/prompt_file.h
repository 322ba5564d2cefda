#pragma once

#include <functional>

#include "runtime/data/prompt_encoder.h"

namespace floe {

// Calls `use` for each row of a file of prompts. A refusal from it gets the row's place; a file with no rows is
// refused.
void for_each_prompt_row(const std::filesystem::path& file, const TextOptions& options,
                         const std::function<void(Row&)>& use);

}  // namespace floe

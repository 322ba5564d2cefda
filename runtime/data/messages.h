#pragma once

#include <string_view>

#include "runtime/data/rows.h"
#include "runtime/text/chat_template.h"

namespace floe {

// Whether the cell is a list, or the JSON text of a list of messages.
bool holds_messages(const Row& cell);
// Messages of `role` and `content`, or ShareGPT's of `from` and `value`, as a chat template expects them.
jinja::List read_messages(const Row& cell, std::string_view column);
jinja::Value make_message(std::string_view role, std::string_view content);
// With the row's `tools` and `system` columns, where it has them.
Chat make_chat(const Row& row, jinja::List messages);

}  // namespace floe

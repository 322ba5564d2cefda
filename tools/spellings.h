#pragma once

#include <string>
#include <vector>

namespace floe {

// Rewrites the flags of transformers' and qlora.py's command lines as Floe's. Refuses those that mean something else,
// naming the flag to use.
std::vector<std::string> respell(const std::vector<std::string>& arguments);

}  // namespace floe

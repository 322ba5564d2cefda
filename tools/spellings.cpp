#include "tools/spellings.h"

#include <algorithm>
#include <map>

#include "kernels/error.h"

namespace floe {
namespace {

// With underscores already turned into hyphens.
const std::map<std::string, std::string> kSynonyms{
    {"--model-name-or-path", "--model"}, {"--dataset", "--data"},
    {"--output-dir", "--output"},        {"--lr-scheduler-type", "--lr-scheduler"},
    {"--num-train-epochs", "--epochs"},
};

const std::map<std::string, std::string> kDifferent{
    {"--per-device-train-batch-size", "--batch-size, the rows in one optimiser step over all GPUs"},
};

}  // namespace

std::vector<std::string> respell(const std::vector<std::string>& arguments) {
  std::vector<std::string> respelled;
  for (const std::string& argument : arguments) {
    const size_t end = std::min(argument.find('='), argument.size());
    std::string name = argument.substr(0, end);
    if (name.starts_with("--")) std::ranges::replace(name, '_', '-');
    if (kDifferent.contains(name))
      refuse("{} has no equal in Floe; use {}", argument.substr(0, end), kDifferent.at(name));
    respelled.push_back((kSynonyms.contains(name) ? kSynonyms.at(name) : name) + argument.substr(end));
  }
  return respelled;
}

}  // namespace floe

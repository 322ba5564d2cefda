#pragma once

#include "model/model.h"

namespace floe {

void build_opt(const Settings& config, Model& model);

}  // namespace floe

#pragma once

#include "model/model.h"

namespace floe {

void build_whisper(const Settings& config, Model& model);

}  // namespace floe

#pragma once

#include "cli/options.h"

namespace warploom {

void add_quantize_command(CLI::App& app);

}  // namespace warploom

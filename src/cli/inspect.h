#pragma once

#include "cli/options.h"

namespace warploom {

void add_inspect_command(CLI::App& app);

}  // namespace warploom

#pragma once

#include "cli/options.h"

namespace warploom {

void add_run_command(CLI::App& app);

}  // namespace warploom

#pragma once

#include "cli/options.h"

namespace warploom {

void add_serve_command(CLI::App& app);

}  // namespace warploom

#pragma once

#include "cli/options.h"

namespace warploom {

void add_batch_command(CLI::App& app);

}  // namespace warploom

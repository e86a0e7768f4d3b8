// The arguments of every subcommand that loads a model.
#pragma once

#include <string>

#include "engine/engine.h"

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace warploom {

struct ModelArguments {
  std::string model;  // A folder or a Hub id.
  std::string revision;
  EngineOptions engine;
};

// Adds MODEL and its revision. `arguments` must outlive the parsing of `command`.
void add_model_name(CLI::App& command, ModelArguments& arguments);
// Likewise, with the engine's flags.
void add_model_arguments(CLI::App& command, ModelArguments& arguments);
// The flags that set memory aside for upkeep.
void add_reserve_flags(CLI::App& command, EngineOptions& engine);

// First in each such subcommand. In every process of mpirun but the first, it runs that process's
// ranks to their end and returns true: the subcommand then has nothing to do.
bool ran_as_follower(ModelArguments& arguments);

// As `with_folders`, with a progress bar for what is downloaded.
EngineOptions resolve(const ModelArguments& arguments);

}  // namespace warploom

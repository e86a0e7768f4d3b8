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
  EngineOptions engine;
};

// Adds MODEL and the engine's flags. `arguments` must outlive the parsing of `command`.
void add_model_arguments(CLI::App& command, ModelArguments& arguments);

// The engine's options with the model's folder, downloaded first if need be.
EngineOptions resolve(const ModelArguments& arguments);

}  // namespace warploom

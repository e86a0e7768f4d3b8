#pragma once

#include <string>
#include <vector>

#include "engine/text_engine.h"
#include "server/route.h"

namespace warploom::openai {

// OpenAI's API and /health for `model`, which clients call `name` and which outlives the routes.
std::vector<Route> routes(TextEngine& model, const std::string& name);

}  // namespace warploom::openai

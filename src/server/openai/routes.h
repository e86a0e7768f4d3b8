#pragma once

#include <vector>

#include "server/service.h"

namespace warploom::openai {

// OpenAI's API, with vLLM's additions to it.
std::vector<Route> routes(Service& service);

}  // namespace warploom::openai

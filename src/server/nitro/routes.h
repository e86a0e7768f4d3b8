// The API of Nitro, Jan's TensorRT-LLM server, and of its successor.
#pragma once

#include <functional>
#include <vector>

#include "server/service.h"

namespace warploom::nitro {

// The arguments are those of all_routes.
std::vector<Route> routes(Service& service, const ModelSource& defaults,
                          const std::function<void()>& stop);

// Gives OpenAI's chat route Nitro's defaults, for a model that Nitro's route has loaded.
void adapt_chat(std::vector<Route>& openai_routes, Service& service);

}  // namespace warploom::nitro

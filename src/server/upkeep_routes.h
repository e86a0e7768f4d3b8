// Sleep, weight updates and adapters, on vLLM's and SGLang's routes.
#pragma once

#include <vector>

#include "server/service.h"

namespace warploom {

std::vector<Route> upkeep_routes(Service& service, ErrorShape error_shape);

}  // namespace warploom

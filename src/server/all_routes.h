#pragma once

#include <functional>
#include <vector>

#include "server/service.h"

namespace warploom {

// Every protocol's routes, with health and metrics. `defaults` is how a model that is loaded later
// runs, and `stop` ends the server.
std::vector<Route> all_routes(Service& service, const ModelSource& defaults,
                              const std::function<void()>& stop);

}  // namespace warploom

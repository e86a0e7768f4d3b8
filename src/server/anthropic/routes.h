// Anthropic's Messages API.
#pragma once

#include <vector>

#include "server/route.h"
#include "server/service.h"

namespace warploom::anthropic {

std::vector<Route> routes(Service& service);

}  // namespace warploom::anthropic

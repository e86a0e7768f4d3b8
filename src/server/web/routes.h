// The page that a browser gets at "/". It is a client of the public routes, like any other.
#pragma once

#include <vector>

#include "server/route.h"

namespace warploom::web {

std::vector<Route> routes(ErrorShape error_shape);

}  // namespace warploom::web

#pragma once

#include <exception>
#include <span>
#include <string_view>

#include "server/route.h"

namespace warploom {

// The route for a request line. When there is none, the one returned throws the 404 or 405.
Route find_route(std::span<const Route> routes, std::string_view method, std::string_view target);

HttpError to_http_error(const std::exception& error);

}  // namespace warploom

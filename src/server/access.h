// Who may ask: API keys, web pages of other origins, and the admin routes.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "server/route.h"

namespace warploom {

struct AccessPolicy {
  std::vector<std::string> api_keys;         // None is empty. Without any, no key is asked for.
  std::vector<std::string> allowed_origins;  // "*" allows all.
  bool enable_admin = false;
};

// Which key the request gives, as "Authorization: Bearer" or "x-api-key".
std::optional<size_t> find_api_key(const AccessPolicy& policy, const HttpRequest& request);

// Throws a 403 for a web page that may not call `route`. One that may gets its CORS headers.
void check_origin(const AccessPolicy& policy, const Route& route, Exchange& exchange);

// Throws a 401 without the key that `route` needs, or a 403 if it is switched off.
void check_access(const AccessPolicy& policy, const Route& route, const HttpRequest& request);

// The method that a browser asks about before a request from another origin, or else nothing.
std::string_view preflight_method(const HttpRequest& request);
void answer_preflight(Exchange& exchange);

}  // namespace warploom

#include "server/access.h"

#include <algorithm>

#include "server/http_syntax.h"

namespace warploom {
namespace {

// The time depends on the length of `given`, and not on how much of it is right.
bool is_key(std::string_view given, std::string_view key) {
  volatile size_t difference = given.size() ^ key.size();
  for (size_t i = 0; i < given.size(); ++i) {
    difference = difference | static_cast<unsigned char>(given[i] ^ key[i % key.size()]);
  }
  return difference == 0;
}

std::string_view bearer_token(std::string_view authorization) {
  constexpr std::string_view kScheme = "bearer ";
  if (lower_case(authorization.substr(0, kScheme.size())) != kScheme) return {};
  const size_t start = authorization.find_first_not_of(' ', kScheme.size());
  return authorization.substr(std::min(start, authorization.size()));
}

// Behind a proxy that rewrites Host, only the browser's own word shows it.
bool is_own_page(const HttpRequest& request, const std::string& origin) {
  return request.header("sec-fetch-site") == "same-origin" ||
         origin.ends_with("://" + lower_case(request.header("host")));
}

}  // namespace

std::optional<size_t> find_api_key(const AccessPolicy& policy, const HttpRequest& request) {
  std::optional<size_t> found;
  for (const auto given :
       {request.header("x-api-key"), bearer_token(request.header("authorization"))}) {
    for (size_t i = 0; i < policy.api_keys.size(); ++i) {
      if (is_key(given, policy.api_keys[i])) found = i;
    }
  }
  return found;
}

void check_origin(const AccessPolicy& policy, const Route& route, Exchange& exchange) {
  const HttpRequest& request = exchange.request();
  const std::string origin = lower_case(request.header("origin"));
  // By DNS rebinding, any page can pass for one of ours. But a browser names the origin in every
  // request other than GET, and no admin route is a GET, so this keeps all pages out.
  if (route.access == Access::kAdmin &&
      (!origin.empty() || !request.header("sec-fetch-site").empty())) {
    throw HttpError(403, "", "{} does not answer web pages", route.path);
  }
  if (origin.empty() || is_own_page(request, origin)) return;
  if (std::ranges::none_of(policy.allowed_origins, [&](const std::string& allowed) {
        return allowed == "*" || lower_case(allowed) == origin;
      })) {
    throw HttpError(403, "", "pages of {:.200} may not call this server; see --allowed-origins",
                    origin);
  }
  exchange.add_header("Access-Control-Allow-Origin", request.header("origin"));
  exchange.add_header("Access-Control-Expose-Headers", "*");
  exchange.add_header("Vary", "Origin");
}

void check_access(const AccessPolicy& policy, const Route& route, const HttpRequest& request) {
  if (route.access != Access::kOpen && !policy.api_keys.empty() && !request.api_key) {
    throw HttpError(401, "",
                    "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or "
                    "'x-api-key: KEY'");
  }
  if (route.access == Access::kAdmin && !policy.enable_admin) {
    throw HttpError(403, "", "{} is off; start the server with --enable-admin", route.path);
  }
}

std::string_view preflight_method(const HttpRequest& request) {
  return request.method == "OPTIONS" ? request.header("access-control-request-method") : "";
}

void answer_preflight(Exchange& exchange) {
  const HttpRequest& request = exchange.request();
  exchange.add_header("Access-Control-Allow-Methods", preflight_method(request));
  // By name, as "*" does not cover Authorization.
  exchange.add_header("Access-Control-Allow-Headers",
                      request.header("access-control-request-headers"));
  exchange.add_header("Access-Control-Allow-Private-Network", "true");
  exchange.add_header("Access-Control-Max-Age", "600");
  exchange.respond_with(200, "text/plain", "");
}

}  // namespace warploom

#include "server/all_routes.h"

#include <algorithm>
#include <iterator>

#include "server/anthropic/routes.h"
#include "server/json.h"
#include "server/nitro/routes.h"
#include "server/openai/routes.h"
#include "server/tgi/routes.h"
#include "server/upkeep_routes.h"
#include "server/web/routes.h"

namespace warploom {
namespace {

// TGI's shape, with the cause. No other peer's clients read the body.
ErrorAnswer health_error(const HttpError& error) {
  return {error.status(),
          fmt::format(R"({{"error":"unhealthy","error_type":"healthcheck","message":{}}})",
                      to_json_string(error.what()))};
}

std::vector<Route> operation_routes(Service& service) {
  const auto health = [&service](const std::shared_ptr<Exchange>& exchange) {
    service.check_health();
    exchange->respond(R"({"status":"ok"})");
  };
  const auto metrics = [&service](const std::shared_ptr<Exchange>& exchange) {
    exchange->respond_with(200, "text/plain; version=0.0.4; charset=utf-8", service.metrics());
  };
  std::vector<Route> routes = {{"GET", "/health", health},
                               {"GET", "/ping", health},
                               {"GET", "/", health},
                               {"GET", "/metrics", metrics}};
  for (Route& route : routes) {
    route.error_shape = health_error;
    route.instant = true;
    route.access = Access::kOpen;
  }
  return routes;
}

}  // namespace

std::vector<Route> all_routes(Service& service, const ModelSource& defaults,
                              const std::function<void()>& stop) {
  std::vector<Route> routes = openai::routes(service);
  nitro::adapt_chat(routes, service);
  const auto add = [&routes](std::vector<Route> more) {
    std::ranges::move(more, std::back_inserter(routes));
  };
  add(anthropic::routes(service));
  add(tgi::routes(service));
  add(nitro::routes(service, defaults, stop));
  add(web::routes(routes.front().error_shape));
  add(upkeep_routes(service, routes.front().error_shape));
  add(operation_routes(service));
  return routes;
}

}  // namespace warploom

#include "server/router.h"

#include <algorithm>

#include "server/json.h"
#include "server/service.h"

namespace warploom {
namespace {

bool has_path(const Route& route, std::string_view path) {
  const std::string_view pattern = route.path;
  if (pattern.ends_with('*')) return path.starts_with(pattern.substr(0, pattern.size() - 1));
  return path == pattern;
}

}  // namespace

Router::Router(std::vector<Route> routes, AccessPolicy policy, Service& service)
    : routes_(std::move(routes)),
      unknown_{.error_shape = routes_.at(0).error_shape},
      policy_(std::move(policy)),
      service_(service) {
  for (const Route& route : routes_) {
    if (route.access == Access::kAdmin && route.method == "GET") {
      throw Error("{} cannot be a GET, which any web page can send unnoticed", route.path);
    }
  }
}

std::shared_ptr<HttpExchange> Router::dispatch(ParsedRequest parsed,
                                               std::unique_ptr<Channel> channel) const {
  parsed.request.api_key = find_api_key(policy_, parsed.request);
  const Route* route = find(parsed.request);
  const auto same_path = std::ranges::find(routes_, parsed.request.path, &Route::path);
  const Route& other = same_path != routes_.end() ? *same_path : unknown_;
  const Route& nearest = route != nullptr ? *route : other;
  auto exchange = std::make_shared<HttpExchange>(std::move(parsed.request), parsed.framing,
                                                 std::move(channel), service_, nearest);
  exchange->guard([&] {
    check_origin(policy_, nearest, *exchange);
    if (parsed.refusal) throw HttpError(*parsed.refusal);
    if (!preflight_method(exchange->request()).empty()) return answer_preflight(*exchange);
    if (route == nullptr) refuse_unknown(*exchange);
    check_access(policy_, *route, exchange->request());
    if (route->instant) return route->handle(exchange);
    if (route->generates) service_.check_room();
    if (route->access == Access::kAdmin) {
      return exchange->post_to(Threads::kAdmin, [this, route, exchange] { run(*route, exchange); });
    }
    waiting_.enter(exchange->request().body.size());
    exchange->post_to(Threads::kRequest, [this, route, exchange] {
      waiting_.leave(exchange->request().body.size());
      run(*route, exchange);
    });
  });
  return exchange;
}

// A body's keys are looked at later, as parsing it would hold up the network thread.
const Route* Router::find(const HttpRequest& request) const {
  const Route* found = nullptr;
  for (const Route& route : routes_) {
    if (route.method != request.method || !has_path(route, request.path)) continue;
    if (route.if_accepts.empty()) {
      if (found == nullptr || !found->if_body_has.empty()) found = &route;
    } else if (request.header("accept").find(route.if_accepts) != std::string_view::npos) {
      return &route;
    }
  }
  return found;
}

const Route& Router::choose_by_body(const Route& route, const HttpRequest& request) const {
  for (const Route& other : routes_) {
    if (other.if_body_has.empty() || other.method != route.method || other.path != route.path) {
      continue;
    }
    if (body_has(request.body, other.if_body_has)) return other;
  }
  return route;  // NOLINT(bugprone-return-const-ref-from-parameter): it is one of routes_.
}

void Router::refuse_unknown(Exchange& exchange) const {
  const HttpRequest& request = exchange.request();
  for (const Route& route : routes_) {
    if (!has_path(route, request.path)) continue;
    exchange.add_header("Allow", route.method);
    throw HttpError(405, "", "{} takes {}, not {:.20}", route.path, route.method, request.method);
  }
  throw HttpError(404, "", "{:.200} is not a route; OpenAI's begin with /v1/", request.path);
}

void Router::run(const Route& route, const std::shared_ptr<HttpExchange>& exchange) const {
  if (exchange->ended()) return;
  const Route& chosen = choose_by_body(route, exchange->request());
  exchange->reroute(chosen);
  if (chosen.generates) service_.check_room();  // The queue may have filled meanwhile.
  chosen.handle(exchange);
}

}  // namespace warploom

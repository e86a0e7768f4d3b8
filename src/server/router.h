#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "server/access.h"
#include "server/http_exchange.h"
#include "server/waiting_room.h"

namespace warploom {

// Takes each request to its route, on the right thread, or refuses it.
class Router {
 public:
  // Unknown paths get the first route's error shape. The router outlives its exchanges.
  Router(std::vector<Route> routes, AccessPolicy policy, Service& service);

  // Never blocks.
  std::shared_ptr<HttpExchange> dispatch(ParsedRequest parsed,
                                         std::unique_ptr<Channel> channel) const;

 private:
  const Route* find(const HttpRequest& request) const;
  const Route& choose_by_body(const Route& route, const HttpRequest& request) const;
  [[noreturn]] void refuse_unknown(Exchange& exchange) const;
  void run(const Route& route, const std::shared_ptr<HttpExchange>& exchange) const;

  std::vector<Route> routes_;
  Route unknown_;
  AccessPolicy policy_;
  Service& service_;
  mutable WaitingRoom waiting_{service_};
};

}  // namespace warploom

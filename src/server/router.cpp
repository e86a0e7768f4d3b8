#include "server/router.h"

#include <algorithm>

#include "base/log.h"

namespace warploom {
namespace {

Route refusal(const Route& like, const HttpError& error) {
  return {.handle = [error](const auto&) { throw HttpError(error); },
          .error_shape = like.error_shape,
          .instant = true};
}

}  // namespace

Route find_route(std::span<const Route> routes, std::string_view method, std::string_view target) {
  const std::string_view path = target.substr(0, target.find('?'));
  if (method == "HEAD") method = "GET";
  for (const Route& route : routes) {
    if (route.path == path && route.method == method) return route;
  }
  const auto other = std::ranges::find(routes, path, &Route::path);
  if (other != routes.end()) {
    return refusal(*other, HttpError(405, "", "{} takes {}, not {}", path, other->method, method));
  }
  std::string known;
  for (const Route& route : routes) known += " " + route.path;
  return refusal(routes.front(), HttpError(404, "", "{} is not one of the routes:{}", path, known));
}

HttpError to_http_error(const std::exception& error) {
  if (const auto* http = dynamic_cast<const HttpError*>(&error)) return *http;
  if (const auto* field = dynamic_cast<const FieldError*>(&error)) {
    return {400, field->field(), "{}", error.what()};
  }
  if (dynamic_cast<const InputError*>(&error) != nullptr) return {400, "", "{}", error.what()};
  log(LogLevel::kError, "a request failed: {}", error.what());
  return {500, "", "{}", error.what()};
}

}  // namespace warploom

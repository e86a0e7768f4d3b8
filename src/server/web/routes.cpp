#include "server/web/routes.h"

#include "server/web/files.h"

namespace warploom::web {
namespace {

// Only our own files load, and no script can turn a string into markup or code.
constexpr std::string_view kContentSecurityPolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'";

std::string_view content_type(std::string_view name) {
  if (name.ends_with(".html")) return "text/html; charset=utf-8";
  if (name.ends_with(".css")) return "text/css; charset=utf-8";
  if (name.ends_with(".js")) return "text/javascript; charset=utf-8";
  return "image/svg+xml";
}

void send(const File& file, Exchange& exchange) {
  exchange.add_header("Content-Security-Policy", kContentSecurityPolicy);
  exchange.add_header("X-Content-Type-Options", "nosniff");
  // "/" is also a health check, which no cache may answer with the page.
  exchange.add_header("Cache-Control", "no-store");
  exchange.respond_with(200, content_type(file.name), file.text);
}

}  // namespace

std::vector<Route> routes(ErrorShape error_shape) {
  std::vector<Route> routes;
  for (const File& file : files()) {
    const bool is_index = file.name == "index.html";
    routes.push_back({.method = "GET",
                      .path = is_index ? "/" : "/page/" + std::string(file.name),
                      .handle = [file](const auto& exchange) { send(file, *exchange); },
                      .error_shape = error_shape,
                      .instant = true,
                      .access = Access::kOpen,
                      .if_accepts = is_index ? "text/html" : ""});
  }
  return routes;
}

}  // namespace warploom::web

#include "server/route.h"

#include "base/log.h"

namespace warploom {

HttpError to_http_error(const std::exception& error) {
  if (const auto* http = dynamic_cast<const HttpError*>(&error)) return *http;
  if (const auto* field = dynamic_cast<const FieldError*>(&error)) {
    return {400, field->field(), "{}", error.what()};
  }
  if (dynamic_cast<const InputError*>(&error) != nullptr) return {400, "", "{}", error.what()};
  log(LogLevel::kError, "a request failed: {}", error.what());
  return {500, "", "{}", error.what()};
}

std::string_view HttpRequest::header(std::string_view lower_case_name) const {
  for (const auto& [name, value] : headers) {
    if (name == lower_case_name) return value;
  }
  return {};
}

}  // namespace warploom

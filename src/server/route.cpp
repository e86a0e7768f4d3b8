#include "server/route.h"

#include <charconv>
#include <ranges>

#include "base/log.h"
#include "base/reason.h"

namespace warploom {

HttpError to_http_error(const std::exception& error) {
  if (const auto* http = dynamic_cast<const HttpError*>(&error)) return *http;
  if (const auto* field = dynamic_cast<const FieldError*>(&error)) {
    return {400, field->field(), "{}", error.what()};
  }
  if (dynamic_cast<const InputError*>(&error) != nullptr) return {400, "", "{}", error.what()};
  if (dynamic_cast<const UnavailableError*>(&error) != nullptr || is_out_of_memory(error)) {
    return {503, "", "{}", reason_of(error)};
  }
  log(LogLevel::kError, "a request failed: {}", error.what());
  return {500, "", "{}", error.what()};
}

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    uint8_t byte = text[i];
    if (byte == '%' && i + 2 < text.size()) {
      std::from_chars(text.data() + i + 1, text.data() + i + 3, byte, 16);
      i += 2;
    }
    decoded += static_cast<char>(byte);
  }
  return decoded;
}

std::vector<std::string> HttpRequest::parameters(std::string_view name) const {
  std::vector<std::string> values;
  for (const auto pair : std::views::split(query, '&')) {
    const std::string_view text(pair.begin(), pair.end());
    if (text.starts_with(name) && text.substr(name.size()).starts_with('=')) {
      values.push_back(percent_decoded(text.substr(name.size() + 1)));
    }
  }
  return values;
}

std::string_view HttpRequest::header(std::string_view lower_case_name) const {
  for (const auto& [name, value] : headers) {
    if (name == lower_case_name) return value;
  }
  return {};
}

}  // namespace warploom

#include "text/json_text.h"

#include <nlohmann/json.hpp>
#include <vector>

#include "text/call_pattern.h"

namespace warploom {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMaxDepth = 64;
constexpr size_t kMaxObjectKeys = 2048;

bool is_within_limits(std::string_view text) {
  std::vector<size_t> keys;  // Of each open object or list.
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (c == '"') in_string = !in_string;
    if (in_string) continue;
    if (c == '{' || c == '[') keys.push_back(0);
    if (keys.empty()) continue;
    if (keys.size() > kMaxDepth || (c == ':' && ++keys.back() > kMaxObjectKeys)) return false;
    if (c == '}' || c == ']') keys.pop_back();
  }
  return true;
}

std::string type_of(std::string_view json) {
  switch (json.front()) {
    case '"':
      return "string";
    case '{':
      return "object";
    case '[':
      return "array";
    case 'n':
      return "null";
    case 't':
    case 'f':
      return "boolean";
    default:
      return "number";
  }
}

}  // namespace

Json parse_object(std::string_view text) {
  if (!is_within_limits(text)) return nullptr;
  Json value = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!value.is_object()) return nullptr;
  return value;
}

bool is_json(std::string_view text) { return Json::accept(text); }

std::string to_text(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string json_escaped(std::string_view text) {
  const std::string quoted = to_text(text);
  return quoted.substr(1, quoted.size() - 2);
}

// Templates print values as Python does, so models have seen its spellings.
std::string value_as_json(std::string_view value, const std::set<std::string>& types) {
  std::string_view json = trimmed(value);
  if (json == "True") json = "true";
  if (json == "False") json = "false";
  if (json == "None") json = "null";
  if (is_json(json)) {
    const std::string type = type_of(json);
    if (!types.contains("string") || (type != "string" && types.contains(type))) {
      return std::string(json);
    }
  }
  return '"' + json_escaped(value) + '"';
}

}  // namespace warploom

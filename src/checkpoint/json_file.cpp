#include "checkpoint/json_file.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <vector>

#include "base/error.h"
#include "base/excerpt.h"
#include "checkpoint/model_file.h"

namespace warploom {
namespace {

constexpr size_t kMaxBytes = 100'000'000;  // The safetensors format's own limit for a header.
constexpr size_t kMaxValues = 2'000'000;
constexpr size_t kMaxDepth = 64;
constexpr size_t kMaxOrderedKeys = 30'000;

// The length of the string that opens `text`, with its quotes.
size_t string_length(std::string_view text) {
  size_t end = 1;
  while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
  return std::min(end + 1, text.size());
}

// Respells Python's bare floats and enforces the limits. Syntax is left to the parser.
std::string standard_json(std::string_view text, const std::string& origin, size_t max_keys) {
  constexpr std::array<std::string_view, 3> kBareFloats = {"NaN", "Infinity", "-Infinity"};
  const auto limit = [&](size_t count, size_t most, const char* what) {
    if (count <= most) return;
    throw InputError("{} has more than {} {}; check that it is the right file", origin, most, what);
  };
  limit(text.size(), kMaxBytes, "bytes");

  std::string standard;
  std::vector<size_t> keys;  // So far, of each open object or array.
  size_t values = 0;
  while (!text.empty()) {
    const char c = text.front();
    if (c == '{' || c == '[') keys.push_back(0);
    if ((c == '}' || c == ']') && !keys.empty()) keys.pop_back();
    if (c == ':' && !keys.empty()) limit(++keys.back(), max_keys, "keys in one object");
    limit(keys.size(), kMaxDepth, "levels of nesting");

    const auto* bare = std::ranges::find_if(
        kBareFloats, [&](std::string_view word) { return c == word[0] && text.starts_with(word); });
    const bool is_bare = bare != kBareFloats.end();
    if (is_bare || c == ',' || c == '{' || c == '[') limit(++values, kMaxValues, "values");
    if (is_bare) {
      standard += fmt::format(R"({{"__float__":"{}"}})", *bare);
      text.remove_prefix(bare->size());
    } else {
      const size_t length = c == '"' ? string_length(text) : 1;
      standard += text.substr(0, length);
      text.remove_prefix(length);
    }
  }
  return standard;
}

template <typename Json>
Json parse_object(std::string_view text, const std::string& origin, size_t max_keys) {
  Json json;
  try {
    json = Json::parse(standard_json(text, origin, max_keys));
  } catch (const typename Json::exception& error) {
    const std::string_view reason = error.what();  // "[json.exception.name] reason"
    throw InputError("{} is not valid UTF-8 JSON ({}); correct it or download it again", origin,
                     excerpt(reason.substr(reason.find(' ') + 1)));
  }
  if (!json.is_object()) {
    throw InputError("{} holds a JSON {} instead of an object; correct it or download it again",
                     origin, json.type_name());
  }
  return json;
}

template <typename Json>
Json read_object(const std::filesystem::path& path, size_t max_keys) {
  return parse_object<Json>(ModelText(path).view(), path.string(), max_keys);
}

}  // namespace

nlohmann::ordered_json read_json_file(const std::filesystem::path& path) {
  return read_object<nlohmann::ordered_json>(path, kMaxOrderedKeys);
}

nlohmann::json read_sorted_json_file(const std::filesystem::path& path) {
  return read_object<nlohmann::json>(path, kMaxValues);
}

nlohmann::json parse_sorted_json(std::string_view text, const std::string& origin) {
  return parse_object<nlohmann::json>(text, origin, kMaxValues);
}

}  // namespace warploom

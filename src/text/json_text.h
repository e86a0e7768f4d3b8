// JSON that reaches us as text: a tool's schema, or arguments that a client or a model wrote.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <set>
#include <string>
#include <string_view>

namespace warploom {

// Null unless `text` is a JSON object of at most 64 levels, with at most 2,048 keys in each object.
// Within those limits, a value is quick to read and safe to copy.
nlohmann::ordered_json parse_object(std::string_view text);

bool is_json(std::string_view text);

// One line. Bytes that are not UTF-8 become U+FFFD.
std::string to_text(const nlohmann::ordered_json& value);

// What stands between the quotes of a JSON string.
std::string json_escaped(std::string_view text);

// A value that a model wrote without quotes, where the JSON `types` are allowed; none stands for
// any.
std::string value_as_json(std::string_view value, const std::set<std::string>& types);

}  // namespace warploom

// What parsing and grammars need from a tool's JSON schema. Both functions throw FieldError for a
// schema that is not a JSON object.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "text/chat.h"

namespace warploom {

// The schema that a forced call obeys: an object, and one that lists its properties has no others
// unless it says so.
std::string arguments_schema(const Tool& tool);

struct ToolParameter {
  std::string name;
  bool required = false;
  std::set<std::string> types;       // With "number" for "integer". None stands for any.
  std::vector<std::string> choices;  // If these are all its values; strings are without quotes.
  uint64_t min_length = 0;
  std::optional<uint64_t> max_length;
  std::string schema;
};

struct ToolParameters {
  std::vector<ToolParameter> list;
  std::string definitions;  // The members that a `$ref` may point into, each with a comma after it.
};

// For formats that write each parameter apart.
ToolParameters tool_parameters(const Tool& tool);

}  // namespace warploom

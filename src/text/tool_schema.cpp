#include "text/tool_schema.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/json_text.h"

namespace warploom {
namespace {

using Json = nlohmann::ordered_json;

Json read_schema(const Tool& tool) {
  if (tool.parameters.empty()) return Json::object();
  Json schema = parse_object(tool.parameters);
  if (schema.is_null()) {
    throw FieldError("tools", "the parameters of the tool {} must be a JSON schema, as an object",
                     tool.name);
  }
  return schema;
}

// Null if there is none. A schema may hold anything anywhere: the grammar's compiler judges it.
const Json& member(const Json& value, const std::string& key) {
  static const Json kNone;
  const auto found = value.find(key);
  return found == value.end() ? kNone : *found;
}

const Json& referenced(const Json& schema, const Json& root) {
  const Json& reference = member(schema, "$ref");
  const std::string path = reference.is_string() ? reference.get<std::string>() : "";
  const char* table = path.starts_with("#/$defs/") ? "$defs" : "definitions";
  return member(member(root, table), path.substr(path.rfind('/') + 1));
}

// Gathers what the schema and all its alternatives allow.
void read_values(const Json& start, const Json& root, ToolParameter& parameter) {
  bool listed = true;
  const auto add_choice = [&](const Json& value) {
    parameter.types.insert(value.type_name());
    parameter.choices.push_back(value.is_string() ? value.get<std::string>() : value.dump());
  };
  std::set<const Json*> seen;
  for (std::vector<const Json*> todo{&start}; !todo.empty();) {
    const Json& schema = *todo.back();
    todo.pop_back();
    if (!schema.is_object() || !seen.insert(&schema).second) continue;
    todo.push_back(&referenced(schema, root));
    for (const char* key : {"anyOf", "oneOf", "allOf"}) {
      for (const Json& alternative : member(schema, key)) todo.push_back(&alternative);
    }
    if (const Json& least = member(schema, "minLength"); least.is_number_unsigned()) {
      parameter.min_length = least.get<uint64_t>();
    }
    if (const Json& most = member(schema, "maxLength"); most.is_number_unsigned()) {
      parameter.max_length = most.get<uint64_t>();
    }
    if (schema.contains("const")) add_choice(schema["const"]);
    for (const Json& value : member(schema, "enum")) add_choice(value);
    if (schema.contains("const") || schema.contains("enum")) continue;
    for (const Json& type : member(schema, "type")) {  // A lone value iterates as itself.
      if (type == "null") {
        add_choice(nullptr);
      } else if (type.is_string()) {
        parameter.types.insert(type == "integer" ? "number" : type.get<std::string>());
        listed = false;
      }
    }
  }
  if (!listed) parameter.choices.clear();
}

}  // namespace

std::string arguments_schema(const Tool& tool) {
  Json schema = read_schema(tool);
  const auto has = [&](const char* key) { return schema.contains(key); };
  const auto is_listed = [&](const Json& name) {
    return name.is_string() && member(schema, "properties").contains(name.get<std::string>());
  };
  const Json& required = member(schema, "required");
  if (std::ranges::none_of(std::array{"additionalProperties", "patternProperties", "minProperties",
                                      "$ref", "allOf", "anyOf", "oneOf"},
                           has) &&
      std::all_of(required.begin(), required.end(), is_listed)) {
    schema["additionalProperties"] = false;
  }
  schema["type"] = "object";
  return schema.dump();
}

ToolParameters tool_parameters(const Tool& tool) {
  const Json root = read_schema(tool);
  ToolParameters parameters;
  for (const char* table : {"$defs", "definitions"}) {
    if (!root.contains(table)) continue;
    parameters.definitions += fmt::format("\"{}\":{},", table, root[table].dump());
  }
  const Json& schema = root.contains("properties") ? root : referenced(root, root);
  std::set<std::string> required;
  for (const Json& name : member(schema, "required")) {
    if (name.is_string()) required.insert(name.get<std::string>());
  }
  const Json& properties = member(schema, "properties");
  if (!properties.is_object()) return parameters;
  for (const auto& [name, property] : properties.items()) {
    parameters.list.push_back(
        {.name = name, .required = required.contains(name), .schema = property.dump()});
    read_values(property, root, parameters.list.back());
  }
  return parameters;
}

}  // namespace warploom

#include "text/gemma_grammar.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "base/error.h"
#include "text/call_pattern.h"
#include "text/reply_formats.h"
#include "text/tool_schema.h"

namespace warploom {
namespace {

using Json = nlohmann::json;  // Sorted, so equal schemas have equal texts.
using Strings = std::vector<std::string>;

constexpr int kMaxMergeDepth = 32;
constexpr size_t kMaxBytesVisited = 8 * kMaxGrammarBytes;

constexpr auto kOfNumbers = std::to_array<std::string_view>(
    {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"});
constexpr auto kEnforced = std::to_array<std::string_view>(
    {"$ref", "allOf", "anyOf", "oneOf", "type", "enum", "const", "minLength", "maxLength", "items",
     "prefixItems", "minItems", "maxItems", "properties", "required", "additionalProperties"});
constexpr auto kRefused = std::to_array<std::string_view>(
    {"not", "if", "contains", "uniqueItems", "unevaluatedItems", "patternProperties",
     "propertyNames", "minProperties", "maxProperties", "dependencies", "dependentRequired",
     "dependentSchemas", "unevaluatedProperties"});

bool is_among(std::span<const std::string_view> keywords, std::string_view key) {
  return std::ranges::find(keywords, key) != keywords.end();
}

// Only the keywords that limit a value.
Json essence(const Json& schema) {
  Json kept = Json::object();
  if (schema == true) return kept;
  if (!schema.is_object()) throw InputError("no value fits {:.100}", schema.dump());
  for (const auto& [key, value] : schema.items()) {
    if (is_among(kRefused, key) && !(key == "uniqueItems" && value == false)) {
      throw InputError("this model's calls cannot be held to {}; leave it out, or use auto", key);
    }
    if (is_among(kEnforced, key) || is_among(kOfNumbers, key)) kept[key] = value;
  }
  return kept;
}

Json take(Json& schema, const char* key) {
  Json value = std::move(schema[key]);
  schema.erase(key);
  return value;
}

Json both(const Json& first, const Json& second) {
  return {{"allOf", Json::array({first, second})}};
}

void merge(const Json& part, Json& whole) {
  for (const auto& [key, value] : part.items()) {
    const auto own = whole.find(key);
    if (own == whole.end()) {
      whole[key] = value;
    } else if (key == "required") {
      for (const Json& name : value) own->push_back(name);
    } else if (key == "properties") {
      for (const auto& [name, property] : value.items()) {
        (*own)[name] = own->contains(name) ? both(own->at(name), property) : property;
      }
    } else if (*own != value) {
      throw InputError("schemas that apply together differ in {}; write them as one", key);
    }
  }
}

std::optional<uint64_t> count_in(const Json& schema, const char* key) {
  const auto found = schema.find(key);
  if (found == schema.end()) return std::nullopt;
  if (!found->is_number_unsigned()) throw InputError("{} must be a count", key);
  return found->get<uint64_t>();
}

// In the order of Jinja's `dictsort`, in which the model sees keys and writes them.
Strings sorted_keys(const Json& object) {
  Strings keys;
  for (const auto& member : object.items()) keys.push_back(member.key());
  const auto lower = [](unsigned char c) { return std::tolower(c); };
  std::ranges::stable_sort(keys, [&](const std::string& a, const std::string& b) {
    return std::ranges::lexicographical_compare(a, b, {}, lower, lower);
  });
  return keys;
}

std::string string_text(std::string_view text) {
  return fmt::format("{0}{1}{0}", kGemmaQuote, text);
}

// With its colon. Quoted only if it could not be read back otherwise.
std::string key_text(const std::string& key) {
  const bool bare = !key.empty() && trimmed(key) == key && key.find_first_of("{[],\"") != 0 &&
                    key.find_first_of(":<}") == std::string::npos;
  return (bare ? key : string_text(key)) + ':';
}

std::string value_text(const Json& value) {
  if (value.is_string()) return string_text(value.get<std::string>());
  if (!value.is_structured()) return value.dump();
  Strings parts;
  if (value.is_array()) {
    for (const Json& item : value) parts.push_back(value_text(item));
    return fmt::format("[{}]", fmt::join(parts, ","));
  }
  for (const std::string& key : sorted_keys(value)) {
    parts.push_back(key_text(key) + value_text(value[key]));
  }
  return fmt::format("{{{}}}", fmt::join(parts, ","));
}

std::string either(const Strings& alternatives) {
  if (alternatives.empty()) throw InputError("a list of types or alternatives is empty");
  return fmt::format("{}", fmt::join(alternatives, " | "));
}

// Each distinct schema gets one rule, named before it is written, so schemas may be recursive.
class SchemaWriter {
 public:
  SchemaWriter(Json root, LarkRules& lark) : root_(std::move(root)), lark_(lark) {}

  std::string write() {
    std::string start = rule_for(root_);
    while (!unwritten_.empty()) {
      const auto [name, schema] = std::move(unwritten_.back());
      unwritten_.pop_back();
      lark_.define(name, body(flattened(schema, 0)));
    }
    return start;
  }

 private:
  // References can make a small schema stand for a huge one.
  std::string visit(const Json& schema) {
    std::string text = schema.dump();
    bytes_visited_ += text.size();
    if (bytes_visited_ > kMaxBytesVisited) throw InputError("it is too large; use a smaller one");
    return text;
  }

  std::string rule_for(const Json& given) {
    Json schema = essence(given);
    const auto [known, is_new] = names_.try_emplace(visit(schema));
    if (is_new) {
      known->second = lark_.new_rule_name();
      unwritten_.emplace_back(known->second, std::move(schema));
    }
    return known->second;
  }

  // With `$ref` and `allOf` merged into it.
  Json flattened(const Json& given, int depth) {
    if (depth > kMaxMergeDepth) throw InputError("$ref and allOf nest too deeply, or in a circle");
    visit(given);
    Json schema = essence(given);
    const Json reference = take(schema, "$ref");
    const auto add = [&](const Json& part) {
      const Json flat = flattened(part, depth + 1);
      visit(flat);
      merge(flat, schema);
    };
    for (const Json& part : take(schema, "allOf")) add(part);
    if (reference.is_null()) return schema;
    const std::string path = reference.get<std::string>();
    if (!path.starts_with('#') || !root_.contains(Json::json_pointer(path.substr(1)))) {
      throw InputError("the $ref {:.100} points to nothing in it", path);
    }
    add(root_.at(Json::json_pointer(path.substr(1))));
    return schema;
  }

  std::string body(Json schema) {
    Strings all;
    if (schema.contains("anyOf") || schema.contains("oneOf")) {
      for (const Json& option : take(schema, schema.contains("anyOf") ? "anyOf" : "oneOf")) {
        all.push_back(rule_for(schema.empty() ? option : both(schema, option)));
      }
    } else if (schema.contains("const")) {
      all.push_back(spell(value_text(schema["const"])));
    } else if (schema.contains("enum")) {
      for (const Json& value : schema["enum"]) all.push_back(spell(value_text(value)));
    } else {
      const Json any = {"string", "number", "boolean", "null", "array", "object"};
      for (const Json& type : schema.value("type", any)) {  // A lone value iterates as itself.
        all.push_back(of_type(type, schema));
      }
    }
    return either(all);
  }

  std::string of_type(const Json& type, const Json& schema) {
    if (type == "string") return string(schema);
    if (type == "array") return array(schema);
    if (type == "object") return object(schema);
    if (type == "boolean") return R"("true" | "false")";
    if (type == "null") return R"("null")";
    if (type != "number" && type != "integer") throw InputError("{:.100} is no type", type.dump());
    Json number = {{"type", type}};
    for (const auto& [key, value] : schema.items()) {
      if (is_among(kOfNumbers, key)) number[key] = value;
    }
    return lark_.rule(lark_json(number.dump()));
  }

  std::string string(const Json& schema) {
    const uint64_t least = count_in(schema, "minLength").value_or(0);
    const std::string text = lark_.text_without(kGemmaQuote, least, count_in(schema, "maxLength"));
    const std::string whole = fmt::format("{0} {1} {0}", spell(kGemmaQuote), text);
    return lark_.special_token(kGemmaQuote) ? whole : lark_.terminal(whole);
  }

  // It has all of `prefixItems` that fit.
  std::string array(const Json& schema) {
    const Json items = schema.value("items", Json(true));
    const Json prefix = schema.value("prefixItems", Json::array());
    const uint64_t least = count_in(schema, "minItems").value_or(0);
    uint64_t most = count_in(schema, "maxItems").value_or(UINT64_MAX);
    if (items == false) most = std::min<uint64_t>(most, prefix.size());
    if (least > most) throw InputError("minItems is more than the items that are allowed");
    if (most == 0) return R"("[" "]")";

    Strings first;
    for (size_t i = 0; i < prefix.size() && i < most; ++i) first.push_back(rule_for(prefix.at(i)));
    if (first.empty()) first.push_back(rule_for(items));
    std::string all = fmt::format("{}", fmt::join(first, R"( "," )"));
    if (most > first.size()) {
      all += fmt::format(R"( ("," {}){{{},{}}})", rule_for(items),
                         least - std::min<uint64_t>(least, first.size()),
                         most == UINT64_MAX ? "" : std::to_string(most - first.size()));
    }
    return fmt::format(R"("[" ({}){} "]")", all, least == 0 ? "?" : "");
  }

  std::string object(const Json& schema) {
    const Json others = schema.value("additionalProperties", Json(true));
    const auto required = schema.value("required", std::set<std::string>());
    Json properties = schema.value("properties", Json::object());
    for (const std::string& name : required) properties.emplace(name, others);
    const Strings keys = sorted_keys(properties);

    // From the last key back: the members from there on, without and with a comma before them.
    std::string first = R"("")";
    std::string later = first;
    if (others != false) {
      const std::string member = other_key(keys) + " " + rule_for(others);
      later = lark_.rule(fmt::format(R"(("," {})*)", member));
      first = lark_.rule(fmt::format("({} {})?", member, later));
    }
    for (auto key = keys.rbegin(); key != keys.rend(); ++key) {
      const bool optional = !required.contains(*key);
      if (optional && properties.at(*key) == false) continue;
      const std::string member = spell(key_text(*key)) + " " + rule_for(properties.at(*key));
      first = lark_.rule(optional ? fmt::format("{} {} | {}", member, later, first)
                                  : fmt::format("{} {}", member, later));
      later = lark_.rule(fmt::format(R"(("," {}){} {})", member, optional ? "?" : "", later));
    }
    return fmt::format(R"("{{" {} "}}")", first);
  }

  std::string other_key(const Strings& listed) {
    const std::string any = R"(/[^\s:<{}\[\],"]([^\r\n:<}]*[^\s:<}])?:/)";
    if (listed.empty()) return lark_.terminal(any);
    Strings literals;
    for (const std::string& key : listed) literals.push_back(lark_literal(key + ':'));
    return lark_.terminal(fmt::format("{} & ~({})", any, either(literals)));
  }

  std::string spell(std::string_view text) const { return lark_.spell(text, {kGemmaQuote}); }

  Json root_;
  LarkRules& lark_;
  std::map<std::string, std::string> names_;  // Of rules, by their schemas' texts.
  std::vector<std::pair<std::string, Json>> unwritten_;
  size_t bytes_visited_ = 0;
};

}  // namespace

std::string gemma_arguments_rule(const Tool& tool, LarkRules& lark) {
  const std::string schema = arguments_schema(tool);
  try {
    return SchemaWriter(Json::parse(schema), lark).write();
  } catch (const InputError& error) {
    throw InputError("the schema of {} cannot be enforced: {}", tool.name, error.what());
  } catch (const Json::exception& error) {
    throw InputError("a keyword in the schema of {} has the wrong form: {:.300}", tool.name,
                     error.what());
  }
}

}  // namespace warploom

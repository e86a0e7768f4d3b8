#include "server/openai/output_format.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <vector>

#include "base/error.h"
#include "server/generation.h"

namespace warploom::openai {
namespace {

constexpr size_t kMaxStructures = 1024;

Grammar read_regex(const Field& regex) { return {Grammar::Kind::kRegex, regex.string()}; }

Grammar read_ebnf(const Field& grammar) { return {Grammar::Kind::kEbnf, grammar.string()}; }

std::vector<std::string> read_strings(const Field& list) {
  if (list.size() == 0) list.refuse("a list of at least one string");
  return list.strings();
}

Grammar read_choice(const Field& options) { return Grammar::choice(read_strings(options)); }

// Free text, in which each trigger must go on as one of the structures that begin with it.
Grammar read_structures(const Field& tag) {
  const Field structures = tag["structures"];
  if (structures.size() == 0 || structures.size() > kMaxStructures) {
    structures.refuse(fmt::format("a list of 1 to {} of begin, schema and end", kMaxStructures));
  }
  const std::vector<std::string> triggers = read_strings(tag["triggers"]);
  if (triggers.size() > kMaxStructures || std::ranges::count(triggers, "") > 0) {
    tag["triggers"].refuse(fmt::format("at most {} strings, none empty", kMaxStructures));
  }
  std::string lark = "start: structure* TEXT\nTEXT: /(.|\\n)*/\n";
  for (size_t i = 0; i < triggers.size(); ++i) {
    lark += fmt::format("trigger_{}[lazy]: TEXT {}\n", i, lark_literal(triggers[i]));
  }
  for (size_t i = 0; i < structures.size(); ++i) {
    const Field structure = structures.item(i);
    const std::string& begin = structure["begin"].string();
    const auto trigger =
        std::ranges::find_if(triggers, [&](const std::string& t) { return begin.starts_with(t); });
    if (trigger == triggers.end()) structure["begin"].refuse("text that starts with a trigger");
    lark += fmt::format("{} trigger_{} {} {} {}\n", i == 0 ? "structure:" : "  |",
                        trigger - triggers.begin(), lark_literal(begin.substr(trigger->size())),
                        lark_json(read_schema(structure["schema"]).text),
                        lark_literal(structure["end"].string()));
  }
  return {Grammar::Kind::kLark, std::move(lark)};
}

Grammar read_structural_tag(const Field& tag) {
  try {
    return read_structures(tag.is_string() ? Field(*parse_body(tag.string())) : tag);
  } catch (const InputError& error) {
    throw FieldError(tag.name(), "{}: {}", tag.name(), error.what());
  }
}

// TGI puts the schema or the regex in `value`.
Grammar read_typed_format(const Field& format) {
  const std::string& type = format["type"].string();
  const auto source = [&](const char* key) { return format[format["value"] ? "value" : key]; };
  if (type == "json_object" || type == "json") {
    return source("schema") ? read_schema(source("schema")) : Grammar::json_object();
  }
  if (type == "json_schema") {
    return read_schema((format["schema"] ? format : source("json_schema"))["schema"]);
  }
  if (type == "regex") return read_regex(source("regex"));
  if (type == "structural_tag") return read_structural_tag(format);
  format["type"].refuse("text, json_object, json_schema, regex or structural_tag");
}

}  // namespace

std::optional<OutputFormat> read_output_format(const Field& body, const Field& format) {
  std::optional<OutputFormat> found;
  const auto take = [&](const Field& field, Grammar (*read)(const Field&)) {
    if (!field) return;
    if (found) {
      throw FieldError(field.name(), "{} and {} both constrain the reply; give only one",
                       found->field, field.name());
    }
    found = OutputFormat{read(field), field.name()};
  };
  if (format && format["type"].string() != "text") take(format, read_typed_format);
  const Field outputs = body["structured_outputs"];
  for (const auto& [kind, read] :
       {std::pair{"json", &read_schema}, std::pair{"regex", &read_regex},
        std::pair{"choice", &read_choice}, std::pair{"grammar", &read_ebnf}}) {
    take(outputs[kind], read);
    take(body[fmt::format("guided_{}", kind)], read);
  }
  take(outputs["structural_tag"], read_structural_tag);
  take(body["structural_tag"], read_structural_tag);
  if (outputs["json_object"].boolean(false)) {
    take(outputs["json_object"], [](const Field&) { return Grammar::json_object(); });
  }
  return found;
}

}  // namespace warploom::openai

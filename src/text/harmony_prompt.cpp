#include "text/harmony_prompt.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "base/error.h"
#include "text/json_text.h"

namespace warploom {
namespace {

using Json = nlohmann::ordered_json;

void add_paragraph(Json& text, const Json& more) {
  auto& joined = text.get_ref<std::string&>();
  const auto& added = more.get_ref<const std::string&>();
  if (!joined.empty() && !added.empty()) joined += "\n\n";
  joined += added;
}

// The template reads instructions only from the first message. Beside a call it takes either
// content or reasoning, and writes both as reasoning.
Json fitted_messages(Json messages) {
  Json fitted = Json::array();
  fitted.push_back({{"role", "system"}, {"content", ""}});
  for (Json& message : messages) {
    if (message["role"] == "system" || message["role"] == "developer") {
      fitted[0]["role"] = message["role"];
      add_paragraph(fitted[0]["content"], message["content"]);
      continue;
    }
    if (message.contains("tool_calls") && message.contains("thinking") &&
        message["content"].is_string()) {
      add_paragraph(message["thinking"], std::exchange(message["content"], ""));
    }
    fitted.push_back(std::move(message));
  }
  const bool has_instructions = !fitted[0]["content"].get_ref<const std::string&>().empty();
  if (!has_instructions && fitted.size() > 1) fitted.erase(0);
  return fitted;
}

// The template joins a description, and the default of a choice, to strings.
void fit_function(Json& function) {
  if (!function["description"].is_string()) function["description"] = "";
  const Json::json_pointer properties("/parameters/properties");
  if (!function.contains(properties)) return;
  for (Json& property : function[properties]) {
    const bool is_choice = property.contains("enum") || property.contains("oneOf");
    if (is_choice && property.contains("default") && !property["default"].is_string()) {
      property["default"] = to_text(property["default"]);
    }
  }
}

// The model knows low, medium and high.
void fit_effort(Json& effort) {
  if (effort == "none" || effort == "minimal") effort = "low";
  if (effort == "xhigh" || effort == "max") effort = "high";
  if (effort != "low" && effort != "medium" && effort != "high") {
    throw FieldError("reasoning_effort", "the reasoning effort is {:.64}; use low, medium or high",
                     to_text(effort));
  }
}

}  // namespace

void fit_to_harmony(Json& variables) {
  Json& messages = variables["messages"];
  messages = fitted_messages(std::move(messages));
  if (variables.contains("tools")) {
    for (Json& tool : variables["tools"]) {
      if (tool.contains("function") && tool["function"].is_object()) fit_function(tool["function"]);
    }
  }
  if (variables.contains("reasoning_effort")) fit_effort(variables["reasoning_effort"]);
}

}  // namespace warploom

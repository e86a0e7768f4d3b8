#include "text/chat_grammar.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "text/call_pattern.h"
#include "text/gemma_grammar.h"
#include "text/lark_rules.h"
#include "text/reply_formats.h"
#include "text/tool_schema.h"

namespace warploom {
namespace {

bool may_call(const Chat& chat, const Tool& tool) {
  return chat.tool_choice != ToolChoice::kNamed || tool.name == chat.chosen_tool;
}

// Writes the grammar of a reply.
class LarkWriter : public LarkRules {
 public:
  using LarkRules::LarkRules;

  // `answer`, after the reasoning that may or must come first.
  Grammar finish(const ReplySyntax& syntax, const std::string& answer) {
    std::string thought;
    if (const ReasoningFormat* format = syntax.reasoning) {
      const auto close = special_token(format->close);
      thought = close ? text_without(format->close) + " " + lark_token(*close)
                      : lazy_rule(fmt::format("{} {}", kAnyText, lark_literal(format->close)));
      thought += R"( /\n{1,2}/?)";
      if (!syntax.starts_in_reasoning) {
        thought = fmt::format("({} {})?", spell(format->open, {format->open_marker()}), thought);
      }
    }
    return {Grammar::Kind::kLark,
            fmt::format("start: {} ({})\n{}", thought, answer, definitions())};
  }

  std::string calls(const Chat& chat, const ReplySyntax& syntax) {
    const ToolFormat& format = *syntax.calls;
    const auto head = [&](const std::string& pattern, const Tool& tool) {
      return spell(fill_pattern(pattern, tool.name, ""), format.markers);
    };
    // Beside an output format, only a marker tells a call from an answer in JSON.
    const std::string& first_head = syntax.calls_after_text
                                        ? format.first_heads.front()
                                        : *std::ranges::find_if_not(format.first_heads, is_bare);
    std::vector<std::string> first;
    std::vector<std::string> next;
    for (const Tool& tool : chat.tools) {
      if (!may_call(chat, tool)) continue;
      const std::string arguments = arguments_rule(format, tool);
      first.push_back(head(first_head, tool) + " " + arguments);
      next.push_back(head(format.next_heads.front(), tool) + " " + arguments);
    }
    const std::string tail = spell(format.tails.front(), format.markers);
    std::string all = fmt::format("({}) {} ", fmt::join(first, " | "), tail);
    if (syntax.parallel_calls) all += fmt::format("(({}) {})* ", fmt::join(next, " | "), tail);
    return rule(all + spell(format.closes.front(), format.markers));
  }

  // One message of reasoning at most, so that a model which wants another answer than it may give
  // cannot evade for ever. Then one call, or the final message with `text`, if there is any.
  Grammar harmony(const Chat& chat, const ReplySyntax& syntax, const std::string& text) {
    using enum HarmonyMarker;
    const auto [tokens, place] = syntax.harmony.value();
    const auto mark = [&tokens = tokens](HarmonyMarker marker) {
      return lark_token(tokens[marker]);
    };
    const auto channel = [&](std::string_view name) {
      return mark(kChannel) + " " + lark_literal(name);
    };
    const std::string role = mark(kStart) + " " + lark_literal(kHarmonyRole);
    const std::string next = mark(kEnd) + " " + role;
    const std::string body =
        rule(fmt::format(R"((" json" | " "? {} "json")? {})", mark(kConstrain), mark(kMessage)));

    std::vector<std::string> answers;
    for (const Tool& tool : chat.tools) {
      if (syntax.calls == nullptr || !may_call(chat, tool)) continue;
      const std::string to =
          lark_literal(fmt::format(" {}{}{}", kRecipientKey, kFunctionsPrefix, tool.name));
      answers.push_back(fmt::format("({0} {1} | {1} {0}) {2} {3}", channel(kCommentaryChannel), to,
                                    body, rule(lark_json(arguments_schema(tool)))));
    }
    if (!text.empty() && place != HarmonyPlace::kInText) {
      answers.push_back(fmt::format("{} {} {}", channel(kFinalChannel), body, text));
    }
    const std::string answer = fmt::format("({})", fmt::join(answers, " | "));
    const std::string thought = fmt::format("{} {}", kAnyText, next);

    std::string start;
    if (place == HarmonyPlace::kInReasoning) {
      start = thought + " " + answer;
    } else if (place == HarmonyPlace::kInText) {
      start = text;
      if (!answers.empty())
        start += fmt::format("{}{} {}", text.empty() ? "" : " | ", next, answer);
    } else {
      start = fmt::format("{} ({} {} {})? {}", place == HarmonyPlace::kAfterRole ? "" : role,
                          channel(kAnalysisChannel), mark(kMessage), thought, answer);
    }
    return {Grammar::Kind::kLark, fmt::format("start: {}\n{}", start, definitions())};
  }

 private:
  std::string arguments_rule(const ToolFormat& format, const Tool& tool) {
    if (format.has_gemma_arguments()) return gemma_arguments_rule(tool, *this);
    return rule(format.has_xml_arguments() ? xml_arguments(tool)
                                           : lark_json(arguments_schema(tool)));
  }

  std::string xml_arguments(const Tool& tool) {
    const ToolParameters parameters = tool_parameters(tool);
    std::string all = R"("")";
    for (const ToolParameter& parameter : parameters.list) {
      const std::string open = fill_pattern(kParameterOpen, parameter.name, "") + "\n";
      all +=
          fmt::format(" ({} {}){}", lark_literal(open),
                      xml_value(parameter, parameters.definitions), parameter.required ? "" : "?");
    }
    return all;
  }

  // With its closing tag, which is all that ends a bare string.
  std::string xml_value(const ToolParameter& parameter, std::string_view definitions) {
    const std::string close = lark_literal(fmt::format("\n{}\n", kParameterClose));
    if (!parameter.types.contains("string")) {
      if (parameter.schema.find("\"$ref\"") == std::string::npos) definitions = "";
      const std::string schema =
          fmt::format(R"({{{}"allOf":[{}]}})", definitions, parameter.schema);
      // Templates print a boolean as Python does, so models may want to.
      const bool any_boolean = parameter.types.contains("boolean") && parameter.choices.empty();
      return fmt::format("({}{}) {}", rule(lark_json(schema)),
                         any_boolean ? R"( | "True" | "False")" : "", close);
    }
    std::vector<std::string> values;
    values.reserve(parameter.choices.size());
    for (const std::string& choice : parameter.choices) values.push_back(lark_literal(choice));
    if (values.empty()) {
      values.push_back(text_without(kParameterClose, parameter.min_length, parameter.max_length));
    }
    return terminal(fmt::format("({}) {}", fmt::join(values, " | "), close));
  }
};

}  // namespace

std::shared_ptr<const TokenConstraint> chat_constraint(const Chat& chat, const ReplySyntax& syntax,
                                                       const Tokenizer& tokenizer,
                                                       const GrammarCompiler& compiler) {
  const bool must_call =
      chat.tool_choice == ToolChoice::kRequired || chat.tool_choice == ToolChoice::kNamed;
  // gpt-oss may call a tool that it sees, and would then give no answer.
  const bool must_not_call = syntax.harmony && !chat.tools.empty() && syntax.calls == nullptr;
  if (!must_call && !must_not_call && !chat.format) return nullptr;
  if (!must_call && chat.format) {
    // Alone first, so that an error is about the user's grammar and not about ours around it.
    auto alone = compiler.compile(*chat.format, chat.format_field);
    if (syntax.calls == nullptr && syntax.reasoning == nullptr && !syntax.harmony) return alone;
  }

  const std::string field = syntax.calls != nullptr ? "tools" : chat.format_field;
  LarkWriter lark(tokenizer);
  std::vector<std::string> answers;
  try {
    std::string text;
    if (!must_call)
      text = lark.rule(chat.format ? lark_grammar(*chat.format) : std::string(kAnyText));
    if (syntax.harmony) return compiler.compile(lark.harmony(chat, syntax, text), field);
    if (!text.empty()) answers.push_back(text);
    if (syntax.calls != nullptr) answers.push_back(lark.calls(chat, syntax));
    return compiler.compile(lark.finish(syntax, fmt::format("{}", fmt::join(answers, " | "))),
                            field);
  } catch (const InputError& error) {
    throw FieldError(field, "{}", error.what());
  }
}

}  // namespace warploom

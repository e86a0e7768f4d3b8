#include "text/chat_prompt.h"

#include <algorithm>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "text/call_pattern.h"
#include "text/harmony_prompt.h"
#include "text/json_text.h"
#include "text/template_functions.h"

namespace warploom {
namespace {

using Json = nlohmann::ordered_json;
using Messages = std::vector<ChatMessage>;

// Put after the text that the reply continues, to find that place whatever the template adds. The
// space shows whether the template trims.
constexpr std::string_view kCutHere = "WARPLOOM_CONTINUES_HERE ";

std::string_view arguments_of(const ToolCall& call) {
  return call.arguments.empty() ? std::string_view("{}") : call.arguments;
}

void append_after(std::string& text, std::string_view separator, std::string_view more) {
  if (!text.empty() && !more.empty()) text += separator;
  text += more;
}

bool is_instruction(const ChatMessage& message) {
  return message.role == ChatRole::kSystem || message.role == ChatRole::kDeveloper;
}

// The same for the same id, so that calls still match their results and prefixes stay cached.
std::string short_id(const std::string& id) {
  if (id.size() == kShortIdLength && id.find_first_not_of(kIdCharacters) == std::string::npos) {
    return id;
  }
  std::string result;
  for (size_t hash = std::hash<std::string>()(id); result.size() < kShortIdLength;
       hash /= kIdCharacters.size()) {
    result += kIdCharacters[hash % kIdCharacters.size()];
  }
  return result;
}

Json tool_json(const Tool& tool) {
  if (Json given = parse_object(tool.definition); !given.is_null()) return given;
  Json function = {{"name", tool.name}};
  if (!tool.description.empty()) function["description"] = tool.description;
  if (!tool.parameters.empty()) function["parameters"] = parse_object(tool.parameters);
  return {{"type", "function"}, {"function", std::move(function)}};
}

std::string write_calls(const std::vector<ToolCall>& calls, const ToolFormat& format) {
  std::string text;
  for (const ToolCall& call : calls) {
    const std::string& head = (text.empty() ? format.first_heads : format.next_heads).front();
    text += fill_pattern(head, call.name, arguments_of(call)) + format.tails.front();
  }
  return text + format.closes.front();
}

std::string describe_calls(const ToolFormat& format) {
  std::string arguments = R"({"PARAMETER": VALUE})";
  if (format.has_xml_arguments()) arguments = "<parameter=PARAMETER>\nVALUE\n</parameter>\n";
  if (format.has_gemma_arguments()) arguments = "{PARAMETER:VALUE}";
  return "Write a call in this form:\n" +
         write_calls({{.name = "TOOL_NAME", .arguments = arguments}}, format);
}

std::string describe_tools(const std::vector<Tool>& tools, const ToolFormat& format) {
  std::string text = "You can call these tools:\n<tools>\n";
  for (const Tool& tool : tools) {
    text += to_text(tool_json(tool)) + '\n';
  }
  return text + "</tools>\n\n" + describe_calls(format);
}

std::string functions_as_text(const std::vector<Tool>& tools) {
  Json functions = Json::array();
  for (const Tool& tool : tools) {
    const Json whole = tool_json(tool);
    functions.push_back(whole.value("function", whole));
  }
  return python_json(functions);
}

void add_instruction(const std::string& text, const TemplateNeeds& needs, Messages& messages) {
  ChatMessage& first = messages.front();
  if (is_instruction(first)) {
    append_after(first.content, "\n\n", text);
  } else if (needs.has_system_role) {
    messages.insert(messages.begin(), {.role = ChatRole::kSystem, .content = text});
  } else {
    first.content = text + "\n\n" + first.content;
  }
}

// Results become a user's turn. It takes in its neighbours, as templates want turns to alternate.
Messages with_calls_as_text(Messages messages, const TemplateNeeds& needs) {
  Messages result;
  bool after_result = false;
  for (ChatMessage& message : messages) {
    if (!message.tool_calls.empty()) {
      append_after(message.content, "\n", write_calls(message.tool_calls, *needs.calls));
      message.tool_calls.clear();
    }
    const bool is_result = message.role == ChatRole::kTool && !needs.tools_on_system_message;
    if (is_result) {
      message = {.content = "<tool_response>\n" + message.content + "\n</tool_response>"};
    }
    if (after_result && message.role == ChatRole::kUser) {
      append_after(result.back().content, "\n", message.content);
    } else {
      result.push_back(std::move(message));
    }
    after_result = is_result;
  }
  return result;
}

// Each call gets a message of its own, with its result behind it.
Messages with_single_calls(Messages messages) {
  Messages result;
  for (auto next = messages.begin(); next != messages.end();) {
    ChatMessage& message = *next++;
    if (message.tool_calls.size() < 2) {
      result.push_back(std::move(message));
      continue;
    }
    std::multimap<std::string, ChatMessage> answers;
    for (; next != messages.end() && next->role == ChatRole::kTool; ++next) {
      answers.emplace(next->tool_call_id, *next);
    }
    for (const ToolCall& call : std::exchange(message.tool_calls, {})) {
      message.tool_calls = {call};
      result.push_back(std::exchange(message, {.role = ChatRole::kAssistant}));
      const auto answer = answers.lower_bound(call.id);
      if (answer != answers.end() && answer->first == call.id) {
        result.push_back(std::move(answers.extract(answer).mapped()));
      }
    }
    for (auto& [id, answer] : answers) result.push_back(std::move(answer));
  }
  return result;
}

// What a message says before its calls becomes a message before them.
Messages with_text_apart(Messages messages) {
  Messages result;
  for (ChatMessage& message : messages) {
    if (!message.tool_calls.empty() && !message.content.empty()) {
      result.push_back({.role = message.role,
                        .content = std::exchange(message.content, {}),
                        .reasoning = std::exchange(message.reasoning, {})});
    }
    result.push_back(std::move(message));
  }
  return result;
}

void join_instructions(Messages& messages) {
  const auto others = std::ranges::stable_partition(messages, is_instruction).begin();
  if (others == messages.begin()) return;
  for (auto next = messages.begin() + 1; next != others; ++next) {
    append_after(messages.front().content, "\n\n", next->content);
  }
  messages.erase(messages.begin() + 1, others);
}

const char* role_name(ChatRole role, const TemplateNeeds& needs) {
  if (role == ChatRole::kUser) return "user";
  if (role == ChatRole::kAssistant) return "assistant";
  if (role == ChatRole::kTool) return "tool";
  return role == ChatRole::kDeveloper && needs.has_developer_role ? "developer" : "system";
}

// Without empty fields, since templates test whether a key is there.
Json message_json(const ChatMessage& message, const TemplateNeeds& needs) {
  const auto id = [&](const std::string& given) {
    return needs.calls->short_ids ? short_id(given) : given;
  };
  Json json = {{"role", role_name(message.role, needs)}, {"content", message.content}};
  if (!message.name.empty()) json["name"] = message.name;
  if (message.role == ChatRole::kTool) json["tool_call_id"] = id(message.tool_call_id);
  if (!message.reasoning.empty() && needs.reasoning_in_content) {
    json["content"] = {{{"type", "thinking"}, {"thinking", message.reasoning}},
                       {{"type", "text"}, {"text", message.content}}};
  } else if (!message.reasoning.empty()) {
    for (const char* key : {"reasoning_content", "reasoning", "thinking"}) {
      json[key] = message.reasoning;
    }
  }
  for (const ToolCall& call : message.tool_calls) {
    Json arguments = needs.arguments_as_text ? Json() : parse_object(arguments_of(call));
    if (arguments.is_null()) arguments = arguments_of(call);
    json["tool_calls"].push_back(
        {{"id", id(call.id)},
         {"type", "function"},
         {"function", {{"name", call.name}, {"arguments", std::move(arguments)}}}});
    if (needs.null_beside_calls) json["content"] = nullptr;
  }
  return json;
}

Json variables_json(const Chat& chat, const TemplateNeeds& needs) {
  Json variables = chat.variables.empty() ? Json::object() : parse_object(chat.variables);
  if (variables.is_null()) {
    throw FieldError("chat_template_kwargs", "chat_template_kwargs must be a JSON object");
  }
  for (const char* name : {"enable_thinking", "thinking"}) {
    if (chat.thinking && !variables.contains(name)) variables[name] = *chat.thinking;
  }
  if (chat.end != PromptEnd::kNewReply) variables["add_generation_prompt"] = false;

  Messages messages = chat.messages;
  if (chat.end == PromptEnd::kOpenMessage) messages.back().content += kCutHere;
  if (needs.one_system_message) join_instructions(messages);
  if (!needs.writes_calls) messages = with_calls_as_text(std::move(messages), needs);
  if (needs.text_apart_from_calls) messages = with_text_apart(std::move(messages));
  if (needs.one_call_a_message) messages = with_single_calls(std::move(messages));
  const bool may_call = !chat.tools.empty() && chat.tool_choice != ToolChoice::kNone;
  const bool on_system_message = may_call && needs.tools_on_system_message;
  if (!chat.tools.empty() && needs.lists_tools) {
    Json& tools = variables["tools"] = Json::array();
    for (const Tool& tool : chat.tools) tools.push_back(tool_json(tool));
  } else if (on_system_message) {
    add_instruction(describe_calls(*needs.calls) + "\n\nYou can call these tools:", needs,
                    messages);
  } else if (may_call) {
    add_instruction(describe_tools(chat.tools, *needs.calls), needs, messages);
  }
  Json& list = variables["messages"] = Json::array();
  for (const ChatMessage& message : messages) list.push_back(message_json(message, needs));
  if (on_system_message) list.front()["tools"] = functions_as_text(chat.tools);
  return variables;
}

void cut_at_open_message(std::string& prompt) {
  const size_t at = prompt.rfind(kCutHere.substr(0, kCutHere.size() - 1));
  if (at == std::string::npos) {
    throw InputError("the last message cannot be continued: the chat template leaves its text out");
  }
  const bool trims = prompt.compare(at, kCutHere.size(), kCutHere) != 0;
  prompt.resize(at);
  if (trims) prompt.resize(prompt.find_last_not_of(kWhiteSpace) + 1);
}

}  // namespace

std::string render_prompt(const Chat& chat, const ChatTemplate& chat_template,
                          const TemplateNeeds& needs) {
  Json variables = variables_json(chat, needs);
  if (needs.harmony) fit_to_harmony(variables);
  try {
    std::string prompt = chat_template.render(variables);
    if (chat.end == PromptEnd::kOpenMessage) cut_at_open_message(prompt);
    return prompt;
  } catch (const InputError& error) {
    const bool for_role =
        !needs.has_system_role && std::ranges::any_of(chat.messages, is_instruction);
    throw FieldError(
        "messages", "{}{}", error.what(),
        for_role ? ". The model has no system role; put that text into the first user message"
                 : "");
  }
}

}  // namespace warploom

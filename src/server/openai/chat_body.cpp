#include "server/openai/chat_body.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "server/openai/json_text.h"

namespace warploom::openai {
namespace {

std::string string_or_empty(const Field& field) { return field ? field.string() : ""; }

std::string read_part(const Field& part) {
  if (part.is_string()) return part.string();
  const std::string type = string_or_empty(part["type"]);
  if (type == "refusal") return part["refusal"].string();
  if (type != "text" && !type.ends_with("_text")) {
    part["type"].refuse("\"text\", as only text is served");
  }
  return part["text"].string();
}

// A chat nests a function's fields under "function", and /v1/responses does not.
Field function_of(const Field& tool) {
  if (const Field type = tool["type"]; type && type.string() != "function") {
    type.refuse("\"function\", as no other kind of tool is supported");
  }
  return tool["function"] ? tool["function"] : tool;
}

// `function_call_id` stands in for the ids that the messages of `functions` lack.
ChatMessage read_message(const Field& message, size_t number, std::string& function_call_id) {
  if (!message) message.refuse("an object");
  ChatMessage read{.role = read_role(message["role"]), .name = string_or_empty(message["name"])};
  for (const char* key : {"audio", "images"}) {  // OpenAI's, and Ollama's.
    const Field media = message[key];
    if (media && (!media.is_list() || media.size() > 0)) {
      media.refuse("left out, as only text is served");
    }
  }
  const Field content = message["content"];
  if (content || (read.role != ChatRole::kAssistant && read.role != ChatRole::kTool)) {
    read.content = read_content(content);
  }
  if (read.role == ChatRole::kTool) {
    const Field id = message["tool_call_id"];
    read.tool_call_id = id ? id.string() : function_call_id;
  }
  if (read.role != ChatRole::kAssistant) return read;

  read.reasoning =
      string_or_empty(message[message["reasoning"] ? "reasoning" : "reasoning_content"]);
  const Field calls = message["tool_calls"];
  for (size_t i = 0; i < calls.size(); ++i) {
    const Field call = calls.item(i);
    read.tool_calls.push_back(read_tool_call(function_of(call), string_or_empty(call["id"])));
  }
  if (const Field call = message["function_call"]) {
    function_call_id = fmt::format("call{:05}", number);
    read.tool_calls.push_back(read_tool_call(call, function_call_id));
  }
  return read;
}

Tool read_tool(const Field& tool) {
  const Field function = function_of(tool);
  Tool read{.name = function["name"].string(),
            .description = string_or_empty(function["description"])};
  const bool as_in_tgi = !function["parameters"] && function["arguments"];
  const Field schema = function[as_in_tgi ? "arguments" : "parameters"];
  if (!schema.keys().empty()) read.parameters = to_text(schema.json());
  if (tool["type"] && tool["function"] && !as_in_tgi) read.definition = to_text(tool.json());
  return read;
}

void keep_allowed_tools(const Field& allowed, Chat& chat) {
  const Field mode = allowed["mode"];
  if (mode.string() != "auto" && mode.string() != "required") mode.refuse("auto or required");
  if (mode.string() == "required") chat.tool_choice = ToolChoice::kRequired;
  std::set<std::string> offered;
  for (const Tool& tool : chat.tools) offered.insert(tool.name);
  std::set<std::string> kept;
  const Field tools = allowed["tools"];
  for (size_t i = 0; i < tools.size(); ++i) {
    const Field name = function_of(tools.item(i))["name"];
    if (!offered.contains(name.string())) name.refuse("the name of one of the tools");
    kept.insert(name.string());
  }
  std::erase_if(chat.tools, [&](const Tool& tool) { return !kept.contains(tool.name); });
}

void read_tool_choice(const Field& choice, Chat& chat) {
  if (choice.is_string()) {
    const std::string& word = choice.string();
    if (word == "auto") return;
    if (word == "none") {
      chat.tool_choice = ToolChoice::kNone;
    } else if (word == "required") {
      chat.tool_choice = ToolChoice::kRequired;
    } else if (std::ranges::count(chat.tools, word, &Tool::name) > 0) {  // As in TGI.
      chat.tool_choice = ToolChoice::kNamed;
      chat.chosen_tool = word;
    } else {
      choice.refuse("none, auto, required or one of the tools");
    }
  } else if (string_or_empty(choice["type"]) == "allowed_tools") {
    keep_allowed_tools(choice["allowed_tools"] ? choice["allowed_tools"] : choice, chat);
  } else {
    chat.tool_choice = ToolChoice::kNamed;
    chat.chosen_tool = function_of(choice)["name"].string();
  }
}

PromptEnd read_prompt_end(const Field& body) {
  const bool continues = body["continue_final_message"].boolean(false);
  const bool new_reply = body["add_generation_prompt"].boolean(!continues);
  if (continues && new_reply) {
    throw FieldError("continue_final_message",
                     "continue_final_message and add_generation_prompt are both true; choose one");
  }
  if (continues) return PromptEnd::kOpenMessage;
  return new_reply ? PromptEnd::kNewReply : PromptEnd::kLastMessage;
}

}  // namespace

Chat read_chat(const Field& body) {
  Chat chat;
  const Field messages = body["messages"];
  if (messages.size() == 0) messages.refuse("a list of at least one message");
  std::string function_call_id;
  for (size_t i = 0; i < messages.size(); ++i) {
    chat.messages.push_back(read_message(messages.item(i), i, function_call_id));
  }
  read_tools(body, chat);
  read_template_settings(body, body["reasoning_effort"], chat);
  return chat;
}

ChatRole read_role(const Field& role) {
  const std::string& name = role.string();
  if (name == "system") return ChatRole::kSystem;
  if (name == "developer") return ChatRole::kDeveloper;
  if (name == "user") return ChatRole::kUser;
  if (name == "assistant") return ChatRole::kAssistant;
  if (name == "tool" || name == "function") return ChatRole::kTool;
  role.refuse("system, developer, user, assistant or tool");
}

std::string read_content(const Field& content) {
  if (content.is_string()) return content.string();
  if (!content.is_list())
    content.refuse("a string or a list of text parts, as only text is served");
  std::string text;
  for (size_t i = 0; i < content.size(); ++i) {
    if (i > 0) text += '\n';
    text += read_part(content.item(i));
  }
  return text;
}

ToolCall read_tool_call(const Field& function, std::string id) {
  ToolCall call{.id = std::move(id), .name = function["name"].string()};
  if (const Field arguments = function["arguments"]) {
    call.arguments = arguments.is_string() ? arguments.string() : to_text(arguments.json());
  }
  return call;
}

void read_tools(const Field& body, Chat& chat) {
  const bool functions = uses_functions(body);
  const Field tools = body[functions ? "functions" : "tools"];
  for (size_t i = 0; i < tools.size(); ++i) chat.tools.push_back(read_tool(tools.item(i)));
  if (const Field choice = body[body["tool_choice"] ? "tool_choice" : "function_call"]) {
    read_tool_choice(choice, chat);
  }
  chat.parallel_tool_calls = body["parallel_tool_calls"].boolean(true) && !functions;
}

void read_template_settings(const Field& body, const Field& reasoning_effort, Chat& chat) {
  if (body["chat_template"]) {
    throw FieldError("chat_template",
                     "a request may not bring its own chat_template; leave it out, or render the "
                     "prompt yourself and send it to /v1/completions");
  }
  JsonText variables = JsonText::object();
  const Field given = body["chat_template_kwargs"];
  for (const std::string& key : given.keys()) {
    if (const Field value = given[key]) variables.add(key, JsonText::copy(value));
  }
  if (const Field documents = body["documents"]; documents.size() > 0 && !given["documents"]) {
    variables.add("documents", JsonText::copy(documents));
  }
  if (reasoning_effort) {
    const std::string& effort = reasoning_effort.string();
    if (!given["reasoning_effort"]) variables.add("reasoning_effort", effort);
    if (!given["enable_thinking"] && !given["thinking"]) chat.thinking = effort != "none";
  }
  if (!variables.empty()) chat.variables = variables.text();
  chat.end = read_prompt_end(body);
  chat.add_special_tokens = body["add_special_tokens"].boolean(false);
}

bool uses_functions(const Field& body) {
  return body["functions"].size() > 0 && body["tools"].size() == 0;
}

}  // namespace warploom::openai

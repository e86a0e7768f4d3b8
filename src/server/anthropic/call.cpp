#include "server/anthropic/call.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "server/generation.h"

namespace warploom::anthropic {
namespace {

void add_line(std::string& text, const std::string& line) {
  if (!text.empty() && !line.empty()) text += '\n';
  text += line;
}

std::string read_object(const Field& object) {
  if (!object || object.is_string() || object.is_list()) object.refuse("an object");
  object.keys();  // Refuses numbers and booleans.
  return to_text(object.json());
}

std::string read_text(const Field& content);

std::string read_text_block(const Field& block) {
  const std::string& type = block["type"].string();
  if (type == "text") return block["text"].string();

  std::string text;
  if (type == "document") {
    const Field source = block["source"];
    const std::string& kind = source["type"].string();
    if (kind != "text" && kind != "content") {
      source["type"].refuse("text or content, as only text is served");
    }
    add_line(text, read_text(block["title"]));
    add_line(text, read_text(block["context"]));
    add_line(text, kind == "text" ? source["data"].string() : read_text(source["content"]));
  } else if (type == "search_result") {
    for (const char* key : {"title", "source", "content"}) add_line(text, read_text(block[key]));
  } else {
    block["type"].refuse(
        "text, document or search_result; or thinking or tool_use in the assistant's turn, or "
        "tool_result in the user's, as only text is served");
  }
  return text;
}

// Empty if it is absent.
std::string read_text(const Field& content) {
  if (content.is_string()) return content.string();
  if (content && !content.is_list()) content.refuse("a string or a list of blocks");
  std::string text;
  for (size_t i = 0; i < content.size(); ++i) add_line(text, read_text_block(content.item(i)));
  return text;
}

ChatRole read_role(const Field& role) {
  if (role.string() == "user") return ChatRole::kUser;
  if (role.string() == "assistant") return ChatRole::kAssistant;
  if (role.string() != "system") role.refuse("user, assistant or system");
  return ChatRole::kSystem;
}

// Consecutive messages of one role are one turn.
ChatMessage& turn_of(ChatRole role, std::vector<ChatMessage>& messages) {
  if (messages.empty() || messages.back().role != role) messages.push_back({.role = role});
  return messages.back();
}

ChatMessage read_tool_result(const Field& block) {
  const Field status = block["status"];
  const bool failed = block["is_error"].boolean(false) || (status && status.string() == "failed");
  return {.role = ChatRole::kTool,
          .content = (failed ? "Error: " : "") + read_text(block["content"]),
          .tool_call_id = block["tool_use_id"].string()};
}

void read_block(const Field& block, ChatRole role, std::vector<ChatMessage>& messages) {
  const std::string& type = block["type"].string();
  if (role == ChatRole::kUser && type == "tool_result") {
    messages.push_back(read_tool_result(block));
    return;
  }
  ChatMessage& turn = turn_of(role, messages);
  const bool assistant = role == ChatRole::kAssistant;
  if (assistant && type == "tool_use") {
    turn.tool_calls.push_back({.id = block["id"].string(),
                               .name = block["name"].string(),
                               .arguments = read_object(block["input"])});
  } else if (assistant && type == "thinking") {
    add_line(turn.reasoning, block["thinking"].string());
  } else if (!assistant || type != "redacted_thinking") {  // Only Anthropic can read that.
    add_line(turn.content, read_text_block(block));
  }
}

void read_messages(const Field& list, Chat& chat) {
  if (list.size() == 0) list.refuse("a list of at least one message");
  for (size_t i = 0; i < list.size(); ++i) {
    const ChatRole role = read_role(list.item(i)["role"]);
    const Field content = list.item(i)["content"];
    if (content.is_string()) {
      add_line(turn_of(role, chat.messages).content, content.string());
      continue;
    }
    if (!content.is_list()) content.refuse("a string or a list of blocks");
    for (size_t j = 0; j < content.size(); ++j) read_block(content.item(j), role, chat.messages);
  }

  if (chat.messages.empty() || chat.messages.back().role != ChatRole::kAssistant) return;
  if (!chat.messages.back().tool_calls.empty()) {
    throw FieldError("messages", "messages ends with a tool_use; add a user's tool_result for it");
  }
  if (chat.messages.back().content.empty()) {
    chat.messages.pop_back();
  } else {
    chat.end = PromptEnd::kOpenMessage;
  }
}

Tool read_tool(const Field& tool) {
  if (const Field type = tool["type"]; type && type.string() != "custom") {
    type.refuse("custom, as Anthropic's built-in tools are not supported");
  }
  const Field description = tool["description"];
  return {.name = tool["name"].string(),
          .description = description ? description.string() : "",
          .parameters = read_object(tool["input_schema"])};
}

void read_tool_choice(const Field& choice, Chat& chat) {
  if (!choice) return;
  const std::string& type = choice["type"].string();
  if (type == "none") {
    chat.tool_choice = ToolChoice::kNone;
  } else if (type == "any") {
    chat.tool_choice = ToolChoice::kRequired;
  } else if (type == "tool") {
    chat.tool_choice = ToolChoice::kNamed;
    chat.chosen_tool = choice["name"].string();
  } else if (type != "auto") {
    choice["type"].refuse("auto, any, tool or none");
  }
  chat.parallel_tool_calls = !choice["disable_parallel_tool_use"].boolean(false);
}

// Off unless it is asked for: clients that do not ask take the first block for the text.
ThinkingBlock read_thinking(const Field& thinking) {
  if (!thinking) return ThinkingBlock::kNone;
  const std::string& type = thinking["type"].string();
  if (type == "disabled") return ThinkingBlock::kNone;
  if (type != "enabled" && type != "adaptive" && type != "between_tools") {
    thinking["type"].refuse("enabled, adaptive, between_tools or disabled");
  }
  const Field display = thinking["display"];
  return display && display.string() == "omitted" ? ThinkingBlock::kEmpty
                                                  : ThinkingBlock::kWithText;
}

void read_format(const Field& body, Chat& chat) {
  const Field current = body["output_config"]["format"];
  const Field format = current ? current : body["output_format"];  // Its name in the beta.
  if (!format) return;
  if (format["type"].string() != "json_schema") format["type"].refuse("json_schema");
  chat.format = Grammar{Grammar::Kind::kJsonSchema, read_object(format["schema"])};
  chat.format_field = format["schema"].name();
}

void read_sampling(const Field& body, SamplingParams& sampling) {
  if (const Field top_k = body["top_k"]) sampling.top_k = top_k.integer(0);
  sampling.temperature = body["temperature"].number(sampling.temperature);
  sampling.top_p = body["top_p"].number(sampling.top_p);
  if (sampling.top_p == 0) {  // Legal here, and it keeps only the likeliest token.
    sampling.top_p = 1;
    sampling.top_k = 1;
  }
}

std::vector<std::string> read_stop_sequences(const Field& list, const Tokenizer* tokenizer) {
  std::vector<std::string> strings = list.strings();
  try {
    check_stop_strings(strings, tokenizer);
  } catch (const FieldError& error) {
    throw FieldError(list.name(), "{}", error.what());
  }
  return strings;
}

}  // namespace

Chat read_chat(const Field& body) {
  if (body["mcp_servers"].size() > 0) {
    throw FieldError("mcp_servers", "mcp_servers is not supported; send their tools in tools");
  }
  if (body["container"]) throw FieldError("container", "container is not supported; leave it out");

  Chat chat;
  if (std::string system = read_text(body["system"]); !system.empty()) {
    chat.messages.push_back({.role = ChatRole::kSystem, .content = std::move(system)});
  }
  read_messages(body["messages"], chat);
  const Field tools = body["tools"];
  for (size_t i = 0; i < tools.size(); ++i) chat.tools.push_back(read_tool(tools.item(i)));
  read_tool_choice(body["tool_choice"], chat);
  read_format(body, chat);
  chat.thinking = read_thinking(body["thinking"]) != ThinkingBlock::kNone;
  if (const Field effort = body["output_config"]["effort"]) {
    chat.variables = to_text({{"reasoning_effort", effort.string()}});
  }
  return chat;
}

Call read_call(const Field& body, const TextEngine& model) {
  Call call{.request = model.new_request(),
            .stream = body["stream"].boolean(false),
            .thinking = read_thinking(body["thinking"])};
  Request& request = call.request;
  request.max_tokens = body["max_tokens"].integer(0);
  read_sampling(body, request.sampling);
  request.stop_strings = read_stop_sequences(body["stop_sequences"], model.tokenizer());

  const Chat chat = read_chat(body);
  apply_chat(model, chat, request, call.options);

  // The field is required, so clients send a large number to mean no limit.
  const auto room = model.info().max_model_len - std::ssize(request.prompt);
  call.cut_to_context = room > 0 && *request.max_tokens > room;
  if (call.cut_to_context) request.max_tokens = static_cast<int>(room);
  return call;
}

}  // namespace warploom::anthropic

// One call to a chat model, whatever protocol brought it. JSON is held as text, on one line or not.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "text/grammar.h"

namespace warploom {

enum class ChatRole { kSystem, kDeveloper, kUser, kAssistant, kTool };

struct ToolCall {
  std::string id;
  std::string name;
  std::string arguments;  // A JSON object; empty stands for {}. Anything else is kept as text.
};

struct ChatMessage {
  ChatRole role = ChatRole::kUser;
  std::string content;               // Empty for null.
  std::string name;                  // Of the speaker, or of the tool that answers. May be empty.
  std::string reasoning;             // kAssistant.
  std::vector<ToolCall> tool_calls;  // kAssistant.
  std::string tool_call_id;          // kTool: the call that `content` answers.
};

struct Tool {
  std::string name;
  std::string description;
  std::string parameters;  // A JSON schema of an object. Empty for a tool that takes nothing.
  // {"type": "function", "function": {...}} if the client wrote that, since templates print its
  // keys in their order. When empty, it is made of the fields above.
  std::string definition;
};

enum class ToolChoice { kAuto, kNone, kRequired, kNamed };

enum class PromptEnd {
  kNewReply,     // add_generation_prompt.
  kOpenMessage,  // continue_final_message: the reply goes on with the last message's content.
  kLastMessage,  // Neither.
};

struct Chat {
  std::vector<ChatMessage> messages;
  std::vector<Tool> tools;
  ToolChoice tool_choice = ToolChoice::kAuto;
  std::string chosen_tool;          // kNamed, which gives exactly one call.
  bool parallel_tool_calls = true;  // If not, a reply ends before its second call.
  std::optional<Grammar> format;    // Of what follows the reasoning, unless that is tool calls.
  std::string format_field = "response_format";  // What an error in `format` names.
  std::optional<bool> thinking;  // Sets the template's switch, whatever its name is.
  std::string variables;         // A JSON object of further variables for the template, or empty.
  PromptEnd end = PromptEnd::kNewReply;
  bool add_special_tokens = false;  // The tokenizer's, but never a second BOS.
};

}  // namespace warploom

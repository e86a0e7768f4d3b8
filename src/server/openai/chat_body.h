// The conversation in the body of /v1/chat/completions, which other routes take too. All of these
// throw FieldError.
#pragma once

#include <string>

#include "server/json.h"
#include "text/chat.h"

namespace warploom::openai {

// Reads the messages, the tools and the template's settings, but no output format.
Chat read_chat(const Field& body);

// The parts that /v1/responses has in common with it.
ChatRole read_role(const Field& role);
std::string read_content(const Field& content);  // A string or text parts.
ToolCall read_tool_call(const Field& function, std::string id);
void read_tools(const Field& body, Chat& chat);
void read_template_settings(const Field& body, const Field& reasoning_effort, Chat& chat);

// Whether the client offers `functions`, and so expects a `function_call`, instead of tools.
bool uses_functions(const Field& body);

}  // namespace warploom::openai

#pragma once

#include <string>

#include "text/chat.h"
#include "text/chat_template.h"
#include "text/reply_formats.h"

namespace warploom {

// The shape in which a template wants its messages.
struct TemplateNeeds {
  const ToolFormat* calls = &tool_formats().front();
  bool writes_calls = false;  // If not, calls and their results become the text of messages.
  bool lists_tools = false;   // If not, the system message describes them.
  bool arguments_as_text = false;
  bool null_beside_calls = false;  // It shows calls only if the message's content is null.
  bool one_call_a_message = false;
  bool has_system_role = true;
  bool has_developer_role = false;
  bool reasoning_in_content = false;  // As a `thinking` part of it.
  bool harmony = false;               // See harmony_prompt.h.
};

// Throws FieldError.
std::string render_prompt(const Chat& chat, const ChatTemplate& chat_template,
                          const TemplateNeeds& needs);

}  // namespace warploom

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
  bool tools_on_system_message =
      false;  // As a string of JSON, in Phi's way. Results keep their role.
  bool arguments_as_text = false;
  bool null_beside_calls = false;  // It shows calls only if the message's content is null.
  bool one_call_a_message = false;
  bool text_apart_from_calls = false;  // It would put a message's text behind the calls' results.
  bool has_system_role = true;
  bool one_system_message = false;  // It refuses any but the first message in that role.
  bool has_developer_role = false;
  bool reasoning_in_content = false;  // As a `thinking` part of it.
  bool harmony = false;               // See harmony_prompt.h.
};

// Throws FieldError.
std::string render_prompt(const Chat& chat, const ChatTemplate& chat_template,
                          const TemplateNeeds& needs);

}  // namespace warploom

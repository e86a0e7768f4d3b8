// A call to /v1/messages, translated.
#pragma once

#include <memory>

#include "server/json.h"
#include "server/service.h"
#include "text/chat.h"

namespace warploom::anthropic {

enum class ThinkingBlock { kNone, kEmpty, kWithText };

struct Call {
  Request request;
  ReplyOptions options;
  bool stream = false;
  ThinkingBlock thinking = ThinkingBlock::kNone;  // What becomes of the model's reasoning.
  bool cut_to_context = false;                    // max_tokens asked for more than fits.
};

// Both throw FieldError.
Chat read_chat(const Field& body);
Call read_call(const Field& body, const TextEngine& model);

// Submits the call, and sends its message or its error to `exchange`.
void answer(Call call, Service& service, std::shared_ptr<ServedModel> model,
            const std::shared_ptr<Exchange>& exchange);

}  // namespace warploom::anthropic

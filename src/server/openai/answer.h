// The answer of the two completion routes: a list of choices, whole or as a stream of chunks.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string_view>

#include "server/openai/call.h"
#include "server/openai/json_text.h"
#include "server/openai/logprobs.h"

namespace warploom::openai {

struct AnswerShape {
  std::string_view id_prefix;
  std::string_view object;
  std::string_view chunk_object;
  std::string_view finish_with_calls = "tool_calls";
  bool prompt_in_choice = false;  // A prompt's ids and scores are otherwise beside `choices`.

  // Optional. The `delta` of a chunk that opens each choice of a stream.
  std::optional<JsonText> opening_delta;
  // Adds the route's own fields to choice `index`: for each piece, or once for the whole reply.
  std::function<void(JsonText& choice, size_t index, const ReplyPiece& piece, bool first)>
      write_choice;
};

// Starts `generation`, and sends its replies or its error to the call's exchange.
void answer(const Call& call, Generation generation, const Logprobs& logprobs, AnswerShape shape);

}  // namespace warploom::openai

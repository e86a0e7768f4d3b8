// Steps that the protocols share in filling in a Generation. They throw FieldError.
#pragma once

#include <cstdint>

#include "server/service.h"

namespace warploom {

inline constexpr int64_t kMaxLogprobsInAnswer = int64_t{1} << 24;

// As TextEngine::prepare_chat, and sets all that `options` has to know of the chat.
void apply_chat(const TextEngine& model, const Chat& chat, Request& request, ReplyOptions& options);

// For an answer that is not streamed, and so is held whole: refuses one that could pass the limit.
void check_answer_size(const Generation& generation);

}  // namespace warploom

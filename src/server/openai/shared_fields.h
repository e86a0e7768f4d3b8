// The fields that every generating route reads alike. All of these throw FieldError.
#pragma once

#include <cstddef>
#include <vector>

#include "server/openai/call.h"
#include "text/chat.h"

namespace warploom::openai {

inline constexpr int kMaxChoices = 2048;  // Prompts times n.

// With one request, which still lacks its prompt, its constraint and its logprobs.
Generation read_generation(const Call& call);

// Applies truncate_prompt_tokens, and says whether that dropped any.
bool truncate_prompt(const Call& call, Request& request);

// Gives that request the prompt of `chat`, and the constraint of its tools and output format.
// `format` is as in read_output_format.
void prepare_chat(const Call& call, Chat& chat, const Field& format, Generation& generation);

// Every choice holds its own copy of its prompt, and of the ids that `settings` allows or bans.
void check_total_size(const Request& settings, size_t prompts, size_t prompt_tokens, int samples);

}  // namespace warploom::openai

#pragma once

#include <span>

#include "engine/engine.h"

namespace warploom {

// Throws FieldError, with the OpenAI name of the field, for a request that cannot be run. Rewrites
// values that mean the same as one that back ends accept.
void validate(Request& request, int vocabulary, int context_tokens);

// Throws FieldError if the filters of a valid request together allow no first token.
void check_first_token(Request request, std::span<const TokenId> end_tokens, int vocabulary);

}  // namespace warploom

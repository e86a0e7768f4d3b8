#pragma once

#include "scheduler/request.h"

namespace warploom {

// Throws FieldError, with the OpenAI name of the field, for a request that cannot be run. Rewrites
// values that mean the same as one that back ends accept.
void validate(Request& request, int vocabulary, int context_tokens);

}  // namespace warploom

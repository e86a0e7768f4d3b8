#pragma once

#include <string>

#include "text/chat.h"
#include "text/lark_rules.h"

namespace warploom {

// Defines a rule for the arguments that fit a tool's schema, in Gemma's notation, and returns its
// name. llguidance's own schemas are of no use here: they give only JSON. Throws InputError.
std::string gemma_arguments_rule(const Tool& tool, LarkRules& lark);

}  // namespace warploom

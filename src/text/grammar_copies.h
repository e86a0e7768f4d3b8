// Every reply holds its own copy of its compiled grammar, which is made while the engine waits.
#pragma once

#include <cstddef>

#include "scheduler/constraint.h"

namespace warploom {

// Of a grammar's text, times the replies that follow it. A copy can take 40 times the text's size.
inline constexpr size_t kMaxGrammarBytesInAll = size_t{2} << 20;

// Throws FieldError, naming the field that the grammar was compiled for. Any other constraint than
// a GrammarCompiler's passes, as does null.
void check_grammar_copies(const TokenConstraint* constraint, size_t replies);

}  // namespace warploom

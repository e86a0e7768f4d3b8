#pragma once

#include <memory>

#include "text/chat.h"
#include "text/grammar.h"
#include "text/reply_syntax.h"

namespace warploom {

// What holds a reply to the chat's output format and its tool choice, after any reasoning that
// `syntax` allows. Null if the reply is free. Throws FieldError.
std::shared_ptr<const TokenConstraint> chat_constraint(const Chat& chat, const ReplySyntax& syntax,
                                                       const Tokenizer& tokenizer,
                                                       const GrammarCompiler& compiler);

}  // namespace warploom

// The two shapes in which logprobs are reported. `tokenizer` may be null.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "scheduler/request.h"
#include "server/json.h"
#include "text/tokenizer.h"

namespace warploom::openai {

// {"content": [{token, logprob, bytes, top_logprobs}]}
Json chat_logprobs(const Tokenizer* tokenizer, std::span<const ScoredToken> tokens);

// One choice's {tokens, token_logprobs, top_logprobs, text_offset}, piece by piece.
class CompletionLogprobs {
 public:
  explicit CompletionLogprobs(const Tokenizer* tokenizer) : tokenizer_(tokenizer) {}

  // For an echoed prompt, whose first token has no score. Call it before any add_generated.
  void add_prompt(Json& logprobs, std::string_view text, TokenId first,
                  std::span<const ScoredToken> rest);
  void add_generated(Json& logprobs, std::span<const ScoredToken> tokens);

  static Json empty();

 private:
  void add(Json& logprobs, const ScoredToken& scored, ptrdiff_t offset) const;
  ptrdiff_t characters(TokenId token) const;

  const Tokenizer* tokenizer_;
  ptrdiff_t offset_ = 0;  // Characters of the choice's text so far.
};

}  // namespace warploom::openai

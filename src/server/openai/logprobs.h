// The shapes in which logprobs are reported.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "scheduler/request.h"
#include "server/openai/json_text.h"
#include "text/tokenizer.h"

namespace warploom::openai {

// Which scores a call has asked for. The engine finds as many alternatives for the prompt as for
// the reply, so each shape shows only its own number of them.
class Logprobs {
 public:
  // `top` is the number of alternatives for each generated token, and absent for no scores. The
  // rest is read from `body`. `tokenizer` may be null.
  Logprobs(std::optional<int> top, const Field& body, const Tokenizer* tokenizer);

  bool of_reply() const { return top_.has_value(); }
  bool of_prompt() const { return prompt_top_.has_value(); }
  void ask_for(Request& request) const;

  // [{token, logprob, bytes, top_logprobs}]
  JsonText chat_entries(std::span<const ScoredToken> tokens) const;

  // vLLM's [null, {"ID": {logprob, rank, decoded_token}}]
  JsonText prompt_entries(std::span<const ScoredToken> tokens) const;

  // A prompt that a completion repeats. Its first token has no score.
  struct Echo {
    std::string text;
    TokenId first_token = 0;
  };

  // {tokens, token_logprobs, top_logprobs, text_offset} of `generated`, and before them of
  // `prompt` if there is an `echo`. `offset` counts the characters of the choice's text so far.
  JsonText completion_lists(const Echo* echo, std::span<const ScoredToken> prompt,
                            std::span<const ScoredToken> generated, bool special_tokens_show,
                            ptrdiff_t& offset) const;

 private:
  std::string bytes_of(TokenId token) const;
  std::string spell(TokenId token) const;
  JsonText chat_entry(TokenId token, float logprob) const;
  JsonText completion_alternatives(const ScoredToken& scored) const;

  std::optional<int> top_;
  std::optional<int> prompt_top_;
  bool as_ids_;
  const Tokenizer* tokenizer_;
};

}  // namespace warploom::openai

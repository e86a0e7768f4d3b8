#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "text/tokenizer.h"

namespace warploom {

// Turns one reply's tokens into text as they arrive, and ends it before the first stop string.
// Every piece is valid UTF-8 and final, so the pieces add up to the whole reply, streamed or not.
// Special tokens have no text. The work per token does not grow with the reply.
class ReplyText {
 public:
  // `tokenizer` outlives this. Empty stop strings are ignored. A reply that continues a text, as a
  // completion does, names that text's tokens in `context`, and so keeps the leading space that a
  // SentencePiece tokenizer drops at the start of a text.
  ReplyText(const Tokenizer& tokenizer, const std::vector<std::string>& stop_strings,
            std::span<const TokenId> context = {});
  ~ReplyText();
  ReplyText(ReplyText&& other) noexcept;
  ReplyText& operator=(ReplyText&& other) noexcept;

  // The text that `token` makes certain. Part of a character, or what may be the start of a stop
  // string, is held back. Empty once stopped().
  std::string add(TokenId token);

  // What is still held back, when no more tokens will come. It may complete a stop string.
  std::string finish();

  bool stopped() const;  // By a stop string, which is not part of the text.

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace warploom

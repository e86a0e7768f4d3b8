#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer.h"

namespace warploom {

struct ReplyTextOptions {
  int min_tokens = 0;  // A stop string that ends within so many tokens is ordinary text.
  bool keep_stop_string = false;
  bool keep_special_tokens = false;
  std::vector<std::string_view> markers;  // Special tokens to keep in any case. Not owned.
};

// Stop strings made ready for matching. Copies share the tables, which never change.
class StopStrings {
 public:
  struct Table;

  StopStrings() = default;
  explicit StopStrings(const std::vector<std::string>& strings);  // Empty ones are ignored.

 private:
  friend class ReplyText;
  std::shared_ptr<const std::vector<Table>> tables_;
};

// Turns one reply's tokens into text as they arrive, and ends it at the first stop string.
// Every piece is valid UTF-8 and final, so the pieces add up to the whole reply, streamed or not.
// The work per token does not grow with the reply.
class ReplyText {
 public:
  // `tokenizer` outlives this. A reply that continues a text, as a
  // completion does, names that text's tokens in `context`, and so keeps the leading space that a
  // SentencePiece tokenizer drops at the start of a text.
  ReplyText(const Tokenizer& tokenizer, StopStrings stop_strings,
            std::span<const TokenId> context = {}, ReplyTextOptions options = {});
  ~ReplyText();
  ReplyText(ReplyText&& other) noexcept;
  ReplyText& operator=(ReplyText&& other) noexcept;

  // The text that `token` makes certain. Part of a character, or what may be the start of a stop
  // string, is held back. Empty once stopped(). Tokens that stop strings do not apply to come at
  // the start or after a finish().
  std::string add(TokenId token, bool may_stop = true);

  // What is still held back, at the end of a text. It may complete a stop string. If not, another
  // text may follow.
  std::string finish();

  // The characters that the last add() or finish() completed, held back or not. For a special
  // token, its spelling.
  const std::string& last_characters() const;

  bool stopped() const { return stop_string().has_value(); }
  const std::optional<std::string>& stop_string() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace warploom

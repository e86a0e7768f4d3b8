#pragma once

#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "text/harmony_parser.h"
#include "text/reply_parser.h"
#include "text/reply_text.h"

namespace warploom {

// One reply's way from tokens to parts: its text, and the parser that its syntax needs.
class ReplyReader {
 public:
  // As for ReplyText. The syntax's markers are added to `options`.
  ReplyReader(const Tokenizer& tokenizer, const ReplySyntax& syntax, StopStrings stop_strings = {},
              std::span<const TokenId> context = {}, ReplyTextOptions options = {});

  std::vector<ReplyPart> add(TokenId token);
  std::vector<ReplyPart> add_without_text(TokenId token);  // For the one that stops the reply.
  std::vector<ReplyPart> finish();

  const std::string& last_characters() const { return last_characters_; }  // As in ReplyText.
  const std::optional<std::string>& stop_string() const { return text_.stop_string(); }

  bool in_reasoning() const;
  bool ended() const;  // At a stop string, or at a second call that is not allowed.
  bool called_tools() const;

 private:
  bool in_header() const;  // Stop strings do not apply there.
  std::optional<HarmonyMarker> marker_of(TokenId token) const;
  std::vector<ReplyPart> add_marker(TokenId token, HarmonyMarker marker);
  std::vector<ReplyPart> parse(const std::string& text);

  const Tokenizer* tokenizer_;
  std::optional<HarmonySyntax> harmony_;
  ReplyText text_;
  std::variant<ReplyParser, HarmonyParser> parser_;
  std::string last_characters_;
};

}  // namespace warploom

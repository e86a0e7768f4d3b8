#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer.h"

namespace warploom {

inline constexpr std::string_view kAnyText = "/(?s:.*)/";

// The definitions of a grammar in Lark, as it is written. llguidance's lexer takes the longest
// lexeme and never goes back, so alternatives are whole literals, none of which is the start of
// another. Whatever defines throws InputError once the grammar is too large.
class LarkRules {
 public:
  explicit LarkRules(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

  // Each returns the name of what it defines.
  std::string rule(std::string_view body);
  std::string lazy_rule(std::string_view body);  // Ends as early as it can.
  std::string terminal(std::string_view body);
  // Any text of so many characters in which `marker` is not spelled. A terminal.
  std::string text_without(std::string_view marker, uint64_t least = 0,
                           std::optional<uint64_t> most = {});

  // For rules that refer to each other.
  std::string new_rule_name();
  void define(std::string_view name, std::string_view body);

  std::optional<TokenId> special_token(std::string_view marker) const;
  // Just `text`, with those of `markers` that are special tokens as such.
  std::string spell(std::string_view text, const std::vector<std::string_view>& markers) const;

  const std::string& definitions() const { return definitions_; }

 private:
  const Tokenizer& tokenizer_;
  std::string definitions_;
  int count_ = 0;
};

}  // namespace warploom

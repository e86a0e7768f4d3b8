#include "text/lark_rules.h"

#include "base/error.h"
#include "text/grammar.h"

namespace warploom {

std::string LarkRules::rule(std::string_view body) {
  std::string name = new_rule_name();
  define(name, body);
  return name;
}

std::string LarkRules::lazy_rule(std::string_view body) {
  std::string name = new_rule_name();
  define(name + "[lazy]", body);
  return name;
}

std::string LarkRules::terminal(std::string_view body) {
  std::string name = fmt::format("T{}", count_++);
  define(name, body);
  return name;
}

std::string LarkRules::text_without(std::string_view marker, uint64_t least,
                                    std::optional<uint64_t> most) {
  return terminal(fmt::format("/(?s:.{{{0},{1}}})/ & ~({2} {3} {2})", least,
                              most ? std::to_string(*most) : "", kAnyText, lark_literal(marker)));
}

std::string LarkRules::new_rule_name() { return fmt::format("r{}", count_++); }

void LarkRules::define(std::string_view name, std::string_view body) {
  if (definitions_.size() > kMaxGrammarBytes) {
    throw InputError("the grammar has more than {} bytes; use smaller schemas", kMaxGrammarBytes);
  }
  definitions_ += fmt::format("{}: {}\n", name, body);
}

std::optional<TokenId> LarkRules::special_token(std::string_view marker) const {
  const std::optional<TokenId> token = tokenizer_.find_piece(marker);
  return token && !tokenizer_.is_text(*token) ? token : std::nullopt;
}

std::string LarkRules::spell(std::string_view text,
                             const std::vector<std::string_view>& markers) const {
  for (const std::string_view marker : markers) {
    size_t at = text.find(marker);
    const auto token = at == std::string_view::npos ? std::nullopt : special_token(marker);
    if (!token) continue;
    std::string all;
    for (; at != std::string_view::npos; at = text.find(marker)) {
      all += fmt::format("{} {} ", spell(text.substr(0, at), markers), lark_token(*token));
      text.remove_prefix(at + marker.size());
    }
    return all + spell(text, markers);
  }
  return text.empty() ? "" : lark_literal(text);
}

}  // namespace warploom

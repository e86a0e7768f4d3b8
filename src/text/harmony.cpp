#include "text/harmony.h"

#include <algorithm>

#include "text/reply_formats.h"

namespace warploom {
namespace {

using enum HarmonyMarker;

// By HarmonyMarker.
constexpr std::array<std::string_view, 7> kSpellings{"<|start|>",   "<|channel|>", "<|constrain|>",
                                                     "<|message|>", "<|end|>",     "<|call|>",
                                                     "<|return|>"};

constexpr std::string_view spelling(HarmonyMarker marker) {
  return kSpellings[static_cast<size_t>(marker)];
}

}  // namespace

std::optional<HarmonyTokens> HarmonyTokens::of(const Tokenizer& tokenizer) {
  HarmonyTokens found;
  for (size_t i = 0; i < kSpellings.size(); ++i) {
    const std::optional<TokenId> token = tokenizer.find_piece(kSpellings[i]);
    if (!token || tokenizer.is_text(*token)) return std::nullopt;
    found.tokens_[i] = *token;
  }
  return found;
}

std::optional<HarmonyMarker> HarmonyTokens::marker_of(TokenId token) const {
  const auto* const found = std::ranges::find(tokens_, token);
  if (found == tokens_.end()) return std::nullopt;
  return static_cast<HarmonyMarker>(found - tokens_.begin());
}

void HarmonyTokens::correct_end_tokens(std::vector<TokenId>& end_tokens) const {
  std::erase(end_tokens, (*this)[kEnd]);
  end_tokens.insert(end_tokens.end(), {(*this)[kReturn], (*this)[kCall]});
}

HarmonyPlace harmony_place(std::string_view prompt) {
  constexpr size_t kNowhere = std::string_view::npos;
  const size_t start = prompt.rfind(spelling(kStart));
  if (start == kNowhere) return HarmonyPlace::kBetweenMessages;
  const std::string_view message = prompt.substr(start);
  for (const HarmonyMarker end : {kEnd, kCall, kReturn}) {
    if (message.find(spelling(end)) != kNowhere) return HarmonyPlace::kBetweenMessages;
  }
  const size_t body = message.find(spelling(kMessage));
  if (body == kNowhere) return HarmonyPlace::kAfterRole;
  return message.find(kAnalysisChannel) < body ? HarmonyPlace::kInReasoning : HarmonyPlace::kInText;
}

const ToolFormat& harmony_calls() {
  static const ToolFormat kFormat{
      .name = "harmony",
      .first_heads = {"<|channel|>commentary to=functions.$n <|constrain|>json<|message|>$j",
                      "to=functions.$n<|channel|>commentary json<|message|>$j",
                      "to=functions.$n<|channel|>commentary <|constrain|>json<|message|>$j",
                      "to=functions.$n<|channel|>commentary<|message|>$j",
                      "<|channel|>commentary to=functions.$n json<|message|>$j"},
      .next_heads = {"<|start|>assistant<|channel|>commentary to=functions.$n<|message|>$j"},
      .tails = {"<|call|>"}};
  return kFormat;
}

}  // namespace warploom

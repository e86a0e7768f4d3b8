// Harmony, the format of gpt-oss. A reply is a series of messages,
//   <|start|>assistant<|channel|>CHANNEL<|message|>BODY<|end|>
// of which the last ends in <|return|> or <|call|> instead. The channel `analysis` is reasoning,
// and `commentary` and `final` are text. With ` to=functions.NAME` after the role or the channel,
// and perhaps `<|constrain|>json`, the body is the arguments of a call.
#pragma once

#include <array>
#include <optional>
#include <string_view>
#include <vector>

#include "text/tokenizer.h"

namespace warploom {

struct ToolFormat;

inline constexpr std::string_view kHarmonyRole = "assistant";
inline constexpr std::string_view kAnalysisChannel = "analysis";
inline constexpr std::string_view kCommentaryChannel = "commentary";
inline constexpr std::string_view kFinalChannel = "final";
inline constexpr std::string_view kRecipientKey = "to=";
inline constexpr std::string_view kFunctionsPrefix = "functions.";

enum class HarmonyMarker { kStart, kChannel, kConstrain, kMessage, kEnd, kCall, kReturn };

// Markers are special tokens, so a text that spells one is only text.
class HarmonyTokens {
 public:
  static std::optional<HarmonyTokens> of(const Tokenizer& tokenizer);  // If it has them all.

  TokenId operator[](HarmonyMarker marker) const { return tokens_[static_cast<size_t>(marker)]; }
  std::optional<HarmonyMarker> marker_of(TokenId token) const;

  // Adds those that end a reply, and removes the one that ends only a message.
  void correct_end_tokens(std::vector<TokenId>& end_tokens) const;

 private:
  std::array<TokenId, static_cast<size_t>(HarmonyMarker::kReturn) + 1> tokens_{};
};

// Where a prompt leaves off.
enum class HarmonyPlace { kBetweenMessages, kAfterRole, kInReasoning, kInText };

HarmonyPlace harmony_place(std::string_view prompt);

struct HarmonySyntax {
  HarmonyTokens tokens;
  HarmonyPlace start = HarmonyPlace::kAfterRole;
};

// For prompts only: replies have a parser and a grammar of their own.
const ToolFormat& harmony_calls();

}  // namespace warploom

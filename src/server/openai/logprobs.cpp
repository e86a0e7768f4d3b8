#include "server/openai/logprobs.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <vector>

namespace warploom::openai {
namespace {

constexpr double kLeastLogprob = -9999;  // OpenAI's stand-in for minus infinity.

// As a double, a float is printed with all the digits that give its bits back.
double finite(float logprob) { return logprob > kLeastLogprob ? logprob : kLeastLogprob; }

std::string bytes_of(const Tokenizer* tokenizer, TokenId token) {
  return tokenizer != nullptr ? tokenizer->token_bytes(token) : "";
}

// Tokens are keys of an object, so those that are no text must not all be spelled alike.
std::string spell(const Tokenizer* tokenizer, TokenId token) {
  std::string bytes = bytes_of(tokenizer, token);
  if (bytes.empty()) return fmt::format("token_id:{}", token);
  if (bytes == tokenizer->token_text(token)) return bytes;
  std::string escaped = "bytes:";
  for (const char byte : bytes) escaped += fmt::format("\\x{:02x}", static_cast<uint8_t>(byte));
  return escaped;
}

Json chat_entry(const Tokenizer* tokenizer, TokenId token, float logprob) {
  const std::string bytes = bytes_of(tokenizer, token);
  return {{"token", spell(tokenizer, token)},
          {"logprob", finite(logprob)},
          {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
}

ptrdiff_t count_characters(std::string_view utf8) {
  return std::ranges::count_if(utf8, [](char byte) { return (byte & 0xc0) != 0x80; });
}

}  // namespace

Json chat_logprobs(const Tokenizer* tokenizer, std::span<const ScoredToken> tokens) {
  Json content = Json::array();
  for (const ScoredToken& scored : tokens) {
    Json& entry = content.emplace_back(chat_entry(tokenizer, scored.token, scored.logprob));
    Json& top = entry["top_logprobs"] = Json::array();
    for (const auto [token, logprob] : scored.top)
      top.push_back(chat_entry(tokenizer, token, logprob));
  }
  return {{"content", std::move(content)}};
}

Json CompletionLogprobs::empty() {
  return {{"tokens", Json::array()},
          {"token_logprobs", Json::array()},
          {"top_logprobs", Json::array()},
          {"text_offset", Json::array()}};
}

void CompletionLogprobs::add_prompt(Json& logprobs, std::string_view text, TokenId first,
                                    std::span<const ScoredToken> rest) {
  logprobs["tokens"].push_back(spell(tokenizer_, first));
  logprobs["token_logprobs"].push_back(nullptr);
  logprobs["top_logprobs"].push_back(nullptr);
  logprobs["text_offset"].push_back(0);

  // Counted back from the end, since a tokenizer may put a token or a space before the text.
  offset_ = count_characters(text);
  for (const ScoredToken& scored : rest) offset_ -= characters(scored.token);
  for (const ScoredToken& scored : rest) {
    add(logprobs, scored, std::max<ptrdiff_t>(offset_, 0));
    offset_ += characters(scored.token);
  }
}

void CompletionLogprobs::add_generated(Json& logprobs, std::span<const ScoredToken> tokens) {
  for (const ScoredToken& scored : tokens) {
    add(logprobs, scored, offset_);
    if (tokenizer_ != nullptr && tokenizer_->is_text(scored.token))
      offset_ += characters(scored.token);
  }
}

void CompletionLogprobs::add(Json& logprobs, const ScoredToken& scored, ptrdiff_t offset) const {
  const std::string chosen = spell(tokenizer_, scored.token);
  Json top = Json::object();
  for (const auto [token, logprob] : scored.top)
    top.emplace(spell(tokenizer_, token), finite(logprob));
  top.emplace(chosen, finite(scored.logprob));
  logprobs["tokens"].push_back(chosen);
  logprobs["token_logprobs"].push_back(finite(scored.logprob));
  logprobs["top_logprobs"].push_back(std::move(top));
  logprobs["text_offset"].push_back(offset);
}

ptrdiff_t CompletionLogprobs::characters(TokenId token) const {
  return count_characters(bytes_of(tokenizer_, token));
}

}  // namespace warploom::openai

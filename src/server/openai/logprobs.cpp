#include "server/openai/logprobs.h"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "server/generation.h"

namespace warploom::openai {
namespace {

std::span<const TokenLogprob> likeliest(const ScoredToken& scored, size_t count) {
  return std::span(scored.top).first(std::min(count, scored.top.size()));
}

ptrdiff_t count_characters(std::string_view utf8) {
  return std::ranges::count_if(utf8, starts_character);
}

}  // namespace

Logprobs::Logprobs(std::optional<int> top, const Field& body, const Tokenizer* tokenizer)
    : top_(top), as_ids_(body["return_tokens_as_token_ids"].boolean(false)), tokenizer_(tokenizer) {
  if (const Field count = body["prompt_logprobs"]) prompt_top_ = count.integer(0, kMaxTopLogprobs);
}

void Logprobs::ask_for(Request& request) const {
  request.sampling.top_logprobs =
      std::max(top_.value_or(kNoLogprobs), prompt_top_.value_or(kNoLogprobs));
  request.prompt_logprobs = of_prompt();
}

JsonText Logprobs::chat_entries(std::span<const ScoredToken> tokens) const {
  JsonText entries = JsonText::list();
  for (const ScoredToken& scored : tokens) {
    JsonText top = JsonText::list();
    for (const auto [token, logprob] : likeliest(scored, *top_)) {
      top.push(chat_entry(token, logprob));
    }
    entries.push(chat_entry(scored.token, scored.logprob).add("top_logprobs", top));
  }
  return entries;
}

JsonText Logprobs::prompt_entries(std::span<const ScoredToken> tokens) const {
  JsonText entries = JsonText::list().push(JsonText());
  for (const ScoredToken& scored : tokens) {
    JsonText entry = JsonText::object();
    const auto add = [&](TokenId token, float logprob, int rank) {
      const JsonText text = tokenizer_ != nullptr ? tokenizer_->token_text(token) : JsonText();
      entry.add(std::to_string(token),
                JsonText::object(
                    {{"logprob", finite(logprob)}, {"rank", rank}, {"decoded_token", text}}));
    };
    add(scored.token, scored.logprob, scored.rank);
    int rank = 0;
    for (const auto [token, logprob] : likeliest(scored, *prompt_top_)) {
      ++rank;
      if (token != scored.token) add(token, logprob, rank);
    }
    entries.push(entry);
  }
  return entries;
}

JsonText Logprobs::completion_lists(const Echo* echo, std::span<const ScoredToken> prompt,
                                    std::span<const ScoredToken> generated,
                                    bool special_tokens_show, ptrdiff_t& offset) const {
  JsonText tokens = JsonText::list();
  JsonText logprobs = JsonText::list();
  JsonText alternatives = JsonText::list();
  JsonText offsets = JsonText::list();
  const auto add = [&](const ScoredToken& scored, bool shows) {
    tokens.push(spell(scored.token));
    logprobs.push(finite(scored.logprob));
    alternatives.push(completion_alternatives(scored));
    offsets.push(std::max<ptrdiff_t>(offset, 0));
    if (shows) offset += count_characters(bytes_of(scored.token));
  };
  if (echo != nullptr) {
    tokens.push(spell(echo->first_token));
    logprobs.push(JsonText());
    alternatives.push(JsonText());
    offsets.push(0);
    // Counted back from the end, since a tokenizer may put a token or a space before the text.
    offset = count_characters(echo->text);
    for (const ScoredToken& scored : prompt) offset -= count_characters(bytes_of(scored.token));
    for (const ScoredToken& scored : prompt) add(scored, true);
  }
  for (const ScoredToken& scored : generated) {
    add(scored,
        tokenizer_ != nullptr && (special_tokens_show || tokenizer_->is_text(scored.token)));
  }
  return JsonText::object()
      .add("tokens", tokens)
      .add("token_logprobs", logprobs)
      .add("top_logprobs", alternatives)
      .add("text_offset", offsets);
}

std::string Logprobs::bytes_of(TokenId token) const {
  return tokenizer_ != nullptr ? tokenizer_->token_bytes(token) : "";
}

// Tokens are keys of an object, so those that are no text must not all be spelled alike.
std::string Logprobs::spell(TokenId token) const {
  std::string bytes = as_ids_ ? "" : bytes_of(token);
  if (bytes.empty()) return fmt::format("token_id:{}", token);
  if (bytes == tokenizer_->token_text(token)) return bytes;
  std::string escaped = "bytes:";
  for (const char byte : bytes) escaped += fmt::format("\\x{:02x}", static_cast<uint8_t>(byte));
  return escaped;
}

JsonText Logprobs::chat_entry(TokenId token, float logprob) const {
  JsonText bytes = JsonText::list();
  for (const char byte : bytes_of(token)) bytes.push(static_cast<uint8_t>(byte));
  return JsonText::object(
      {{"token", spell(token)}, {"logprob", finite(logprob)}, {"bytes", bytes}});
}

// Of tokens that are spelled alike, the likeliest stands for all.
JsonText Logprobs::completion_alternatives(const ScoredToken& scored) const {
  JsonText alternatives = JsonText::object();
  std::vector<std::string> spellings;
  const auto add = [&](TokenId token, float logprob) {
    std::string spelling = spell(token);
    if (std::ranges::find(spellings, spelling) != spellings.end()) return;
    alternatives.add(spelling, finite(logprob));
    spellings.push_back(std::move(spelling));
  };
  for (const auto [token, logprob] : likeliest(scored, *top_)) add(token, logprob);
  add(scored.token, scored.logprob);
  return alternatives;
}

}  // namespace warploom::openai

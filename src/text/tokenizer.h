#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backend/sampling.h"

namespace warploom {

// Tokens such as <s> and <|im_end|>. Encoding adds those that the tokenizer puts around every
// text; those that the text itself spells out are recognised either way.
enum class SpecialTokens { kWithout, kWith };

// A token and the bytes [begin, end) of the text that it came from. Tokens that split a character
// each cover all of it, and one that the tokenizer added covers nothing.
struct TokenSpan {
  TokenId token = 0;
  uint32_t begin = 0;
  uint32_t end = 0;
};

// A checkpoint's tokenizer.json. Any thread may call any method. A model's vocabulary may be larger
// than its tokenizer's, so an id without text is no error: it stands for nothing.
class Tokenizer {
 public:
  static bool exists_in(const std::filesystem::path& folder);

  // Throws InputError when the folder has no tokenizer or a broken one.
  explicit Tokenizer(const std::filesystem::path& folder);
  ~Tokenizer();
  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;

  // Never truncates or pads. A rendered chat has its special tokens already and takes kWithout.
  // Throws InputError unless `text` is UTF-8.
  std::vector<TokenId> encode(std::string_view text, SpecialTokens special) const;
  std::vector<TokenSpan> encode_with_offsets(std::string_view text, SpecialTokens special) const;

  // Valid UTF-8, with U+FFFD for bytes that form no character.
  std::string decode(std::span<const TokenId> tokens, SpecialTokens special) const;

  // What a token, special or not, adds in the middle of a text. Its bytes may be part of a
  // character; its text then has U+FFFD in their place.
  std::string token_bytes(TokenId token) const;
  std::string token_text(TokenId token) const;

  // A piece is a token as the vocabulary spells it, such as "Ġthe" or "<|im_end|>".
  std::string piece(TokenId token) const;  // Empty for an id without text.
  std::optional<TokenId> find_piece(std::string_view piece) const;
  int size() const;  // One more than the largest id.

  // False for special tokens and ids without text, which leave no trace in a reply.
  bool is_text(TokenId token) const;

  // The `eos_token` of tokenizer_config.json, if it names one.
  const std::vector<TokenId>& end_tokens() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace warploom

#include "text/tokenizer.h"

#include <array>
#include <charconv>
#include <cstring>
#include <mutex>
#include <optional>

#include "base/error.h"
#include "checkpoint/model_file.h"
#include "text/bridge.h"
#include "text/tokenizer_config.h"

namespace warploom {
namespace {

constexpr const char* kFile = "tokenizer.json";

// A byte-level vocabulary spells each printable Latin-1 byte as itself, and the 68 others, in
// order, from U+0100 on. This is the way back; -1 marks a character that stands for no byte.
constexpr auto kByteOfCharacter = [] {
  std::array<int, 256 + 68> bytes{};
  bytes.fill(-1);
  int next = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    bytes[printable ? byte : next++] = byte;
  }
  return bytes;
}();

// A piece with any other character is an added token, which stands for itself.
std::string byte_level_bytes(const std::string& piece) {
  std::string bytes;
  for (size_t i = 0; i < piece.size(); ++i) {
    size_t character = static_cast<uint8_t>(piece[i]);
    if (character >= 0xE0) return piece;
    if (character >= 0x80) character = (character & 0x1F) << 6 | (piece[++i] & 0x3F);
    if (character >= kByteOfCharacter.size() || kByteOfCharacter[character] < 0) return piece;
    bytes += static_cast<char>(kByteOfCharacter[character]);
  }
  return bytes;
}

// SentencePiece spells a lone byte as <0x0A>.
std::optional<char> fallback_byte(std::string_view piece) {
  if (piece.size() != 6 || !piece.starts_with("<0x") || !piece.ends_with('>')) return {};
  uint8_t byte = 0;
  if (std::from_chars(&piece[3], &piece[5], byte, 16).ptr != &piece[5]) return {};
  return static_cast<char>(byte);
}

template <typename T>
std::vector<T> encoded(const bridge::Result& result) {
  if (!result.ok) throw InputError("the text cannot be tokenized: {}", result.text);
  std::vector<T> tokens(result.text.size() / sizeof(T));
  if (!tokens.empty())
    std::memcpy(static_cast<void*>(tokens.data()), result.text.data(), result.text.size());
  return tokens;
}

}  // namespace

struct Tokenizer::State {
  bridge::Owned<bridge::Tokenizer> handle;
  bool byte_level = false;
  bool byte_fallback = false;
  std::vector<TokenId> end_tokens;
  std::once_flag sized;
  int size = 0;

  struct Piece {
    std::string spelling;
    bool special = false;
  };

  Piece piece(TokenId token) const {
    Piece found;
    found.spelling =
        bridge::call(bridge::wl_tokenizer_piece, handle.get(), token, &found.special).text;
    return found;
  }
};

bool Tokenizer::exists_in(const std::filesystem::path& folder) { return is_listed(folder / kFile); }

Tokenizer::Tokenizer(const std::filesystem::path& folder) : state_(std::make_unique<State>()) {
  if (!exists_in(folder)) {
    throw InputError(
        "{} has no {}. Copy it from the original model, or write it with transformers: "
        "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)",
        folder.string(), kFile);
  }
  bridge::Tokenizer* handle = nullptr;
  const bridge::Result decoder = bridge::call(
      bridge::wl_tokenizer_new, bridge::borrow(ModelText(folder / kFile).view()), &handle);
  if (!decoder.ok) {
    throw InputError("{} is not a valid tokenizer ({}). Download it again, or save it as UTF-8",
                     (folder / kFile).string(), decoder.text);
  }
  state_->handle.reset(handle);
  state_->byte_level = decoder.text.find(R"("type":"ByteLevel")") != std::string::npos;
  state_->byte_fallback = decoder.text.find(R"("type":"ByteFallback")") != std::string::npos;

  const TokenizerConfig config = read_tokenizer_config(folder);
  if (const auto eos = config.special_tokens.find("eos_token");
      eos != config.special_tokens.end()) {
    if (const auto token = find_piece(eos->second)) state_->end_tokens.push_back(*token);
  }
}

Tokenizer::~Tokenizer() = default;

std::vector<TokenId> Tokenizer::encode(std::string_view text, SpecialTokens special) const {
  return encoded<TokenId>(bridge::call(bridge::wl_tokenizer_encode, state_->handle.get(),
                                       bridge::borrow(text), special == SpecialTokens::kWith));
}

std::vector<TokenSpan> Tokenizer::encode_with_offsets(std::string_view text,
                                                      SpecialTokens special) const {
  static_assert(sizeof(TokenSpan) == 3 * sizeof(uint32_t));
  return encoded<TokenSpan>(bridge::call(bridge::wl_tokenizer_offsets, state_->handle.get(),
                                         bridge::borrow(text), special == SpecialTokens::kWith));
}

std::string Tokenizer::decode(std::span<const TokenId> tokens, SpecialTokens special) const {
  bridge::Result result = bridge::call(bridge::wl_tokenizer_decode, state_->handle.get(),
                                       bridge::Slice<TokenId>{tokens.data(), tokens.size()},
                                       special == SpecialTokens::kWithout);
  if (!result.ok) throw Error("the tokenizer failed to decode: {}", result.text);
  return std::move(result.text);
}

std::string Tokenizer::token_bytes(TokenId token) const {
  const std::string piece = state_->piece(token).spelling;
  if (state_->byte_level) return byte_level_bytes(piece);
  if (const auto byte = fallback_byte(piece); byte && state_->byte_fallback) return {*byte};
  // Decoders treat a text's first token differently, so this is what the token adds after itself.
  const std::array twice{token, token};
  const size_t first_bytes = decode({&token, 1}, SpecialTokens::kWith).size();
  return decode(twice, SpecialTokens::kWith).erase(0, first_bytes);
}

std::string Tokenizer::token_text(TokenId token) const {
  return bridge::valid_utf8(token_bytes(token));
}

std::string Tokenizer::piece(TokenId token) const { return state_->piece(token).spelling; }

std::optional<TokenId> Tokenizer::find_piece(std::string_view piece) const {
  const int64_t id = bridge::wl_tokenizer_id(state_->handle.get(), bridge::borrow(piece));
  return id >= 0 ? std::optional(static_cast<TokenId>(id)) : std::nullopt;
}

int Tokenizer::size() const {
  std::call_once(state_->sized, [&] {
    state_->size = static_cast<int>(bridge::wl_tokenizer_size(state_->handle.get()));
  });
  return state_->size;
}

bool Tokenizer::is_text(TokenId token) const {
  const State::Piece piece = state_->piece(token);
  return !piece.special && !piece.spelling.empty();
}

const std::vector<TokenId>& Tokenizer::end_tokens() const { return state_->end_tokens; }

}  // namespace warploom

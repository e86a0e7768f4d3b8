#include "engine/text_engine.h"

#include <random>

#include "base/error.h"

namespace warploom {
namespace {

std::optional<Tokenizer> open_tokenizer(const std::filesystem::path& folder) {
  if (!Tokenizer::exists_in(folder)) return std::nullopt;
  return std::optional<Tokenizer>(std::in_place, folder);
}

EngineOptions with_end_tokens(EngineOptions options, const std::optional<Tokenizer>& tokenizer) {
  if (tokenizer) options.end_tokens = tokenizer->end_tokens();
  return options;
}

}  // namespace

TextEngine::TextEngine(const EngineOptions& options)
    : tokenizer_(open_tokenizer(options.folder)),
      chat_template_(options.folder),
      engine_(with_end_tokens(options, tokenizer_)) {}

Request TextEngine::new_request() const {
  Request request{.sampling = info().model.default_sampling};
  std::random_device entropy;
  request.sampling.seed = std::uniform_int_distribution<uint64_t>()(entropy);
  return request;
}

std::vector<TokenId> TextEngine::encode(std::string_view text, SpecialTokens special) const {
  const Tokenizer& encoder = require_tokenizer();
  if (text.size() > kMaxPromptBytesPerToken * static_cast<size_t>(info().max_model_len)) {
    throw FieldError("prompt",
                     "the prompt has {} bytes, too many for a context of {} tokens; shorten it",
                     text.size(), info().max_model_len);
  }
  return encoder.encode(text, special);
}

std::vector<TokenId> TextEngine::encode_chat(const nlohmann::ordered_json& variables) const {
  require_tokenizer();
  return encode(chat_template_.render(variables), SpecialTokens::kWithout);
}

const Tokenizer& TextEngine::require_tokenizer() const {
  if (!tokenizer_) {
    throw FieldError("prompt",
                     "the model has no tokenizer.json, so it cannot read text; add the file to its "
                     "folder, or send token ids to /v1/completions");
  }
  return *tokenizer_;
}

}  // namespace warploom

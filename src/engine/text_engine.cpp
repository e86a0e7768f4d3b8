#include "engine/text_engine.h"

#include <algorithm>
#include <future>
#include <iterator>
#include <random>

#include "base/error.h"
#include "text/chat_grammar.h"

namespace warploom {
namespace {

void check_prompt_bytes(size_t bytes, int context_tokens) {
  if (bytes > TextLimit::for_context(context_tokens).bytes) {
    throw FieldError("prompt",
                     "the prompt has {} bytes, too many for the maximum context length of {} "
                     "tokens; shorten it",
                     bytes, context_tokens);
  }
}

size_t message_bytes(const Chat& chat) {
  size_t bytes = 0;
  for (const ChatMessage& message : chat.messages) {
    bytes += message.content.size();
    for (const ToolCall& call : message.tool_calls) bytes += call.arguments.size();
  }
  if (chat.tool_choice == ToolChoice::kNone) return bytes;
  for (const Tool& tool : chat.tools) bytes += tool.description.size() + tool.parameters.size();
  return bytes;
}

}  // namespace

TextEngine::TextEngine(const EngineOptions& options) {
  const std::shared_future<void> text = std::async(std::launch::async, [&] {
    if (Tokenizer::exists_in(options.folder)) grammars_.emplace(tokenizer_.emplace(options.folder));
    dialect_.emplace(options.folder, tokenizer());
  });
  EngineOptions with_end_tokens = options;
  with_end_tokens.correct_end_tokens = [&](std::vector<TokenId>& tokens) {
    text.get();
    if (tokenizer_) std::ranges::copy(tokenizer_->end_tokens(), std::back_inserter(tokens));
    dialect_->correct_end_tokens(tokens);
  };
  try {
    engine_.emplace(with_end_tokens);
  } catch (...) {
    text.get();
    throw;
  }
}

Request TextEngine::new_request() const {
  Request request{.sampling = info().model.default_sampling};
  std::random_device entropy;
  request.sampling.seed = std::uniform_int_distribution<uint64_t>()(entropy);
  return request;
}

std::vector<TokenId> TextEngine::encode(std::string_view text, SpecialTokens special) const {
  const Tokenizer& encoder = require_tokenizer();
  check_prompt_bytes(text.size(), info().max_model_len);
  if (const TextLimit limit = text_limit(); limit.tail_of(text, encoder).size() < text.size()) {
    throw FieldError("prompt",
                     "the prompt has over {} tokens, too many for the maximum context length of "
                     "{} tokens; shorten it",
                     limit.tokens, info().max_model_len);
  }
  return encoder.encode(text, special);
}

std::string TextEngine::decode(std::span<const TokenId> tokens, SpecialTokens special) const {
  if (!tokenizer_) {
    throw FieldError("tokens", "the model has no tokenizer.json; add the file to its folder");
  }
  const int ids = std::max(info().model.vocabulary, tokenizer_->size());
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (tokens[i] >= 0 && tokens[i] < ids) continue;
    throw FieldError("tokens", "tokens[{}] is {}; this model's ids are from 0 to {}", i, tokens[i],
                     ids - 1);
  }
  return tokenizer_->decode(tokens, special);
}

std::shared_ptr<const TokenConstraint> TextEngine::compile(const Grammar& grammar,
                                                           const std::string& field) const {
  if (!grammars_) {
    throw FieldError(field, "{} needs the model's tokenizer.json; add the file to its folder",
                     field);
  }
  return grammars_->compile(grammar, field);
}

ChatPrompt TextEngine::render_chat(const Chat& chat) const {
  try {
    const Tokenizer& encoder = require_tokenizer();
    check_prompt_bytes(message_bytes(chat), info().max_model_len);
    ChatPrompt prompt{dialect_->render(chat)};
    std::vector<TokenId>& tokens = prompt.tokens;
    tokens = encode(prompt.text,
                    chat.add_special_tokens ? SpecialTokens::kWith : SpecialTokens::kWithout);
    if (chat.add_special_tokens && tokens.size() > 1 && tokens[0] == tokens[1] &&
        !encoder.is_text(tokens[0])) {
      tokens.erase(tokens.begin());
    }
    return prompt;
  } catch (const FieldError& error) {
    if (error.field() != "prompt") throw;
    throw FieldError("messages", "{}", error.what());
  }
}

ReplySyntax TextEngine::prepare_chat(const Chat& chat, Request& request) const {
  ChatPrompt prompt = render_chat(chat);
  ReplySyntax syntax = dialect_->reply_syntax(chat, prompt.text);
  request.constraint = chat_constraint(chat, syntax, *tokenizer_, *grammars_);
  request.prompt = std::move(prompt.tokens);
  return syntax;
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

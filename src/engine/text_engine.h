#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/engine.h"
#include "text/chat.h"
#include "text/chat_dialect.h"
#include "text/grammar.h"
#include "text/reply_syntax.h"
#include "text/text_limit.h"
#include "text/tokenizer.h"

namespace warploom {

struct ChatPrompt {
  std::string text;
  std::vector<TokenId> tokens;
};

// An engine with its checkpoint's tokenizer and chat template. Any thread may call any method.
class TextEngine {
 public:
  // The tokenizer and the template load while the weights do. If both fail, their error is thrown.
  explicit TextEngine(const EngineOptions& options);

  Engine& engine() { return *engine_; }
  const Engine& engine() const { return *engine_; }
  const EngineInfo& info() const { return engine_->info(); }

  // Null for a checkpoint without one, which takes and gives token ids only.
  const Tokenizer* tokenizer() const { return tokenizer_ ? &*tokenizer_ : nullptr; }
  TextLimit text_limit() const { return TextLimit::for_context(info().max_model_len); }
  bool can_chat() const { return dialect_->has_template(); }

  // A request with the model's default sampling and a fresh seed.
  Request new_request() const;

  // These throw InputError.
  std::vector<TokenId> encode(std::string_view text, SpecialTokens special) const;
  std::string decode(std::span<const TokenId> tokens, SpecialTokens special) const;

  // For Request::constraint of a plain completion. Throws FieldError, naming `field`.
  std::shared_ptr<const TokenConstraint> compile(const Grammar& grammar,
                                                 const std::string& field) const;

  // The prompt alone, as for counting tokens. Throws FieldError, naming `messages`, `tools`,
  // `tool_choice` or `chat_template_kwargs`.
  ChatPrompt render_chat(const Chat& chat) const;

  // Sets the request's prompt and constraint, and gives ReplyOptions::syntax. Throws like
  // render_chat, and may also name `chat.format_field`.
  [[nodiscard]] ReplySyntax prepare_chat(const Chat& chat, Request& request) const;

 private:
  const Tokenizer& require_tokenizer() const;

  std::optional<Tokenizer> tokenizer_;
  std::optional<GrammarCompiler> grammars_;
  std::optional<ChatDialect> dialect_;  // These two are absent only during construction.
  std::optional<Engine> engine_;
};

}  // namespace warploom

#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string_view>
#include <vector>

#include "engine/engine.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace warploom {

// A longer text than this for each token of the context is refused without being tokenized.
inline constexpr size_t kMaxPromptBytesPerToken = 64;

// An engine with its checkpoint's tokenizer and chat template. Any thread may call any method.
class TextEngine {
 public:
  explicit TextEngine(const EngineOptions& options);

  Engine& engine() { return engine_; }
  const EngineInfo& info() const { return engine_.info(); }

  // Null for a checkpoint without one, which takes and gives token ids only.
  const Tokenizer* tokenizer() const { return tokenizer_ ? &*tokenizer_ : nullptr; }
  bool can_chat() const { return chat_template_.exists(); }

  // A request with the model's default sampling and a fresh seed.
  Request new_request() const;

  // Both throw InputError. `variables` are those of ChatTemplate::render.
  std::vector<TokenId> encode(std::string_view text, SpecialTokens special) const;
  std::vector<TokenId> encode_chat(const nlohmann::ordered_json& variables) const;

 private:
  const Tokenizer& require_tokenizer() const;

  std::optional<Tokenizer> tokenizer_;
  ChatTemplate chat_template_;
  Engine engine_;
};

}  // namespace warploom

#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat.h"
#include "text/reply_syntax.h"

namespace warploom {

inline constexpr size_t kMaxTools = 1024;

// How one checkpoint chats: the shape in which its template wants messages, and how the model
// writes reasoning and tool calls. All of it is found out from the template. Any thread may call
// any method.
class ChatDialect {
 public:
  // Throws like ChatTemplate's. `tokenizer` is the checkpoint's, or null. It is not kept.
  explicit ChatDialect(const std::filesystem::path& folder, const Tokenizer* tokenizer = nullptr);
  ~ChatDialect();
  ChatDialect(const ChatDialect&) = delete;
  ChatDialect& operator=(const ChatDialect&) = delete;

  bool has_template() const;

  // Makes the checkpoint's end tokens those that its format needs.
  void correct_end_tokens(std::vector<TokenId>& end_tokens) const;

  // The prompt's text. Throws FieldError.
  std::string render(const Chat& chat) const;

  // Of the reply to `prompt`, which render() made of `chat`.
  ReplySyntax reply_syntax(const Chat& chat, std::string_view prompt) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace warploom

#pragma once

#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace warploom {

// A checkpoint's Jinja chat template, rendered as `transformers` renders it. Any thread may call
// any method.
class ChatTemplate {
 public:
  // A template that is missing or does not parse fails only in render(): the model can still
  // complete plain text. Throws InputError for a JSON file that cannot be read.
  explicit ChatTemplate(const std::filesystem::path& folder);
  ~ChatTemplate();
  ChatTemplate(const ChatTemplate&) = delete;
  ChatTemplate& operator=(const ChatTemplate&) = delete;

  bool exists() const;
  bool mentions(std::string_view text) const;  // Anywhere in its source.

  // `variables` is an object with `messages`, and optionally `tools`, `documents`,
  // `add_generation_prompt` (true unless given) and anything else that the template reads. The
  // tokenizer's special tokens join it. Encode the result with SpecialTokens::kWithout.
  // Throws InputError when there is no template, or it refuses the messages or fails on them.
  std::string render(const nlohmann::ordered_json& variables) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace warploom

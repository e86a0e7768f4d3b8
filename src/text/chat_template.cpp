#include "text/chat_template.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/bridge.h"
#include "text/template_functions.h"
#include "text/tokenizer_config.h"

namespace warploom {
namespace {

bool host_function(bridge::Bytes name, bridge::Bytes arguments, bridge::Output out) noexcept {
  try {
    const std::string text = call_template_function(bridge::view(name), bridge::view(arguments));
    out.write(out.context, bridge::borrow(text));
    return true;
  } catch (const std::exception& error) {
    out.write(out.context, bridge::borrow(error.what()));
    return false;
  }
}

// Jinja reads every kind of line end as \n.
std::string with_unix_line_ends(std::string_view source) {
  std::string result;
  for (size_t i = 0; i < source.size(); ++i) {
    if (source.substr(i, 2) != "\r\n") result += source[i] == '\r' ? '\n' : source[i];
  }
  return result;
}

// `transformers` adds a block, {% generation %}, that marks text for training and renders as its
// body. So does {% with %}.
std::string without_generation_blocks(std::string source) {
  constexpr std::string_view kPadding = "-+ \t\n";
  for (size_t at = source.find("{%"); at != std::string::npos; at = source.find("{%", at + 2)) {
    const size_t start = std::min(source.find_first_not_of(kPadding, at + 2), source.size());
    const size_t length = source.find_first_of("-+ \t\n%", start) - start;
    const std::string_view tag = std::string_view(source).substr(start, length);
    if (tag == "generation" || tag == "endgeneration") {
      source.replace(start, length, tag == "generation" ? "with" : "endwith");
    }
  }
  return source;
}

struct Compiled {
  bridge::Owned<bridge::Template> handle;
  std::string error;  // Without a handle.
};

Compiled compile(const std::string& stored) {
  const std::string source = without_generation_blocks(with_unix_line_ends(stored));
  bridge::Template* handle = nullptr;
  const bridge::Result result =
      bridge::call(bridge::wl_template_new, bridge::borrow(source), &host_function, &handle);
  return {bridge::Owned<bridge::Template>(handle), result.text};
}

}  // namespace

struct ChatTemplate::State {
  std::string folder;
  std::string default_file;
  std::string sources;
  std::map<std::string, Compiled> templates;
  nlohmann::ordered_json defaults = {
      {"tools", nullptr}, {"documents", nullptr}, {"add_generation_prompt", true}};
};

ChatTemplate::ChatTemplate(const std::filesystem::path& folder)
    : state_(std::make_unique<State>()) {
  const TokenizerConfig config = read_tokenizer_config(folder);
  state_->folder = folder.string();
  state_->default_file = config.template_file.string();
  for (const auto& [name, token] : config.special_tokens) state_->defaults[name] = token;
  for (const auto& [name, source] : config.chat_templates) {
    state_->sources += source;
    state_->templates[name] = compile(source);
  }
}

ChatTemplate::~ChatTemplate() = default;

bool ChatTemplate::exists() const { return state_->templates.contains("default"); }

bool ChatTemplate::mentions(std::string_view text) const {
  return state_->sources.find(text) != std::string::npos;
}

std::string ChatTemplate::render(const nlohmann::ordered_json& variables) const {
  nlohmann::ordered_json all = state_->defaults;
  all.update(variables);

  const bool tool_use = !all["tools"].is_null() && state_->templates.contains("tool_use");
  if (!tool_use && !exists()) {
    throw InputError(
        "the model has no chat template. Give it a plain prompt instead, use its instruction-tuned "
        "variant, or put a chat_template.jinja into {}",
        state_->folder);
  }
  const Compiled& chosen = state_->templates.at(tool_use ? "tool_use" : "default");
  if (!chosen.handle) {
    throw InputError("the {} template in {} does not parse: {}. Correct it or download it again",
                     tool_use ? "tool_use" : "chat",
                     tool_use ? state_->folder : state_->default_file, chosen.error);
  }

  const std::string json = all.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  bridge::Result result =
      bridge::call(bridge::wl_template_render, chosen.handle.get(), bridge::borrow(json));
  if (!result.ok) {
    throw InputError("the model's chat template rejects these messages: {}", result.text);
  }
  return std::move(result.text);
}

}  // namespace warploom

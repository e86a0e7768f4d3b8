#include "text/chat_dialect.h"

#include <set>

#include "base/error.h"
#include "text/call_pattern.h"
#include "text/chat_prompt.h"
#include "text/tool_schema.h"

namespace warploom {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

// Templates are programs, so we learn what one needs by trying small chats on it.
class Prober {
 public:
  Prober(const ChatTemplate& chat_template, bool harmony)
      : template_(chat_template), harmony_(harmony) {}

  TemplateNeeds needs() const {
    TemplateNeeds found = call_needs();
    const ChatMessage system{.role = ChatRole::kSystem, .content = "probe_system"};
    // A template that renders nothing at all has another fault than its roles.
    found.has_system_role = shows({.messages = {system, question_}}, found, system.content) ||
                            render({.messages = {question_}}, found).empty();
    found.one_system_message =
        found.has_system_role && render({.messages = {system, system, question_}}, found).empty();
    found.has_developer_role =
        template_.mentions("'developer'") || template_.mentions("\"developer\"");
    found.reasoning_in_content =
        template_.mentions("[/THINK]") && !template_.mentions("reasoning_content");
    if (found.writes_calls) {
      found.lists_tools = shows({.messages = {question_}, .tools = {tool_}}, found, tool_.name);
      found.one_call_a_message = render(chat_with_calls(2), found).empty();
      found.text_apart_from_calls = puts_text_behind_results(found);
    }
    found.one_call_a_message |= harmony_;  // Its template drops the others in silence.
    return found;
  }

 private:
  // The first shape of message of which the template makes a call in a format that we know.
  TemplateNeeds call_needs() const {
    const std::span<const ToolFormat> formats =
        harmony_ ? std::span(&harmony_calls(), 1) : tool_formats();
    for (const bool null_content : {false, true}) {
      for (const bool as_text : {false, true}) {
        TemplateNeeds trial{.writes_calls = true,
                            .lists_tools = true,
                            .arguments_as_text = as_text,
                            .null_beside_calls = null_content,
                            .harmony = harmony_};
        const std::string text = render(chat_with_calls(1), trial);
        for (const ToolFormat& format : formats) {
          trial.calls = &format;
          if (has_call(text, format)) return trial;
        }
      }
    }
    const TemplateNeeds phi{.calls = &phi_calls(), .tools_on_system_message = true};
    if (shows({.messages = {question_}, .tools = {tool_}}, phi, "<|tool|>[{")) return phi;
    return {.calls = &formats.front(), .harmony = harmony_};
  }

  bool puts_text_behind_results(const TemplateNeeds& trial) const {
    Chat chat = chat_with_calls(1);
    chat.messages[1].content = "probe_text";
    chat.messages[2].content = "probe_result";
    const std::string text = render(chat, trial);
    return text.find("probe_text", text.find("probe_result")) != kNowhere;
  }

  bool has_call(std::string_view text, const ToolFormat& format) const {
    std::string_view key = R"({"probe_key")";
    if (format.has_xml_arguments()) key = " <parameter=probe_key>";
    if (format.has_gemma_arguments()) key = "{probe_key";
    for (const std::string& head : format.first_heads) {
      if (is_bare(head) && &head != &format.first_heads.front()) continue;
      for (size_t at = text.find(head.front()); at != kNowhere;
           at = text.find(head.front(), at + 1)) {
        const PatternMatch found = match_start(head, text.substr(at));
        if (found.name != tool_.name) continue;
        const std::string_view arguments =
            found.arguments.empty() ? text.substr(at + found.length) : found.arguments;
        if (match_start(key, arguments).outcome == PatternMatch::Outcome::kYes) return true;
      }
    }
    return false;
  }

  Chat chat_with_calls(int count) const {
    Chat chat{.messages = {question_, {.role = ChatRole::kAssistant}}, .tools = {tool_}};
    for (int i = 0; i < count; ++i) {
      const std::string id = fmt::format("{:0{}}", i, kShortIdLength);
      chat.messages[1].tool_calls.push_back({id, tool_.name, R"({"probe_key": 1})"});
      chat.messages.push_back({.role = ChatRole::kTool, .content = "2", .tool_call_id = id});
    }
    return chat;
  }

  std::string render(const Chat& chat, const TemplateNeeds& trial) const {
    try {
      return render_prompt(chat, template_, trial);
    } catch (const InputError&) {
      return {};
    }
  }

  bool shows(const Chat& chat, const TemplateNeeds& trial, std::string_view text) const {
    return render(chat, trial).find(text) != kNowhere;
  }

  const ChatTemplate& template_;
  bool harmony_;
  ChatMessage question_{.content = "Hello"};
  Tool tool_{.name = "probe_tool",
             .description = "A tool.",
             .parameters = R"({"type": "object", "required": ["probe_key"], "properties":
                               {"probe_key": {"type": "integer", "description": "A number."}}})"};
};

void check(const Chat& chat) {
  if (chat.messages.empty()) throw FieldError("messages", "messages is empty; give at least one");
  if (chat.tools.size() > kMaxTools) {
    throw FieldError("tools", "there are {} tools; give at most {}", chat.tools.size(), kMaxTools);
  }
  std::set<std::string_view> names;
  for (const Tool& tool : chat.tools) {
    if (!is_tool_name(tool.name)) {
      throw FieldError("tools",
                       "the name of tools[{}] must have 1 to {} bytes, and no white space, quotes, "
                       "brackets or backslashes",
                       names.size(), kMaxToolNameBytes);
    }
    if (!names.insert(tool.name).second) {
      throw FieldError("tools", "two tools are named {}; rename one", tool.name);
    }
    arguments_schema(tool);
  }
  if (chat.tool_choice == ToolChoice::kRequired && names.empty()) {
    throw FieldError("tool_choice", "tool_choice asks for a call, but there are no tools");
  }
  if (chat.tool_choice == ToolChoice::kNamed && !names.contains(chat.chosen_tool)) {
    throw FieldError("tool_choice", "tool_choice names {:.256}, which is not one of the tools",
                     chat.chosen_tool);
  }
}

void set_reasoning(const ReasoningFormat& format, const Chat& chat, std::string_view prompt,
                   ReplySyntax& syntax) {
  prompt = prompt.substr(0, prompt.find_last_not_of(kWhiteSpace) + 1);
  bool open = prompt.ends_with(format.open);
  bool over = prompt.ends_with(format.close);
  if (chat.end == PromptEnd::kOpenMessage) {
    const std::string& begun = chat.messages.back().content;
    open = open || (begun.find(format.open) != kNowhere && begun.find(format.close) == kNowhere);
    over = over || (!open && !begun.empty());
  }
  if (!over) syntax.reasoning = &format;
  syntax.starts_in_reasoning = open;
}

std::optional<HarmonyTokens> find_harmony(const ChatTemplate& chat_template,
                                          const Tokenizer* tokenizer) {
  if (tokenizer == nullptr || !chat_template.mentions("<|channel|>")) return std::nullopt;
  return HarmonyTokens::of(*tokenizer);
}

}  // namespace

struct ChatDialect::State {
  State(const std::filesystem::path& folder, const Tokenizer* tokenizer)
      : chat_template(folder),
        harmony(find_harmony(chat_template, tokenizer)),
        needs(Prober(chat_template, harmony.has_value()).needs()) {
    if (harmony) return;
    const auto add_end = [&](std::string_view piece) {
      if (tokenizer == nullptr || piece.empty()) return;
      if (const std::optional<TokenId> token = tokenizer->find_piece(piece)) ends.push_back(*token);
    };
    add_end(needs.calls->end_token);
    // Gemma's and Phi's configs do not always list what ends a turn.
    for (const char* piece : {"<end_of_turn>", "<turn|>", "<|end|>"}) {
      if (chat_template.mentions(piece)) add_end(piece);
    }
    for (const ReasoningFormat& format : reasoning_formats()) {
      if (chat_template.mentions(format.open) || chat_template.mentions(format.close)) {
        reasoning = &format;
      }
    }
  }

  ChatTemplate chat_template;
  std::optional<HarmonyTokens> harmony;
  TemplateNeeds needs;
  const ReasoningFormat* reasoning = nullptr;
  std::vector<TokenId> ends;  // Besides those of the configs.
};

ChatDialect::ChatDialect(const std::filesystem::path& folder, const Tokenizer* tokenizer)
    : state_(std::make_unique<State>(folder, tokenizer)) {}

ChatDialect::~ChatDialect() = default;

bool ChatDialect::has_template() const { return state_->chat_template.exists(); }

void ChatDialect::correct_end_tokens(std::vector<TokenId>& end_tokens) const {
  if (const auto& harmony = state_->harmony) harmony->correct_end_tokens(end_tokens);
  end_tokens.insert(end_tokens.end(), state_->ends.begin(), state_->ends.end());
}

std::string ChatDialect::render(const Chat& chat) const {
  check(chat);
  return render_prompt(chat, state_->chat_template, state_->needs);
}

ReplySyntax ChatDialect::reply_syntax(const Chat& chat, std::string_view prompt) const {
  ReplySyntax syntax;
  if (const auto& tokens = state_->harmony) syntax.harmony = {*tokens, harmony_place(prompt)};
  if (state_->reasoning != nullptr) set_reasoning(*state_->reasoning, chat, prompt, syntax);
  if (chat.tools.empty() || chat.tool_choice == ToolChoice::kNone) return syntax;

  syntax.calls = state_->needs.calls;
  auto tools = std::make_shared<ToolTypes>();
  for (const Tool& tool : chat.tools) {
    ParameterTypes& types = (*tools)[tool.name];
    if (!syntax.calls->has_xml_arguments()) continue;
    for (ToolParameter& parameter : tool_parameters(tool).list) {
      types[parameter.name] = std::move(parameter.types);
    }
  }
  syntax.tools = std::move(tools);
  // A model that knows only single calls is not made to choose between stopping and a second one.
  const bool constrained = chat.tool_choice != ToolChoice::kAuto || chat.format;
  syntax.parallel_calls = chat.parallel_tool_calls && chat.tool_choice != ToolChoice::kNamed &&
                          !(constrained && state_->needs.one_call_a_message);
  syntax.calls_after_text = !chat.format || chat.tool_choice != ToolChoice::kAuto;
  return syntax;
}

}  // namespace warploom

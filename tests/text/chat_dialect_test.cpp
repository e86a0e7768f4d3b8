#include "text/chat_dialect.h"

#include "text/parsed_reply.h"

namespace warploom {
namespace {

using enum ChatRole;
using testing::HasSubstr;
using testing::Not;

// data/generate.py has the same chat.
Chat conversation() {
  return {.messages = {{.role = kDeveloper, .content = "Be brief."},
                       {.content = "Weather?"},
                       {.role = kAssistant,
                        .reasoning = "Hm.",
                        .tool_calls = {{"aaaaaaaa1", "weather", R"({"city": "Zürich", "days": 2})"},
                                       {"bbbbbbbb2", "now", ""}}},
                       {.role = kTool, .content = "Rain", .tool_call_id = "aaaaaaaa1"},
                       {.role = kTool, .content = "Noon", .tool_call_id = "bbbbbbbb2"},
                       {.role = kAssistant, .content = "It rains "}},
          .tools = {{"weather", "Forecast",
                     R"({"type": "object", "properties": {"city": {"type": "string"}}})"},
                    {"now", "", "{}"}}};
}

class Dialect : public testing::Test {
 protected:
  std::string render(const std::string& name) const {
    return ChatDialect(with_template(model, name)).render(chat);
  }

  ReplySyntax syntax(const std::string& name) const {
    return ChatDialect(with_template(model, name)).reply_syntax(chat, render(name));
  }

  std::string both_endings(const std::string& name) {
    chat.end = PromptEnd::kNewReply;
    const std::string new_reply = render(name);
    chat.end = PromptEnd::kOpenMessage;
    return new_reply + "\n=====\n" + render(name) + "|\n";
  }

  const ModelFolder model;
  Chat chat = conversation();
};

TEST_F(Dialect, FindsEachFormatInItsTemplate) {
  for (const std::string& name : tool_format_names()) EXPECT_EQ(syntax(name).calls->name, name);
  EXPECT_EQ(syntax("plain").calls->name, "qwen");
  chat.tool_choice = ToolChoice::kNone;
  EXPECT_EQ(syntax("qwen").calls, nullptr);
}

TEST_F(Dialect, RendersAsTransformersDoes) {
  chat.tool_choice = ToolChoice::kNone;  // So that we add no description of our own.
  for (const std::string& name : tool_format_names()) {
    EXPECT_EQ(both_endings(name), read_chat_data(name + ".txt")) << name;
  }
  chat.messages.erase(chat.messages.begin() + 2, chat.messages.end() - 1);
  EXPECT_EQ(both_endings("plain"), read_chat_data("plain.txt"));
}

TEST_F(Dialect, DescribesToolsOnlyIfTheTemplateDoesNot) {
  EXPECT_THAT(render("qwen"), Not(HasSubstr("<tools>")));
  EXPECT_THAT(render("deepseek_v31"), HasSubstr("Forecast"));
  EXPECT_THAT(render("deepseek_v31"), HasSubstr("<｜tool▁call▁begin｜>TOOL_NAME<｜tool▁sep｜>"));
  EXPECT_THAT(render("plain"), testing::StartsWith("system: Be brief.\n\nYou can call"));
  EXPECT_THAT(render("plain"), HasSubstr(R"(assistant: <tool_call>
{"name": "weather", "arguments": {"city": "Zürich", "days": 2}}
</tool_call>
<tool_call>
{"name": "now", "arguments": {}}
</tool_call></s>
user: <tool_response>
Rain
</tool_response>
<tool_response>
Noon
</tool_response></s>)"));
}

TEST_F(Dialect, DescribesToolsToTheUserIfThereIsNoSystemRole) {
  model.write("chat_template.jinja",
              "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}"
              "{{ m.role }}: {{ m.content }}{% endfor %}");
  chat.messages = {{.content = "Hi"}};
  EXPECT_THAT(ChatDialect(model.path()).render(chat), testing::StartsWith("user: You can call"));
}

TEST_F(Dialect, ShortensIdsSoThatCallsStillMatchResults) {
  chat.messages[2].tool_calls[0].id = chat.messages[3].tool_call_id = "call_of_another_server";
  const std::string prompt = render("mistral_list");
  const std::string id = prompt.substr(prompt.find(R"("id": ")") + 7, kShortIdLength);
  EXPECT_THAT(prompt, HasSubstr("result of " + id + ": Rain"));
}

TEST_F(Dialect, KeepsArgumentsThatAreNoObjectAsText) {
  for (const std::string& arguments : {std::string("{cut"), "{\"a\":" + std::string(100000, '[') +
                                                                std::string(100000, ']') + "}"}) {
    chat.messages[2].tool_calls[0].arguments = arguments;
    EXPECT_THAT(render("qwen"), HasSubstr(R"("arguments": "{)"));
  }
}

TEST_F(Dialect, SeesWhetherThePromptOpensOrClosesReasoning) {
  EXPECT_EQ(syntax("llama").reasoning, nullptr);
  EXPECT_EQ(syntax("mistral").reasoning->open, "[THINK]");
  EXPECT_NE(syntax("qwen").reasoning, nullptr);
  EXPECT_FALSE(syntax("qwen").starts_in_reasoning);
  EXPECT_TRUE(syntax("deepseek_v3").starts_in_reasoning);
  EXPECT_EQ(syntax("deepseek_v31").reasoning, nullptr);
  chat.thinking = true;
  EXPECT_TRUE(syntax("deepseek_v31").starts_in_reasoning);
  chat.variables = R"({"enable_thinking": false})";
  EXPECT_EQ(syntax("qwen").reasoning, nullptr);
  chat.end = PromptEnd::kOpenMessage;
  EXPECT_EQ(syntax("deepseek_v3").reasoning, nullptr);
  chat.messages.back().content = "<think>So";
  EXPECT_TRUE(syntax("deepseek_v3").starts_in_reasoning);
}

TEST_F(Dialect, NamesTheFieldThatIsWrong) {
  const auto field_after = [&](const auto& change) -> std::string {
    chat = conversation();
    change();
    try {
      return render("qwen");
    } catch (const FieldError& error) {
      return error.field();
    }
  };
  EXPECT_EQ(field_after([&] { chat.messages.clear(); }), "messages");
  EXPECT_EQ(field_after([&] { chat.tools[0].name = "a\"b"; }), "tools");
  EXPECT_EQ(field_after([&] { chat.tools[0].name = "now"; }), "tools");
  EXPECT_EQ(field_after([&] { chat.tools[0].parameters = "[]"; }), "tools");
  EXPECT_EQ(field_after([&] { chat.tool_choice = ToolChoice::kNamed; }), "tool_choice");
  EXPECT_EQ(field_after([&] { chat.variables = "7"; }), "chat_template_kwargs");
}

}  // namespace
}  // namespace warploom

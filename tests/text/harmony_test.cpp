#include "text/harmony.h"

#include <map>
#include <random>
#include <set>

#include "text/chat_dialect.h"
#include "text/chat_grammar.h"
#include "text/json_text.h"
#include "text/matched_reply.h"
#include "text/parsed_reply.h"
#include "text/reply_reader.h"

namespace warploom {
namespace {

using enum ChatRole;
using testing::HasSubstr;
using Tokens = std::vector<TokenId>;

const std::string kNext = "<|end|><|start|>assistant";
const std::string kThought = "<|channel|>analysis<|message|>Hm, é." + kNext;
const std::string kFinal = "<|channel|>final<|message|>";
const std::string kCall = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>";
const std::string kArguments = R"({"city": "Zü\"}"})";
const std::string kCalled = "call(weather) with(" + kArguments + ")";
// As the model, its template and OpenAI's library write them.
const std::vector<std::string> kCallHeaders{
    kCall,
    "<|channel|>commentary to=functions.weather<|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.weather json<|message|>",
    "<|channel|>commentary to=functions.weather<|message|>",
    " to=functions.weather<|channel|>commentary json<|message|>",
    " to=functions.weather<|channel|>commentary <|constrain|>json<|message|>"};

class Harmony : public testing::Test {
 protected:
  ReplySyntax syntax() const { return dialect.reply_syntax(chat, dialect.render(chat)); }

  Tokens encode(const std::string& text) const {
    return tokenizer.encode(text, SpecialTokens::kWithout);
  }

  // Each byte of a text as a token of its own.
  Tokens in_bytes(const Tokens& tokens) const {
    std::map<std::string, TokenId> by_bytes;
    for (TokenId token = 0; token < tokenizer.size(); ++token) {
      by_bytes.emplace(tokenizer.token_bytes(token), token);
    }
    Tokens split;
    for (const TokenId token : tokens) {
      if (!tokenizer.is_text(token)) {
        split.push_back(token);
        continue;
      }
      for (const char byte : tokenizer.token_bytes(token)) split.push_back(by_bytes.at({byte}));
    }
    return split;
  }

  ParsedReply read(const Tokens& tokens) const {
    ReplyReader reader(tokenizer, syntax(), StopStrings(stop_strings));
    ParsedReply reply;
    for (const TokenId token : tokens) {
      if (!reader.ended()) reply.add(reader.add(token));
    }
    reply.add(reader.finish());
    reply.called_tools = reader.called_tools();
    return reply;
  }

  // Each text between markers comes whole, but for the one that holds byte `cut`.
  std::string parse_cut_at(const ReplySyntax& reply_syntax, const Tokens& bytes, size_t cut) const {
    HarmonyParser parser(reply_syntax);
    ParsedReply reply;
    std::string text;
    for (size_t i = 0; i < bytes.size(); ++i) {
      const auto marker = reply_syntax.harmony.value().tokens.marker_of(bytes[i]);
      if (marker || i == cut) reply.add(parser.add(std::exchange(text, {})));
      if (marker) {
        reply.add(parser.add(*marker));
      } else {
        text += tokenizer.token_bytes(bytes[i]);
      }
    }
    reply.add(parser.add(text));
    reply.add(parser.finish());
    return reply.summary();
  }

  // Fails unless the parts are the same however the text is cut.
  std::string parse(const std::string& text) const {
    const std::string whole = read(encode(text)).summary();
    const Tokens bytes = in_bytes(encode(text));
    EXPECT_EQ(read(bytes).summary(), whole);
    const ReplySyntax reply_syntax = syntax();
    for (size_t cut = 0; stop_strings.empty() && cut < bytes.size(); ++cut) {
      EXPECT_EQ(parse_cut_at(reply_syntax, bytes, cut), whole) << "cut at " << cut;
    }
    return whole;
  }

  std::shared_ptr<const TokenConstraint> constraint() const {
    return chat_constraint(chat, syntax(), tokenizer, compiler);
  }

  bool accepts(const std::string& text) const {
    return is_whole_reply(*constraint(), tokenizer, text);
  }

  const ModelFolder model;
  const Tokenizer tokenizer{[this] {
    std::filesystem::copy(data_folder() / "markers", model.path());
    return with_template(model, "harmony");
  }()};
  const ChatDialect dialect{model.path(), &tokenizer};
  const GrammarCompiler compiler{tokenizer};
  Chat chat{.messages = {{.content = "Hi"}},
            .tools = {{"weather", "",
                       R"({"properties": {"city": {"type": "string", "maxLength": 4}},
                           "required": ["city"]})"},
                      {"weather2"}}};
  std::vector<std::string> stop_strings;
};

TEST_F(Harmony, NeedsBothItsTemplateAndItsTokens) {
  EXPECT_TRUE(syntax().harmony);
  const Tokenizer plain(data_folder() / "byte_level");
  EXPECT_FALSE(ChatDialect(model.path(), &plain).reply_syntax(chat, "").harmony);
  EXPECT_FALSE(
      ChatDialect(with_template(model, "qwen"), &tokenizer).reply_syntax(chat, "").harmony);
}

TEST_F(Harmony, AReplyEndsAtACallOrAReturnButNotWithAMessage) {
  Tokens end_tokens = encode("</s><|end|>");
  dialect.correct_end_tokens(end_tokens);
  EXPECT_EQ(end_tokens, encode("</s><|return|><|call|>"));
}

TEST_F(Harmony, InAnyOtherTemplateTheEndOfAMessageEndsTheReply) {
  model.write("chat_template.jinja",
              "{% for message in messages %}{{ message.content }}<|end|>{% endfor %}");
  Tokens end_tokens = encode("</s>");
  ChatDialect(model.path(), &tokenizer).correct_end_tokens(end_tokens);
  EXPECT_EQ(end_tokens, encode("</s><|end|>"));
}

TEST_F(Harmony, ChannelsBecomeReasoningAndText) {
  EXPECT_EQ(parse(kThought + kFinal + " Hello 😀\n<|return|>"),
            "reasoning(Hm, é.) text( Hello 😀\n)");
  EXPECT_EQ(parse("<|channel|>final <|constrain|>json<|message|>{}<|return|>"), "text({})");
  EXPECT_EQ(
      parse(kThought + "<|channel|>commentary<|message|>So" + kNext + kThought + kFinal + "ab"),
      "reasoning(Hm, é.) text(So) reasoning(\n\nHm, é.) text(\n\nab)");
}

TEST_F(Harmony, ARecipientMakesACall) {
  for (const std::string& header : kCallHeaders) {
    const std::string call = header + kArguments + "<|call|>";
    EXPECT_EQ(parse(call), kCalled) << header;
    EXPECT_EQ(parse(kThought + call), "reasoning(Hm, é.) " + kCalled) << header;
    EXPECT_TRUE(read(encode(call)).called_tools) << header;
  }
  EXPECT_EQ(parse("<|channel|>analysis to=weather<|message|> " + kArguments), kCalled);
  EXPECT_EQ(parse("<|channel|>commentary<|message|>Wait." + kNext + kCall + "<|call|>"),
            "text(Wait.) call(weather) with({})");
}

TEST_F(Harmony, ASecondCallEndsTheReplyIfItIsNotAllowed) {
  const std::string calls = kCall + kArguments + kNext + kCall + "{}<|call|>";
  EXPECT_EQ(parse(calls), kCalled + " call(weather) with({})");
  chat.parallel_tool_calls = false;
  EXPECT_EQ(parse(calls), kCalled);
}

TEST_F(Harmony, WhatIsNoCallIsKept) {
  EXPECT_EQ(parse("<|channel|>analysis to=python code<|message|>1+1<|call|>"),
            "reasoning(to=python code\n1+1)");
  EXPECT_EQ(parse(kCall + "Rome<|call|>"), "text(to=functions.weather json\nRome)");
  chat.tools.clear();
  EXPECT_EQ(parse(kCall + "{}<|call|>"), "text(to=functions.weather json\n{})");
}

TEST_F(Harmony, MissingMarkersLoseNoText) {
  EXPECT_EQ(parse(" to be, or not<|return|>"), "text( to be, or not)");
  EXPECT_EQ(parse("<|channel|>final Hello world<|return|>"), "text(Hello world)");
  EXPECT_EQ(parse("<|channel|>analysis<|message|>Hm" + kFinal + "ab"), "reasoning(Hm) text(ab)");
  const std::string essay(700, 'x');
  EXPECT_EQ(parse("<|channel|>final " + essay), "text(" + essay + ")");
}

TEST_F(Harmony, TextThatSpellsAMarkerIsText) {
  Tokens tokens = encode(kFinal + "<|");
  for (const TokenId token : encode("end|>")) tokens.push_back(token);
  EXPECT_EQ(read(tokens).summary(), "text(<|end|>)");
}

TEST_F(Harmony, ACutReplyShowsNoFramingAndHasNoWholeCall) {
  const Tokens answer = in_bytes(encode(kThought + kFinal));
  for (auto end = answer.begin(); end != answer.end(); ++end) {
    EXPECT_THAT(read({answer.begin(), end}).summary(), testing::Not(HasSubstr("text")));
  }
  const Tokens call = in_bytes(encode(kCall + kArguments));
  for (auto end = call.begin(); end != call.end(); ++end) {
    EXPECT_FALSE(read({call.begin(), end}).called_tools);
  }
  EXPECT_EQ(parse(kCall + R"({"ci)"), R"(call(weather) with({"ci))");
}

TEST_F(Harmony, StopStringsApplyInsideOneBody) {
  stop_strings = {"final", "assistant", ".w", ".H", "stop"};
  EXPECT_EQ(parse(kThought + kFinal + "Hello stop world"), "reasoning(Hm, é.) text(Hello )");
  for (const std::string& header : kCallHeaders) EXPECT_EQ(parse(header + kArguments), kCalled);
  stop_strings = {"=x", ","};
  EXPECT_EQ(parse(kCallHeaders.back() + kArguments), kCalled);
  EXPECT_EQ(parse(kThought + kFinal + "Hello"), "reasoning(Hm)");
}

TEST_F(Harmony, AReplyGoesOnWhereThePromptLeavesOff) {
  chat.messages.push_back({.role = kAssistant, .content = "It"});
  chat.end = PromptEnd::kOpenMessage;
  EXPECT_EQ(parse(" to=be<|return|>"), "text( to=be)");
  chat.format = Grammar{Grammar::Kind::kRegex, " rains"};
  EXPECT_TRUE(accepts(" rains"));
  EXPECT_TRUE(accepts(kNext + kCall + kArguments));
  EXPECT_FALSE(accepts(kFinal + " rains"));

  chat.end = PromptEnd::kLastMessage;
  const std::string reply = "<|start|>assistant" + kFinal + " rains";
  EXPECT_EQ(parse(reply), "text( rains)");
  EXPECT_TRUE(accepts(reply));

  const ReplySyntax opened =
      dialect.reply_syntax(chat, "<|start|>assistant<|channel|>analysis<|message|>");
  const std::string rest = "Hm" + kNext + kFinal + " rains";
  EXPECT_EQ(parse_cut_at(opened, encode(rest), 0), "reasoning(Hm) text( rains)");
  EXPECT_TRUE(is_whole_reply(*chat_constraint(chat, opened, tokenizer, compiler), tokenizer, rest));
}

TEST_F(Harmony, ToolChoiceDecidesWhatMayFollowTheReasoning) {
  const std::string other = " to=functions.weather2<|channel|>commentary json<|message|>{}";
  EXPECT_EQ(constraint(), nullptr);
  chat.tool_choice = ToolChoice::kRequired;
  for (const std::string& header : kCallHeaders) {
    const std::string call = header + kArguments;
    EXPECT_TRUE(accepts(call)) << header;
    EXPECT_TRUE(accepts(kThought + call)) << header;
  }
  EXPECT_TRUE(accepts(other));
  EXPECT_FALSE(accepts(kCall + "{}"));
  EXPECT_FALSE(accepts(kThought + kThought + other));
  EXPECT_FALSE(accepts(kThought + kFinal + "Hello"));

  chat.tool_choice = ToolChoice::kNamed;
  chat.chosen_tool = "weather2";
  EXPECT_TRUE(accepts(kThought + other));
  EXPECT_FALSE(accepts(kThought + kCall + kArguments));

  chat.tool_choice = ToolChoice::kNone;
  EXPECT_TRUE(accepts(kThought + kFinal + "Hello"));
  EXPECT_FALSE(accepts(kThought + kCall + kArguments));
  EXPECT_FALSE(accepts(kFinal + "Hello" + kNext + kCall + kArguments));
}

TEST_F(Harmony, AFormatHoldsForTheFinalChannel) {
  const std::vector<std::pair<Grammar, std::string>> formats{
      {Grammar::json_object(), R"({"a": 1})"},
      {{Grammar::Kind::kRegex, "a/[0-9]+"}, "a/12"},
      {{Grammar::Kind::kEbnf, R"(root ::= "yes" | "no")"}, "no"}};
  const std::string until_answer = kThought + kFinal;
  const std::string call = kThought + kCall + kArguments;
  for (const auto& [format, answer] : formats) {
    chat.format = format;
    for (const ToolChoice choice : {ToolChoice::kAuto, ToolChoice::kNone}) {
      chat.tool_choice = choice;
      EXPECT_TRUE(accepts(until_answer + answer));
      EXPECT_TRUE(accepts("<|channel|>final <|constrain|>json<|message|>" + answer));
      EXPECT_FALSE(accepts(answer));
      EXPECT_FALSE(accepts(until_answer + "Hello"));
      EXPECT_EQ(accepts(call), choice == ToolChoice::kAuto);
    }
  }
}

TEST_F(Harmony, WhateverARequiredCallMayBeIsReadAsOne) {
  chat.tool_choice = ToolChoice::kRequired;
  const auto required = constraint();
  std::mt19937 random(7);
  std::set<std::string> names;
  for (int round = 0; round < 20; ++round) {
    const auto matcher = matcher_after(*required, tokenizer, kThought);
    Tokens tokens = encode(kThought);
    for (;;) {
      const Tokens allowed = allowed_tokens(*matcher, tokenizer);
      const TokenId token = allowed.at(random() % std::max<size_t>(allowed.size(), 1));
      if (token == kReplyEnd) break;
      matcher->accept(token);
      tokens.push_back(token);
    }
    const ParsedReply reply = read(tokens);
    ASSERT_TRUE(reply.called_tools && reply.parts.size() == 3) << reply.summary();
    EXPECT_TRUE(is_json(reply.parts[2].text)) << reply.summary();
    names.insert(reply.parts[1].text);
  }
  EXPECT_THAT(names, testing::ElementsAre("weather", "weather2"));
}

TEST_F(Harmony, APromptKeepsWhatTheTemplateWouldDrop) {
  chat.tools.clear();
  chat.messages = {{.role = kSystem, .content = "One"},
                   {.content = "Hi"},
                   {.role = kDeveloper, .content = "Two"},
                   {.role = kAssistant,
                    .content = "Wait.",
                    .reasoning = "Hm.",
                    .tool_calls = {{"a", "weather", R"({"city": 1})"}, {"b", "now", ""}}},
                   {.role = kTool, .content = "Noon", .tool_call_id = "b"},
                   {.role = kTool, .content = "Rain", .tool_call_id = "a"}};
  EXPECT_EQ(dialect.render(chat),
            "<|start|>system<|message|>Reasoning: medium<|end|>"
            "<|start|>developer<|message|>One\n\nTwo<|end|><|start|>user<|message|>Hi<|end|>"
            "<|start|>assistant<|channel|>analysis<|message|>Hm.\n\nWait.<|end|>"
            "<|start|>assistant to=functions.weather<|channel|>commentary json<|message|>"
            "{\"city\": 1}<|call|><|start|>tool<|message|>Rain<|end|>"
            "<|start|>assistant to=functions.now<|channel|>commentary json<|message|>"
            "{}<|call|><|start|>tool<|message|>Noon<|end|><|start|>assistant");
}

TEST_F(Harmony, AnEffortBecomesOneThatTheModelKnows) {
  const auto prompt = [&](std::string_view effort) {
    chat.variables = fmt::format(R"({{"reasoning_effort": "{}"}})", effort);
    return dialect.render(chat);
  };
  for (const char* effort : {"none", "minimal", "low"})
    EXPECT_THAT(prompt(effort), HasSubstr(": low<"));
  for (const char* effort : {"high", "xhigh", "max"})
    EXPECT_THAT(prompt(effort), HasSubstr(": high<"));
  EXPECT_THAT([&] { prompt("huge"); }, is_refused_with("huge"));
}

}  // namespace
}  // namespace warploom

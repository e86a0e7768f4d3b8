#include "text/chat_grammar.h"

#include <random>

#include "text/chat_dialect.h"
#include "text/json_text.h"
#include "text/matched_reply.h"
#include "text/parsed_reply.h"
#include "text/reply_text.h"

namespace warploom {
namespace {

using Kind = ReplyPart::Kind;

constexpr const char* kWeather = R"({
  "properties": {"city": {"type": "string", "maxLength": 3}, "unit": {"enum": ["C", "F"]},
                 "days": {"$ref": "#/$defs/days"}},
  "required": ["city", "days"],
  "$defs": {"days": {"type": "integer", "minimum": 1, "maximum": 9}}})";

// A format, and a tokenizer in which its markers are special tokens or plain bytes.
class Forced : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void prepare() {
    syntax = dialect.reply_syntax(chat, dialect.render(chat));
    constraint = chat_constraint(chat, syntax, tokenizer, compiler);
  }

  bool accepts(const std::string& text) const {
    return is_whole_reply(*constraint, tokenizer, text);
  }

  std::string thought() const {
    if (syntax.reasoning == nullptr) return "";
    return fmt::format("{}Hm, {{a}} < b.\n{}\n\n",
                       syntax.starts_in_reasoning ? "" : syntax.reasoning->open,
                       syntax.reasoning->close);
  }

  // What a model that knows nothing would write after its reasoning.
  ParsedReply random_reply() {
    const auto matcher = matcher_after(*constraint, tokenizer, thought());
    if (!matcher) throw Error("the reasoning is refused");
    ReplyText text(tokenizer, {}, {}, {.markers = syntax.calls->markers});
    std::vector<std::string> chunks{thought()};
    for (;;) {
      const std::vector<TokenId> tokens = allowed_tokens(*matcher, tokenizer);
      const TokenId token = tokens.at(random() % std::max<size_t>(tokens.size(), 1));
      if (token == kReplyEnd) return {syntax, chunks};
      matcher->accept(token);
      chunks.push_back(text.add(token));
    }
  }

  const ModelFolder model;
  const ChatDialect dialect{with_template(model, std::get<0>(GetParam()))};
  const Tokenizer tokenizer{[this] {
    std::filesystem::copy(data_folder() / std::get<1>(GetParam()), model.path());
    return model.path();
  }()};
  const GrammarCompiler compiler{tokenizer};
  Chat chat{.messages = {{.content = "Hi"}}, .tools = {{"weather", "", kWeather}, {"now"}}};
  ReplySyntax syntax;
  std::shared_ptr<const TokenConstraint> constraint;
  std::mt19937 random{7};
};

INSTANTIATE_TEST_SUITE_P(All, Forced,
                         testing::Combine(testing::ValuesIn(tool_format_names()),
                                          testing::Values("markers", "byte_level")),
                         [](const auto& param) {
                           return std::get<0>(param.param) + "_" + std::get<1>(param.param);
                         });

TEST_P(Forced, RequiredGivesOnlyWholeCalls) {
  chat.tool_choice = ToolChoice::kRequired;
  prepare();
  EXPECT_FALSE(accepts(thought()));
  std::set<std::string> names;
  for (int round = 0; round < 12; ++round) {
    const ParsedReply reply = random_reply();
    ASSERT_TRUE(reply.called_tools) << reply.summary();
    for (const ReplyPart& part : reply.parts) {
      ASSERT_NE(part.kind, Kind::kText) << reply.summary();
      if (part.kind == Kind::kCall) names.insert(part.text);
      ASSERT_TRUE(part.kind != Kind::kArguments || is_json(part.text)) << reply.summary();
    }
  }
  EXPECT_THAT(names, testing::ElementsAre("now", "weather"));
}

TEST_P(Forced, ANameGivesOneCallThatFitsTheSchema) {
  chat.tool_choice = ToolChoice::kNamed;
  chat.chosen_tool = "weather";
  prepare();
  for (int round = 0; round < 4; ++round) {
    std::string summary = random_reply().summary();
    std::erase_if(summary, [](char c) { return kWhiteSpace.find(c) != std::string_view::npos; });
    EXPECT_THAT(summary, testing::MatchesRegex(R"re((reasoning\(Hm,\{a\}<b\.\))?call\(weather\))re"
                                               R"re(with\(\{"city":".{0,36}",("unit":"[CF]",)?)re"
                                               R"re("days":[1-9]\}\))re"));
  }
}

TEST_P(Forced, AFormatComesAfterReasoningAndLeavesCallsOpen) {
  const std::vector<std::pair<Grammar, std::string>> formats{
      {Grammar::json_object(), R"({"name": "now"})"},
      {{Grammar::Kind::kRegex, "a/[0-9]+"}, "a/12"},
      {{Grammar::Kind::kEbnf, R"(root ::= "yes" | "no")"}, "no"}};
  for (const auto& [format, answer] : formats) {
    chat.format = format;
    chat.tool_choice = ToolChoice::kAuto;
    prepare();
    const ToolFormat& calls = *syntax.calls;
    const std::string call = fill_pattern(*std::ranges::find_if_not(calls.first_heads, is_bare),
                                          "now", calls.has_xml_arguments() ? "" : "{}") +
                             calls.tails[0] + std::string(calls.close);
    EXPECT_TRUE(accepts(thought() + call));
    EXPECT_TRUE(ParsedReply(syntax, {thought() + call}).called_tools);
    EXPECT_FALSE(ParsedReply(syntax, {thought() + answer}).called_tools);
    EXPECT_TRUE(accepts(thought() + answer));

    chat.tool_choice = ToolChoice::kNone;
    prepare();
    EXPECT_FALSE(accepts(thought() + call));
    EXPECT_TRUE(accepts(thought() + answer));
    EXPECT_FALSE(accepts(thought() + "Hello"));
    EXPECT_EQ(accepts(answer), !syntax.starts_in_reasoning);
  }
}

TEST_P(Forced, ASchemaIsCompiledOnlyIfItIsEnforced) {
  chat.tools[1].parameters = R"({"properties": {"a": {"type": "colour"}}})";
  prepare();
  EXPECT_EQ(constraint, nullptr);
  chat.tool_choice = ToolChoice::kRequired;
  EXPECT_THAT([&] { prepare(); }, is_refused_with("colour"));
}

}  // namespace
}  // namespace warploom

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
  "properties": {"city": {"type": "string", "maxLength": 3}, "code": {"enum": ["C", "F"]},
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
                                               R"re(with\(\{"city":".{0,36}",("code":"[CF]",)?)re"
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
                             calls.tails[0] + calls.closes[0];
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

class GemmaSchema : public Forced {
 protected:
  void enforce(const std::string& schema) {
    chat.tools = {{"f", "", R"({"properties": {"v": )" + schema + "}}"}};
    chat.tool_choice = ToolChoice::kRequired;
    prepare();
  }

  // An apostrophe stands for Gemma's quote.
  bool allows_value(const std::string& value) const {
    std::string text;
    for (const char c : value) text += c == '\'' ? std::string(kGemmaQuote) : std::string(1, c);
    return accepts("<|tool_call>call:f{v:" + text + "}<tool_call|>");
  }
};

INSTANTIATE_TEST_SUITE_P(All, GemmaSchema,
                         testing::Combine(testing::Values("gemma"),
                                          testing::Values("markers", "byte_level")),
                         [](const auto& param) { return std::get<1>(param.param); });

TEST_P(GemmaSchema, AllowsWhatFits) {
  struct Case {
    std::string schema;
    std::vector<std::string> good;
    std::vector<std::string> bad;
  };
  for (const auto& [schema, good, bad] : std::vector<Case>{
           {"{}", {"{a b:[1,'x',{}],c:null}", "-1.5", "''", "'\"\n<'"}, {"\"x\"", "x", "{a}"}},
           {R"({"type": ["string", "null"], "minLength": 2})", {"'ab'", "null"}, {"'a'", "1"}},
           {R"({"enum": [1, 12, "a", "ab", {"k": ["x"]}]})",
            {"1", "12", "'a'", "'ab'", "{k:['x']}"},
            {"2", "'b'"}},
           {R"({"type": "integer", "anyOf": [{"maximum": 1}, {"minimum": 9}]})",
            {"0", "10"},
            {"5", "0.5"}},
           {R"({"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3})",
            {"[true,false]", "[true,true,true]"},
            {"[]", "[true]", "[true,1]", "[true,true,true,true]"}},
           {R"({"type": "array", "prefixItems": [{"const": 1}, {"const": 2}], "items": false})",
            {"[1,2]"},
            {"[2,1]", "[1,2,3]"}},
           {R"({"type": "object", "required": ["b"], "additionalProperties": false,
                "properties": {"C": {"const": 3}, "b": {"const": 2}, "a:": {"const": 1}}})",
            {"{b:2}", "{'a:':1,b:2,C:3}"},
            {"{}", "{C:3}", "{C:3,b:2}", "{,b:2}", "{b:2,}", "{b:2,d:1}"}},
           {R"({"type": "object", "properties": {"a": {"const": 1}},
                "additionalProperties": {"type": "null"}})",
            {"{}", "{ab:null}", "{a:1,b:null}"},
            {"{a:null}", "{b:1}"}},
           {R"({"type": "array", "items": {"allOf": [{"$ref": "#/properties/v"}], "title": "V"}})",
            {"[[],[[]]]"},
            {"[[1]]"}},
           {R"({"allOf": [{"type": "object", "required": ["a"]},
                          {"properties": {"a": {"const": 1}}, "required": ["b"]}]})",
            {"{a:1,b:2}"},
            {"{a:2,b:2}", "{a:1}"}}}) {
    enforce(schema);
    for (const std::string& value : good) EXPECT_TRUE(allows_value(value)) << schema << value;
    for (const std::string& value : bad) EXPECT_FALSE(allows_value(value)) << schema << value;
  }
}

TEST_P(GemmaSchema, RefusesWhatItCannotEnforce) {
  for (const auto& [schema, cause] : std::vector<std::pair<std::string, std::string>>{
           {R"({"not": {}})", "held to not"},
           {R"({"$ref": "#/nowhere"})", "points to nothing"},
           {R"({"$ref": "#/properties/v"})", "in a circle"},
           {R"({"allOf": [{"maximum": 1}, {"maximum": 2}]})", "differ in maximum"},
           {R"({"minItems": 2, "maxItems": 1})", "minItems"},
           {R"({"maxLength": -1})", "maxLength"},
           {R"({"enum": []})", "is empty"},
           {R"({"required": [1]})", "wrong form"}}) {
    const auto attempt = [this, &given = schema] { enforce(given); };
    EXPECT_THAT(attempt, is_refused_with(cause));
  }
}

}  // namespace
}  // namespace warploom

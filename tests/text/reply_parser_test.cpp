#include <map>
#include <random>

#include "text/parsed_reply.h"

namespace warploom {
namespace {

using Strings = std::vector<std::string>;

// Two calls, as each family's own template writes them.
const std::map<std::string, std::string> kCalls{
    {"qwen", R"(<tool_call>
{"name": "weather", "arguments": {"city": "Zü \"}<b>", "days": 2}}
</tool_call>
<tool_call>
{"name": "now", "arguments": {}}
</tool_call>)"},
    {"qwen_xml", R"(<tool_call>
<function=weather>
<parameter=city>
Zü "}<b>
</parameter>
<parameter=days>
2
</parameter>
</function>
</tool_call>
<tool_call>
<function=now>
</function>
</tool_call>)"},
    {"gemma", R"(<|tool_call>call:weather{city:<|"|>Zü "}<b><|"|>,days:2}<tool_call|>)"
              R"(<|tool_call>call:now{}<tool_call|>)"},
    {"phi", R"(<|tool_call|>[{"name": "weather", "arguments": {"city": "Zü \"}<b>", "days": 2}}, )"
            R"({"name": "now", "arguments": {}}]<|/tool_call|>)"},
    {"llama",
     R"(<|python_tag|>{"name": "weather", "parameters": {"city": "Zü \"}<b>", "days": 2}}; )"
     R"({"name": "now", "parameters": {}})"},
    {"mistral_list",
     R"([TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Zü \"}<b>", "days": 2}, )"
     R"("id": "aaaaaaaa1"}, {"name": "now", "arguments": {}}])"},
    {"mistral", R"([TOOL_CALLS]weather[ARGS]{"city": "Zü \"}<b>", "days": 2})"
                R"([TOOL_CALLS]now[CALL_ID]aaaaaaaa1[ARGS]{})"},
    {"deepseek_v3", R"(<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather
```json
{"city": "Zü \"}<b>", "days": 2}
```<｜tool▁call▁end｜>
<｜tool▁call▁begin｜>function<｜tool▁sep｜>now
```json
{}
```<｜tool▁call▁end｜><｜tool▁calls▁end｜>)"},
    {"deepseek_v31", R"(<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>)"
                     R"({"city": "Zü \"}<b>", "days": 2}<｜tool▁call▁end｜><｜tool▁call▁begin｜>)"
                     R"(now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>)"}};
const std::string kFirstCall = R"(call(weather) with({"city": "Zü \"}<b>", "days": 2}))";
const std::string kBothCalls = kFirstCall + " call(now) with({})";

ReplySyntax syntax_of(const std::string& name) {
  const ParameterTypes weather{{"city", {"string"}},
                               {"days", {"number"}},
                               {"note", {"string", "null"}},
                               {"exact", {"boolean"}}};
  return {.reasoning = &reasoning_formats().front(),
          .calls = &*std::ranges::find(tool_formats(), name, &ToolFormat::name),
          .tools = std::make_shared<ToolTypes>(ToolTypes{{"weather", weather}, {"now", {}}})};
}

Strings characters(const std::string& text) {
  Strings result;
  for (const char byte : text) {
    if ((byte & 0xC0) != 0x80) result.emplace_back();
    result.back() += byte;
  }
  return result;
}

std::string parse(const ReplySyntax& syntax, const std::string& text) {
  const std::string whole = ParsedReply(syntax, {text}).summary();
  EXPECT_EQ(ParsedReply(syntax, characters(text)).summary(), whole);
  return whole;
}

class Calls : public testing::TestWithParam<std::string> {
 protected:
  ReplySyntax syntax = syntax_of(GetParam());
  const std::string calls = kCalls.at(GetParam());
};

INSTANTIATE_TEST_SUITE_P(All, Calls, testing::ValuesIn(tool_format_names()),
                         [](const auto& param) { return param.param; });

TEST_P(Calls, ComeApartFromReasoningAndText) {
  EXPECT_EQ(parse(syntax, calls + "\n"), kBothCalls);
  EXPECT_EQ(parse(syntax, "<think>\nHm.\n</think>\n\nOne [moment].\n\n" + calls + "\nDone. "),
            "reasoning(Hm.) text(One [moment].) " + kBothCalls + " text(\nDone. )");
  EXPECT_EQ(parse(syntax, "<think>" + calls + "</think>"), "reasoning(" + calls + ")");
  EXPECT_TRUE(ParsedReply(syntax, {calls}).called_tools);
}

TEST_P(Calls, StreamTheirArguments) {
  ReplyParser parser(syntax);
  const std::vector<ReplyPart> parts = parser.add(calls.substr(0, calls.find("ü")));
  ASSERT_EQ(parts.size(), 2);
  EXPECT_EQ(parts[1].text, R"({"city": "Z)");
  EXPECT_THAT(parser.add("ü"), testing::ElementsAre(ReplyPart{ReplyPart::Kind::kArguments, "ü"}));
  EXPECT_FALSE(parser.called_tools());
}

TEST_P(Calls, EndAtTheSecondIfOnlyOneIsAllowed) {
  syntax.parallel_calls = false;
  EXPECT_EQ(parse(syntax, calls + "Done."), kFirstCall);
}

TEST_P(Calls, AreTextInsideAFormattedAnswer) {
  syntax.calls_after_text = false;
  EXPECT_EQ(parse(syntax, "\"" + calls), "text(\"" + calls + ")");
  EXPECT_EQ(parse(syntax, calls), kBothCalls);
}

TEST_P(Calls, LoseNothingWhenCut) {
  std::string text;
  for (const std::string& character : characters(calls)) {
    text += character;
    const ParsedReply reply(syntax, {text});
    if (reply.parts.at(0).kind == ReplyPart::Kind::kText) {
      ASSERT_EQ(reply.summary(), "text(" + text + ")");
    }
    for (const char* word : {"weather", "city", "Zü", "<b>", "days", "2", "now"}) {
      if (text.find(word) == std::string::npos) continue;
      ASSERT_THAT(reply.summary(), testing::HasSubstr(word)) << text;
    }
    if (reply.called_tools) {
      ASSERT_THAT(reply.summary(), testing::StartsWith(kFirstCall)) << text;
    }
  }
}

TEST_P(Calls, ParseTheSameWhereverChunksEnd) {
  Strings scraps{" ",
                 "\n",
                 "{",
                 "}",
                 "\"",
                 "\\",
                 "<",
                 "[",
                 "]",
                 ",",
                 "é",
                 "<think>",
                 "</think>",
                 "[THINK]",
                 "[/THINK]",
                 "<|channel>thought",
                 "<channel|>",
                 "functools[",
                 "</parameter>",
                 "<parameter=note>",
                 R"({"name": "now"})",
                 R"({"arguments": {"a": {}}, "name": "now"})",
                 calls};
  scraps.insert(scraps.end(), syntax.calls->markers.begin(), syntax.calls->markers.end());
  std::mt19937 random(4);
  for (int round = 0; round < 400; ++round) {
    syntax.reasoning = round % 4 == 3 ? nullptr : &reasoning_formats()[round % 4];
    syntax.starts_in_reasoning = syntax.reasoning != nullptr && random() % 4 == 0;
    syntax.parallel_calls = random() % 4 != 0;
    syntax.calls_after_text = random() % 4 != 0;
    Strings reply = characters(random() % 2 == 0 ? calls : "<think>\na b\n</think>\n\nHi " + calls);
    for (size_t edits = random() % 6; edits > 0; --edits) {
      const auto at = reply.begin() + random() % (reply.size() + 1);
      if (random() % 2 == 0) {
        const Strings scrap = characters(scraps[random() % scraps.size()]);
        reply.insert(at, scrap.begin(), scrap.end());
      } else {
        reply.erase(at, at + std::min<ptrdiff_t>(random() % 8, reply.end() - at));
      }
    }
    if (random() % 3 == 0) reply.resize(random() % (reply.size() + 1));

    std::string text;
    for (const std::string& character : reply) text += character;
    const ParsedReply whole(syntax, {text});
    for (const size_t mean_length : {1, 3, 20}) {
      Strings chunks(1);
      for (const std::string& character : reply) {
        chunks.back() += character;
        if (random() % mean_length == 0) chunks.emplace_back();
      }
      const ParsedReply chunked(syntax, chunks);
      ASSERT_EQ(chunked.summary(), whole.summary()) << text;
      ASSERT_EQ(chunked.called_tools, whole.called_tools) << text;
    }
  }
}

TEST(Reasoning, OpensOnlyAtTheStartOrInThePrompt) {
  ReplySyntax syntax{.reasoning = &reasoning_formats().front()};
  EXPECT_EQ(parse(syntax, "\n<think>\n\n</think>\n\nHi\n"), "text(Hi\n)");
  EXPECT_EQ(parse(syntax, " Say <think>a</think>"), "text( Say <think>a</think>)");
  EXPECT_EQ(parse(syntax, "<thi"), "text(<thi)");
  EXPECT_EQ(parse(syntax, " \n"), "text( \n)");
  syntax.starts_in_reasoning = true;
  EXPECT_EQ(parse(syntax, "a\n\nb</think>c</think>"), "reasoning(a\n\nb) text(c</think>)");
  EXPECT_EQ(parse(syntax, "a </thi"), "reasoning(a </thi)");
}

TEST(Reasoning, IsAChannelInGemma) {
  const ReplySyntax syntax{.reasoning = &reasoning_formats().back()};
  EXPECT_EQ(parse(syntax, "<|channel>thought\nHm.\n<channel|>Hi"), "reasoning(Hm.) text(Hi)");
  EXPECT_EQ(parse(syntax, "<|channel>thought\n<channel|>thought"), "text(thought)");
}

TEST(PlainReply, IsNeverHeldBack) {
  EXPECT_THAT(ReplyParser({}).add(" <think> "),
              testing::ElementsAre(ReplyPart{ReplyPart::Kind::kText, " <think> "}));
}

TEST(JsonCall, MayBeSpelledLoosely) {
  const ReplySyntax syntax = syntax_of("qwen");
  for (const std::string call : {R"({ "name" : "f" ,"arguments":{"a":1} }</tool_call>)",
                                 R"({"arguments": {"a":1}, "name": "f"} </tool_call>)",
                                 R"({"name": "f", "parameters": {"a":1}</tool_call>)",
                                 R"({"name": "f", "arguments": {"a":1}})"}) {
    EXPECT_EQ(parse(syntax, "<tool_call>" + call), R"(call(f) with({"a":1}))");
  }
  EXPECT_EQ(parse(syntax, R"(<tool_call>{"name": "f"}</tool_call>)"), "call(f) with({})");
}

TEST(JsonCall, KeepsItsTextWhenMalformed) {
  const ReplySyntax syntax = syntax_of("qwen");
  for (const std::string& text :
       Strings{"Use <tool_call> tags.\n", R"(<tool_call>{"name": 3, "arguments": {}}</tool_call>)",
               R"(<tool_call>{"name": "f", "arguments": "a"}</tool_call>)",
               R"(<tool_call>{"arguments": {"a": ")" + std::string(kMaxPatternBytes, 'a') +
                   R"("}, "name": "f"})"}) {
    EXPECT_EQ(ParsedReply(syntax, {text}).summary(), "text(" + text + ")");
  }
  EXPECT_EQ(parse(syntax, R"(<tool_call>{"name": "f", "arguments": {"a": [1</tool_call> So.)"),
            R"(call(f) with({"a": [1) text(So.))");
  EXPECT_EQ(parse(syntax, R"(<tool_call>{"name": "f", "arguments": {}, "b": 2})"),
            R"(call(f) with({}) text(, "b": 2}))");
}

TEST(LlamaCall, NeedsNoMarkerIfItComesFirstAndNamesATool) {
  const ReplySyntax syntax = syntax_of("llama");
  EXPECT_EQ(parse(syntax, R"( {"name": "now", "parameters": {}})"), "call(now) with({})");
  for (const std::string text :
       {R"({"name": "Ada", "parameters": {}})", R"(Try {"name": "now", "parameters": {}})",
        "<|python_tag|>search.call(query=1)"}) {
    EXPECT_EQ(parse(syntax, text), "text(" + text + ")");
  }
}

TEST(PhiCall, NeedsNoMarkerIfItComesFirstAndNamesATool) {
  const ReplySyntax syntax = syntax_of("phi");
  const std::string call = R"({"name": "now", "arguments": {}})";
  for (const std::string& text :
       {"functools[" + call + "]", "[\n" + call + "\n]", "<|tool_call|>" + call + "<|/tool_call|>",
        "<|tool_call|>[" + call + "]\n<|/tool_call|>"}) {
    EXPECT_EQ(parse(syntax, text), "call(now) with({})");
  }
  for (const std::string& text : Strings{R"([{"name": "Ada"}])", "Try functools[" + call + "]"}) {
    EXPECT_EQ(parse(syntax, text), "text(" + text + ")");
  }
}

TEST(GemmaCall, BecomesJson) {
  for (const auto& [given, json] : std::map<std::string, std::string>{
           {"{a:[1,-2.5e3,{b:[]}],c:true,d:null,e:None}",
            R"({"a": [1, -2.5e3, {"b": []}], "c": true, "d": null, "e": null})"},
           {"{a:<|\"|>\\n\n<tool_call|><|<|\"|>,b:<|\"|><|\"|>}",
            R"({"a": "\\n\n<tool_call|><|", "b": ""})"},
           {R"({ first name : 1, f[a,b]:2,<|"|>a:b<|"|>:3 })",
            R"({"first name": 1, "f[a,b]": 2, "a:b": 3})"},
           {R"({"a": "<b\">}", c:at 12:30})", R"({"a": "<b\">}", "c": "at 12:30"})"},
           {"{a:[1", R"({"a": [1)"}}) {
    EXPECT_EQ(parse(syntax_of("gemma"), "<|tool_call>call:a.b:c" + given + "<tool_call|>"),
              "call(a.b:c) with(" + json + ")");
  }
}

TEST(XmlCall, TakesItsTypesFromTheSchema) {
  const auto value = [](const std::string& key, const std::string& text) {
    const ParsedReply reply(syntax_of("qwen_xml"),
                            characters("<tool_call>\n<function=weather>\n<parameter=" + key +
                                       ">\n" + text + "\n</parameter>\n</function>\n</tool_call>"));
    return reply.parts.at(1).text;
  };
  EXPECT_EQ(value("city", "12"), R"({"city": "12"})");
  EXPECT_EQ(value("city", ""), R"({"city": ""})");
  EXPECT_EQ(value("city", "\n a\\\n"), R"({"city": "\n a\\\n"})");
  EXPECT_EQ(value("days", " 12"), R"({"days": 12})");
  EXPECT_EQ(value("days", "a few"), R"({"days": "a few"})");
  EXPECT_EQ(value("exact", "True"), R"({"exact": true})");
  EXPECT_EQ(value("note", "None"), R"({"note": null})");
  EXPECT_EQ(value("note", "12"), R"({"note": "12"})");
  EXPECT_EQ(value("other", "[1, {}]"), R"({"other": [1, {}]})");
}

}  // namespace
}  // namespace warploom

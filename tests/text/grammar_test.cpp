#include "text/grammar.h"

#include <algorithm>
#include <random>
#include <regex>

#include "text/model_folder.h"

namespace warploom {
namespace {

using enum Grammar::Kind;
using testing::AllOf;
using testing::HasSubstr;
using Strings = std::vector<std::string>;

constexpr int kModelVocabulary = 400;  // Larger than the tokenizers'.

class Grammars : public testing::TestWithParam<std::string> {
 protected:
  struct Next {
    std::vector<TokenId> tokens;
    bool may_end = false;
  };

  static Next next_of(TokenMatcher& matcher) {
    std::vector<MaskWord> mask(mask_words(kModelVocabulary), ~MaskWord{0});
    Next next{.may_end = matcher.narrow(mask)};
    for (TokenId token = 0; token < std::ssize(mask) * kMaskWordBits; ++token) {
      if (allows(mask.data(), token)) next.tokens.push_back(token);
    }
    return next;
  }

  // The longest tokens that spell `text`, without the space that SentencePiece would put first.
  std::vector<TokenId> spell(std::string_view text) const {
    std::vector<TokenId> tokens;
    while (!text.empty()) {
      TokenId best = -1;
      for (TokenId token = 0; token < std::ssize(bytes_); ++token) {
        if (!text.starts_with(bytes_[token])) continue;
        if (best < 0 || bytes_[token].size() > bytes_[best].size()) best = token;
      }
      tokens.push_back(best);
      text.remove_prefix(bytes_.at(best).size());
    }
    return tokens;
  }

  void expect_language(const Grammar& grammar, const Strings& inside, const Strings& outside) {
    const auto constraint = compiler.compile(grammar, "format");
    const auto matches = [&](const std::string& text) {
      const auto matcher = constraint->start();
      for (const TokenId token : spell(text)) {
        if (!std::ranges::binary_search(next_of(*matcher).tokens, token)) return false;
        matcher->accept(token);
      }
      return next_of(*matcher).may_end;
    };
    for (const std::string& text : inside) EXPECT_TRUE(matches(text)) << text;
    for (const std::string& text : outside) EXPECT_FALSE(matches(text)) << text;
  }

  std::string refusal(const Grammar& grammar) {
    try {
      compiler.compile(grammar, "format");
      return "";
    } catch (const FieldError& error) {
      EXPECT_EQ(error.field(), "format");
      EXPECT_LT(std::string(error.what()).size(), 1000);
      return error.what();
    }
  }

  void SetUp() override {
    for (TokenId token = 0; token < tokenizer.size(); ++token) {
      bytes_.push_back(tokenizer.token_bytes(token));
    }
  }

  const Tokenizer tokenizer{data_folder() / GetParam()};
  const GrammarCompiler compiler{tokenizer};

 private:
  Strings bytes_;
};

INSTANTIATE_TEST_SUITE_P(All, Grammars, testing::Values("byte_level", "sentencepiece"),
                         [](const auto& param) { return param.param; });

TEST_P(Grammars, RandomWalksMatchTheRegexAndThenEnd) {
  const std::string pattern = "^(Hello|stop)( world| ab){1,3}/[0-9]{2}\\/(é|😀)\n$";
  const std::regex reference(pattern);
  const auto constraint = compiler.compile({kRegex, pattern}, "format");
  std::mt19937 random(1);
  for (int walk = 0; walk < 30; ++walk) {
    const auto matcher = constraint->start();
    std::string text;
    Next next = next_of(*matcher);
    for (; !next.tokens.empty(); next = next_of(*matcher)) {
      const TokenId token = next.tokens[random() % next.tokens.size()];
      matcher->accept(token);
      text += tokenizer.token_bytes(token);
    }
    EXPECT_TRUE(next.may_end);
    EXPECT_TRUE(std::regex_match(text, reference)) << text;
  }
}

TEST_P(Grammars, OnlyTextTokensMatchText) {
  const Next next = next_of(*compiler.compile({kRegex, "(?s:.*)"}, "format")->start());
  EXPECT_TRUE(next.may_end);
  EXPECT_GT(next.tokens.size(), 128);
  for (const TokenId token : next.tokens) EXPECT_TRUE(tokenizer.is_text(token)) << token;
}

TEST_P(Grammars, FollowsASchema) {
  expect_language(
      {kJsonSchema, R"({"type": "object", "additionalProperties": false,
      "properties": {"z": {"enum": ["é", 1]}, "a": {"$ref": "#/$defs/list"}}, "required": ["z"],
      "$defs": {"list": {"type": "array", "maxItems": 2, "items": {"type": "integer"}}}})"},
      {R"({"z":1})", R"({"z": "é", "a": [1, -2]})"},
      {"{}", R"({"z":2})", R"({"z":1,"a":[1,2,3]})", R"({"z":1,"b":1})", R"({"z":1} )"});
  expect_language(Grammar::json_object(), {"{}", R"({"a": [null, {"b": "\n"}]})"},
                  {"[]", "{", "1"});
}

TEST_P(Grammars, BoundsWhitespaceInJson) {
  const std::string most = "{" + std::string(kMaxJsonWhitespace, ' ');
  for (const Grammar& grammar : {Grammar::json_object(), Grammar{kJsonSchema, "true"},
                                 Grammar{kLark, "start: " + lark_json("{}")}}) {
    expect_language(grammar, {most + "}"}, {most + "\n}"});
  }
}

TEST_P(Grammars, ChoicesStayText) {
  const Strings options{"a", "ab", "", "a|b.*", "\"\\/\n\x7F", "é😀", "<a tag>"};
  expect_language(Grammar::choice(options), options, {"b", "a|bb", "aba"});
}

TEST_P(Grammars, TakesGbnfAndLark) {
  expect_language({kEbnf, R"(# Lists of lists.
      root  ::= "[" ws (value ("," ws value)*)? "]"
      value ::= root | my-Word   # A comment.
              | [0-9]{1, 2} | "\"" [^"\\\n]* "\"" | '\u00e9/' | "<" . ">"
      my-Word ::= [a-c_-]+ "a"
      ws ::= | " ")"},
                  {"[]", "[[], [12,b-_a]]", R"(["Hello é]",é/,<😀>])"},
                  {"[123]", "[[]", "[b]", "[  ]", "[\"\n\"]", ""});
  expect_language({kEbnf, R"(root ::= ("a" "" | [\x41-C\]é])+? "b"{2,})"}, {"bb", "aB]ébbb"},
                  {"ab", "Dbb"});
  expect_language({kEbnf, "start: \"::=\" NUMBER\nNUMBER: /[0-9]+/"}, {"::=12"}, {"::="});
}

TEST_P(Grammars, EmbedsAnyGrammarAfterASpecialToken) {
  const std::string lead = "start: " + lark_token(tokenizer.find_piece("<s>").value()) + " ";
  for (const Grammar& grammar :
       {Grammar{kJsonSchema, R"({"const": [1]})"}, Grammar{kRegex, R"(\[\d{1}\])"},
        Grammar{kEbnf, R"(root ::= "[" (root | "1") "]")"},
        Grammar{kLark, R"(start: "[1]" # })"}}) {
    expect_language({kLark, lead + lark_grammar(grammar) + lark_literal("ab")}, {"<s>[1]ab"},
                    {"[1]ab", "<s>[1]", "</s>[1]ab"});
  }
}

TEST_P(Grammars, RefusesWhatItCannotEnforce) {
  EXPECT_THAT(refusal({kJsonSchema, "{"}), AllOf(HasSubstr("format"), HasSubstr("line 1")));
  EXPECT_THAT(refusal({kJsonSchema, R"({"type": "wrong"})"}), HasSubstr("wrong"));
  EXPECT_THAT(refusal({kJsonSchema, R"({"$ref": "#/nowhere"})"}), HasSubstr("nowhere"));
  EXPECT_THAT(refusal({kJsonSchema, std::string(100'000, '[')}), HasSubstr("recursion"));
  EXPECT_THAT(refusal({kRegex, std::string(kMaxGrammarBytes + 1, 'a')}), HasSubstr("shorten"));
  EXPECT_THAT(refusal({kRegex, "(" + std::string(5000, 'a')}), HasSubstr("regex"));
  EXPECT_THAT(refusal({kEbnf, "root ::= other"}), HasSubstr("other is not defined"));
  EXPECT_THAT(refusal({kEbnf, "root ::= \"a\"\nb ::= [a"}), HasSubstr("line 2"));
  EXPECT_THAT(refusal({kEbnf, "root ::= " + std::string(100'000, '(')}), HasSubstr("nested"));
  EXPECT_THAT(refusal({kEbnf, "root ::= ." + std::string(100'000, '*')}), HasSubstr("nested"));
  EXPECT_THAT(refusal(Grammar::choice({})), HasSubstr("no text can match"));
  for (const Grammar& grammar :
       {Grammar{kJsonSchema, "false"}, Grammar{kJsonSchema, "3"}, Grammar{kRegex, "\xFF"},
        Grammar{kRegex, "a\\"}, Grammar{kLark, ""}, Grammar{kEbnf, "root ::= root"},
        Grammar{kEbnf, "root ::= \"a\")"}, Grammar{kLark, "start: <[100000]>"}}) {
    EXPECT_NE(refusal(grammar), "") << grammar.text;
  }
}

TEST_P(Grammars, TakesAChainOfRulesThatWouldOverflowAUsualStack) {
  constexpr int kRules = 20'000;
  std::string lark = "start: a0\n";
  for (int i = 0; i < kRules; ++i) lark += fmt::format("a{}: a{}\n", i, i + 1);
  expect_language({kLark, lark + fmt::format("a{}: \"ab\"", kRules)}, {"ab"}, {"a"});
}

TEST_P(Grammars, RefusesTerminalsThatGrowWithoutBound) {
  const auto chain = [](int rules, const std::string& body) {
    std::string gbnf = "root ::= a0\n";
    for (int i = 0; i < rules; ++i) {
      gbnf += fmt::format("a{} ::= {}\n", i, fmt::format(fmt::runtime(body), i + 1));
    }
    return Grammar{kEbnf, gbnf + fmt::format("a{} ::= [ab]", rules)};
  };
  EXPECT_THAT(refusal(chain(24, "a{0} a{0}")), HasSubstr("written out"));
  EXPECT_THAT(refusal({kLark, "start: " + lark_grammar(chain(24, "(a{0} a{0}){{1}}"))}),
              HasSubstr("written out"));
  EXPECT_THAT(refusal(chain(1000, "a{0}* [b]")), HasSubstr("deep"));
  expect_language(chain(24, R"x("a" | "(" a{0} ("," a{0})* ")")x"), {"((a,a),a)"}, {"()"});
}

TEST_P(Grammars, AMatcherThrowsOnATokenThatItRuledOut) {
  const auto matcher = compiler.compile({kRegex, "a"}, "format")->start();
  EXPECT_THROW(matcher->accept(spell("b").at(0)), Error);
}

}  // namespace
}  // namespace warploom

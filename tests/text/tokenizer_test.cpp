#include "text/tokenizer.h"

#include <random>

#include "text/model_folder.h"
#include "text/reply_text.h"
#include "text/text_limit.h"

namespace warploom {
namespace {

using enum SpecialTokens;
using testing::ElementsAre;
using testing::IsEmpty;
using Strings = std::vector<std::string>;

constexpr TokenId kPastVocabulary = 1000;

// Both tokenizers are saved with truncation at 4 tokens and padding to 64.
class Text : public testing::TestWithParam<std::string> {
 protected:
  std::vector<TokenId> encode(std::string_view text) const {
    return tokenizer.encode(text, kWithout);
  }

  Strings pieces(std::span<const TokenId> tokens, const Strings& stops = {},
                 std::span<const TokenId> context = {}) {
    ReplyText reply(tokenizer, StopStrings(stops), context);
    Strings result;
    for (const TokenId token : tokens) result.push_back(reply.add(token));
    result.push_back(reply.finish());
    stopped = reply.stopped();
    return result;
  }

  std::string whole(std::span<const TokenId> tokens, const Strings& stops = {},
                    std::span<const TokenId> context = {}) {
    return fmt::format("{}", fmt::join(pieces(tokens, stops, context), ""));
  }

  const std::filesystem::path folder = data_folder() / GetParam();
  const Tokenizer tokenizer{folder};
  bool stopped = false;
};

INSTANTIATE_TEST_SUITE_P(All, Text, testing::Values("byte_level", "sentencepiece"),
                         [](const auto& param) { return param.param; });

TEST_P(Text, ALimitKeepsTheEndThatIsWithinIt) {
  std::string text;
  for (int i = 0; i < 8000; ++i) text += fmt::format("{} 日本 ", i);
  const size_t tokens = encode(text).size();
  EXPECT_EQ((TextLimit{text.size(), tokens + 100}.tail_of(text, tokenizer)), text);
  EXPECT_EQ((TextLimit{6, tokens}.tail_of(text, tokenizer)), "本 ");

  const std::string_view half = TextLimit{text.size(), tokens / 2}.tail_of(text, tokenizer);
  EXPECT_TRUE(text.ends_with(half));
  EXPECT_THAT(encode(half).size(),
              testing::AllOf(testing::Gt(tokens / 3), testing::Le(tokens / 2)));

  const std::string broken(100'000, '\x80');
  EXPECT_THROW((TextLimit{broken.size(), 10}.tail_of(broken, tokenizer)), InputError);
}

TEST_P(Text, RoundTripsWithoutTruncationOrPadding) {
  const std::string text = std::string("Hello world,\n é😀 ") + '\0' + " world";
  EXPECT_EQ(tokenizer.decode(encode(text), kWith), text);
  EXPECT_EQ(encode("Hello world").size(), 2);
  EXPECT_THAT(encode(""), IsEmpty());
}

TEST_P(Text, AddsAndDropsSpecialTokensOnRequest) {
  const std::vector<TokenId> tokens = tokenizer.encode("Hello", kWith);
  EXPECT_THAT(tokens, ElementsAre(encode("<s>").at(0), encode("Hello").at(0)));
  EXPECT_EQ(tokenizer.token_text(tokens[0]), "<s>");
  EXPECT_EQ(tokenizer.decode(tokens, kWithout), "Hello");
  EXPECT_EQ(whole(tokens), "Hello");
}

TEST_P(Text, GivesOffsetsInBytesAndPieces) {
  const std::string text = "Hello é world😀";
  std::vector<TokenId> tokens;
  Strings covered;
  for (const auto& [token, begin, end] : tokenizer.encode_with_offsets(text, kWith)) {
    tokens.push_back(token);
    covered.push_back(text.substr(begin, end - begin));
    EXPECT_EQ(tokenizer.find_piece(tokenizer.piece(token)), token);
  }
  EXPECT_EQ(tokens, tokenizer.encode(text, kWith));
  EXPECT_THAT(covered, ElementsAre("", "Hello", " é", " world", "😀", "😀", "😀", "😀"));
  EXPECT_THAT(tokenizer.piece(tokenizer.size() - 1), testing::EndsWith("tag>"));
  EXPECT_EQ(tokenizer.piece(tokenizer.size()), "");
  EXPECT_FALSE(tokenizer.find_piece("no such piece"));
}

TEST_P(Text, GivesEachTokenItsOwnBytes) {
  const std::vector<TokenId> tokens = encode("Hello world😀\n");
  Strings bytes;
  for (const TokenId token : tokens) bytes.push_back(tokenizer.token_bytes(token));
  EXPECT_THAT(bytes, ElementsAre(testing::EndsWith("Hello"), " world", "\xF0", "\x9F", "\x98",
                                 "\x80", "\n"));
  EXPECT_EQ(tokenizer.token_text(tokens[2]), "\uFFFD");
  EXPECT_THAT(tokenizer.token_bytes(encode("<a tag>").at(0)), testing::EndsWith("<a tag>"));
}

TEST_P(Text, IgnoresIdsWithoutText) {
  for (const TokenId id : {kPastVocabulary, -1}) {
    const std::vector<TokenId> tokens{id, encode("Hello").at(0), id};
    EXPECT_EQ(tokenizer.token_bytes(id), "");
    EXPECT_EQ(tokenizer.decode(tokens, kWith), "Hello");
    EXPECT_EQ(whole(tokens), "Hello");
  }
}

TEST_P(Text, RefusesTextThatIsNotUtf8) {
  EXPECT_THAT([&] { encode("a\xFF"); }, is_refused_with("utf-8"));
}

TEST_P(Text, FindsTheEndTokenInEachSpelling) {
  EXPECT_THAT(tokenizer.end_tokens(), IsEmpty());
  const ModelFolder model;
  std::filesystem::copy(folder, model.path());
  model.write("special_tokens_map.json", R"({"eos_token": "</s>"})");
  EXPECT_EQ(Tokenizer(model.path()).end_tokens(), encode("</s>"));
  model.write("tokenizer_config.json",
              R"({"added_tokens_decoder": {}, "eos_token": {"content": "<s>"}})");
  EXPECT_EQ(Tokenizer(model.path()).end_tokens(), encode("<s>"));
  model.write("tokenizer_config.json", R"({"added_tokens_decoder": {}, "eos_token": null})");
  EXPECT_THAT(Tokenizer(model.path()).end_tokens(), IsEmpty());
}

TEST(Tokenizer, NamesAMissingOrCutFile) {
  const ModelFolder model;
  EXPECT_FALSE(Tokenizer::exists_in(model.path()));
  EXPECT_THAT([&] { Tokenizer{model.path()}; }, is_refused_with("has no tokenizer.json"));
  for (const char* content : {"", R"({"version": "1.0", "model": {)"}) {
    model.write("tokenizer.json", content);
    EXPECT_THAT([&] { Tokenizer{model.path()}; }, is_refused_with("tokenizer.json"));
  }
}

TEST_P(Text, StreamsACharacterOnceItIsWhole) {
  std::vector<TokenId> tokens = encode("Hello😀");
  EXPECT_THAT(pieces(tokens), ElementsAre("Hello", "", "", "", "😀", ""));
  tokens.pop_back();
  EXPECT_THAT(pieces(tokens), ElementsAre("Hello", "", "", "", "\uFFFD"));
}

TEST_P(Text, KeepsTheLeadingSpaceOfAContinuation) {
  const std::vector<TokenId> tokens = tokenizer.encode("Hello world", kWith);
  const std::span all(tokens);
  EXPECT_EQ(whole(all.subspan(2), {}, all.first(2)), " world");
  EXPECT_EQ(whole(all.subspan(1), {}, all.first(1)), "Hello world");
}

TEST_P(Text, HoldsBackOnlyWhatMayStartAStopString) {
  const std::vector<TokenId> tokens = encode("Hello world stop");
  EXPECT_THAT(pieces(tokens, {"lo wx", "op!", ""}), ElementsAre("Hel", "lo world", " st", "op"));
  EXPECT_FALSE(stopped);
  EXPECT_THAT(pieces(tokens, {"lo wo"}), ElementsAre("Hel", "", "", ""));
  EXPECT_TRUE(stopped);
}

TEST_P(Text, StopsAtTheStringThatEndsFirst) {
  EXPECT_EQ(whole(encode("Hello world"), {"Hello world", "wo", "o wo"}), "Hell");
  EXPECT_EQ(whole(encode("aabaabaac!"), {"aabaac"}), "aab");
  EXPECT_EQ(whole(encode("a😁b😀c"), {"😀"}), "a😁b");
}

// The reference is the tokenizer's own decoding of the whole reply, and std::string::find.
TEST_P(Text, PiecesAddUpToTheDecodedText) {
  const Strings parts{"Hello", " world", " ", "é", "😀", "ab", "st", "op", "</s>", "\n", "語"};
  std::mt19937 random(1);
  const auto some_text = [&](size_t count) {
    std::string text;
    while (count-- > 0) text += parts[random() % parts.size()];
    return text;
  };
  for (int round = 0; round < 500; ++round) {
    std::vector<TokenId> tokens = encode(some_text(12));
    if (GetParam() == "byte_level" && round % 2 == 0) {  // Mostly bytes that form no character.
      for (TokenId& token : tokens) token = static_cast<TokenId>(random() % 280);
    }
    const std::string text = tokenizer.decode(tokens, kWithout);
    const std::string stop = some_text(1 + round % 3);
    ASSERT_EQ(whole(tokens), text);
    ASSERT_EQ(whole(tokens, {stop}), text.substr(0, text.find(stop)));
    ASSERT_EQ(stopped, text.find(stop) != std::string::npos);
    for (const std::string& piece : pieces(tokens, {stop})) {
      ASSERT_NO_THROW(encode(piece)) << "not UTF-8";
    }
  }
}

TEST_P(Text, StopsAtTheSamePlaceHoweverTheTextIsCutIntoTokens) {
  const Strings letters{"a", "b", "s", "t", "é", "😀"};
  std::mt19937 random(2);
  const auto some_text = [&](size_t most) {
    std::string text;
    for (size_t count = 1 + random() % most; count > 0; --count) {
      text += letters[random() % letters.size()];
    }
    return text;
  };
  for (int round = 0; round < 500; ++round) {
    const Strings stops{some_text(3), some_text(4), some_text(5)};
    std::vector<TokenId> tokens;
    for (int chunk = 0; chunk < 8; ++chunk) {
      std::ranges::copy(encode(some_text(6)), std::back_inserter(tokens));
    }
    // The string that ends first, and of those the longest.
    const std::string text = tokenizer.decode(tokens, kWithout);
    std::pair first{text.size() + 1, text.size()};
    for (const std::string& stop : stops) {
      const size_t start = text.find(stop);
      if (start != std::string::npos) first = std::min(first, {start + stop.size(), start});
    }
    ASSERT_EQ(whole(tokens, stops), text.substr(0, first.second)) << text;
    ASSERT_EQ(stopped, first.first <= text.size());
  }
}

TEST(Tokenizer, NamesADamagedFileAndNeverSkipsIt) {
  namespace fs = std::filesystem;
  for (const std::string name :
       {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja",
        "chat_template.json"}) {
    const ModelFolder model;
    const auto opening = [&] { const Tokenizer tokenizer(model.path()); };
    fs::copy(data_folder() / "byte_level/tokenizer.json", model.path());
    model.write(name, "version https://git-lfs.github.com/spec/v1\n");
    EXPECT_THAT(opening, is_refused_with(name + " is a Git LFS pointer"));
    fs::remove(model.path() / name);
    fs::create_symlink("deleted_blob", model.path() / name);
    EXPECT_TRUE(Tokenizer::exists_in(model.path()));
    EXPECT_THAT(opening, is_refused_with(name + " is a broken link"));
  }
}

}  // namespace
}  // namespace warploom

#include "text/reply_text.h"

#include "text/model_folder.h"

namespace warploom {
namespace {

class KeptText : public testing::Test {
 protected:
  std::string read(std::string_view text, const ReplyTextOptions& options) {
    ReplyText reply(tokenizer, StopStrings({"o w", "ab"}), {}, options);
    std::string whole;
    for (const TokenId token : tokenizer.encode(text, SpecialTokens::kWithout)) {
      whole += reply.add(token);
      characters.push_back(reply.last_characters());
    }
    stop = reply.stop_string();
    return whole + reply.finish();
  }

  const Tokenizer tokenizer{data_folder() / "markers"};
  std::vector<std::string> characters;
  std::optional<std::string> stop;
};

TEST_F(KeptText, HasSpecialTokensOnRequest) {
  EXPECT_EQ(read("<s>[ARGS]😀", {}), "😀");
  EXPECT_THAT(characters, testing::ElementsAre("<s>", "[ARGS]", "", "", "", "😀"));
  EXPECT_EQ(read("<s>[ARGS]😀", {.markers = {"[ARGS]"}}), "[ARGS]😀");
  EXPECT_EQ(read("<s>[ARGS]😀", {.keep_special_tokens = true}), "<s>[ARGS]😀");
}

TEST_F(KeptText, EndsWithTheStopStringOnRequest) {
  EXPECT_EQ(read("Hello world", {.keep_stop_string = true}), "Hello w");
  EXPECT_EQ(stop, "o w");
}

TEST_F(KeptText, GoesPastAStopStringWithinMinTokens) {
  EXPECT_EQ(read("Hello world ab!", {.min_tokens = 2}), "Hello world ");
  EXPECT_EQ(stop, "ab");
}

}  // namespace
}  // namespace warploom

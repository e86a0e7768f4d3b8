#include "scheduler/token_filter.h"

#include <gmock/gmock.h>

#include "scheduler/fake_constraint.h"

namespace warploom {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Tokens = std::vector<TokenId>;

constexpr int kVocabulary = 6;

class Filter {
 public:
  explicit Filter(Request request, Tokens end_tokens = {0, 1000})
      : end_tokens_(std::move(end_tokens)), filter_(request, end_tokens_, kVocabulary) {}

  Tokens after(const Tokens& generated) {
    MaskWord mask = 0;
    filter_.fill(generated, end_tokens_, {&mask, 1});
    Tokens allowed;
    for (TokenId token = 0; token < kMaskWordBits; ++token) {
      if (allows(&mask, token)) allowed.push_back(token);
    }
    return allowed;
  }

  const TokenFilter* operator->() const { return &filter_; }

 private:
  Tokens end_tokens_;
  TokenFilter filter_;
};

// Allows 0, 2 and 3 twice, and is then complete.
std::shared_ptr<const TokenConstraint> two_tokens() {
  return fake_constraint([](const Tokens& reply,
                            TokenId token) { return reply.size() < 2 && token != 1 && token < 4; },
                         2);
}

TEST(TokenFilter, MasksStopTokensOnlyUntilMinTokens) {
  Filter filter({.min_tokens = 2});
  EXPECT_TRUE(filter->applies_after(1));
  EXPECT_FALSE(filter->applies_after(2));
  EXPECT_THAT(filter.after({3}), ElementsAre(1, 2, 3, 4, 5));
}

TEST(TokenFilter, BansTheLastTokenOfASequenceAfterItsOthers) {
  Filter filter({.allowed_tokens = {5, 2, 3, 4, 2}, .banned_sequences = {{5}, {2, 3, 4}}});
  EXPECT_THAT(filter.after({}), ElementsAre(2, 3, 4));
  EXPECT_THAT(filter.after({3}), ElementsAre(2, 3, 4));
  EXPECT_THAT(filter.after({3, 2, 3}), ElementsAre(2, 3));
}

TEST(TokenFilter, ACompleteConstraintEndsTheReplyWhateverElseIsAsked) {
  Filter filter({.constraint = two_tokens(), .min_tokens = 9, .allowed_tokens = {3, 4}});
  EXPECT_THAT(filter.after({}), ElementsAre(3));
  EXPECT_THAT(filter.after({3, 3}), ElementsAre(0));
  EXPECT_FALSE(filter->ending());
}

TEST(TokenFilter, AllowsNoEndTokenBeforeTheConstraintMayEnd) {
  EXPECT_THAT(Filter({.constraint = two_tokens()}).after({2}), ElementsAre(2, 3));
}

TEST(TokenFilter, StopsByItselfInAModelWithoutEndTokens) {
  Filter filter({.constraint = two_tokens()}, {});
  EXPECT_EQ(filter.after({2, 2}).size(), kVocabulary);
  EXPECT_EQ(filter->ending().value().reason, FinishReason::kStop);
}

TEST(TokenFilter, AnEmptyMaskIsAnErrorThatNoBackEndSees) {
  Filter filter({.constraint = two_tokens(), .allowed_tokens = {5}});
  EXPECT_EQ(filter.after({}).size(), kVocabulary);
  EXPECT_EQ(filter->ending().value().reason, FinishReason::kError);
  EXPECT_THAT(filter->ending().value().error, HasSubstr("allow no token"));
}

}  // namespace
}  // namespace warploom

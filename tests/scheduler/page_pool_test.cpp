#include "cache/page_pool.h"

#include <gtest/gtest.h>

#include <vector>

namespace warploom {
namespace {

using Pages = std::vector<PageId>;

// One page of tokens for each value.
std::vector<TokenId> filled_with(const std::vector<TokenId>& values) {
  std::vector<TokenId> tokens;
  for (const TokenId value : values) tokens.insert(tokens.end(), kPageTokens, value);
  return tokens;
}

Pages publish(PagePool& pool, const std::vector<TokenId>& values) {
  const std::vector<TokenId> tokens = filled_with(values);
  Pages pages;
  while (pages.size() < values.size()) {
    pages.push_back(pool.allocate());
    pages.back() = pool.publish({tokens}, pages);
  }
  return pages;
}

Pages match(const PagePool& pool, const std::vector<TokenId>& tokens) {
  Pages pages;
  pool.match({tokens}, pages);
  return pages;
}

TEST(PagePool, ReusesAFreedPageBeforeAnUntouchedOne) {
  PagePool pool(8);
  const Pages pages = {pool.allocate(), pool.allocate(), pool.allocate()};
  pool.release(Pages{pages[1]});
  EXPECT_EQ(pool.allocate(), pages[1]);
}

TEST(PagePool, APageIsInUseUntilItsLastHolderReleasesIt) {
  PagePool pool(2);
  const Pages pages = publish(pool, {1});
  pool.retain(pages[0]);
  pool.release(pages);
  EXPECT_EQ(pool.available(), 1);
  pool.release(pages);
  EXPECT_EQ(pool.available(), 2);
}

TEST(PagePool, MatchesOnlyTheSameTokensAfterTheSameParent) {
  PagePool pool(4);
  const Pages pages = publish(pool, {1, 2});
  EXPECT_EQ(match(pool, filled_with({1, 2, 3})), pages);
  EXPECT_EQ(match(pool, filled_with({2})), Pages{});

  std::vector<TokenId> tokens = filled_with({1, 2});
  tokens.back() = 3;
  EXPECT_EQ(match(pool, tokens), Pages{pages[0]});
  tokens.pop_back();
  EXPECT_EQ(match(pool, tokens), Pages{pages[0]});
}

TEST(PagePool, KeepsTheFirstOfTwoEqualPages) {
  PagePool pool(2);
  const Pages first = publish(pool, {1});
  EXPECT_EQ(publish(pool, {1}), first);
}

TEST(PagePool, EvictsTheLeastRecentlyUsedLeaf) {
  PagePool pool(4);
  const Pages a = publish(pool, {1, 2});
  const Pages b = publish(pool, {3, 4});
  pool.release(a);
  pool.release(b);
  pool.retain(a[0]);
  pool.release(Pages{a[0]});

  EXPECT_EQ(pool.allocate(), a[1]);
  EXPECT_EQ(pool.allocate(), b[1]);
  EXPECT_EQ(pool.allocate(), b[0]);
  EXPECT_EQ(match(pool, filled_with({1, 2})), Pages{a[0]});
  EXPECT_EQ(match(pool, filled_with({3, 4})), Pages{});
}

TEST(PagePool, EvictsRatherThanTouchANewPageOnceIdlePagesPassTheirBudget) {
  PagePool pool(100, /*idle_budget=*/2);
  for (TokenId value = 0; value < 20; ++value) {
    const Pages pages = publish(pool, {value});
    EXPECT_LT(pages[0], 1 + 2);
    pool.release(pages);
  }
  EXPECT_EQ(match(pool, filled_with({16})).size(), 0);
  EXPECT_EQ(match(pool, filled_with({17})).size(), 1);
}

TEST(PagePool, OneGrowingChatKeepsItsWholePrefixWhateverTheBudget) {
  PagePool pool(8, /*idle_budget=*/0);
  std::vector<TokenId> turns;
  for (TokenId turn = 0; turn < 8; ++turn) {
    turns.push_back(turn);
    Pages pages = match(pool, filled_with(turns));
    ASSERT_EQ(pages.size(), turn);
    for (const PageId page : pages) pool.retain(page);
    pages.push_back(pool.allocate());
    pool.publish({filled_with(turns)}, pages);
    pool.release(pages);
  }
}

}  // namespace
}  // namespace warploom

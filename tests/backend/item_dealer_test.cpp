// It runs on the host, and needs no GPU.
#include "cuda/item_dealer.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

namespace warploom::cuda {
namespace {

struct Deal {
  ItemRule rule;
  std::vector<AttentionItem> items;
  std::vector<AttentionItem> split;
  std::vector<int> hand_tiles;
  std::set<int> parts;
  int pooled = 0;

  // Reads the items as the kernel's blocks do, and expects every tile of every row once.
  Deal(const std::vector<int>& lengths, int heads, int hands, int max_parts)
      : rule(ItemRule::for_latents(heads, hands)), hand_tiles(hands) {
    std::vector<std::vector<int>> visits;
    for (const int length : lengths) {
      items.push_back({static_cast<int>(items.size()), 1, length - 1, 0, kAllSegments, 0});
      visits.emplace_back(tiles_of(items.back()));
    }
    pooled = deal_items(rule, hands, max_parts, items, split);
    const size_t dealt = items.size() - pooled;
    EXPECT_LE(items.size(), lengths.size() + size_t{2} * max_parts + hands);
    for (int hand = 0; hand < hands; ++hand) {
      for (size_t round = 0;; ++round) {
        const size_t place = round * hands + (round % 2 == 0 ? hand : hands - 1 - hand);
        if (place >= dealt || items[place].rows == 0) break;
        visit(items[place], visits[items[place].first_row], max_parts);
        hand_tiles[hand] += rule.tiles_in(items[place]);
      }
    }
    for (size_t place = dealt; place < items.size(); ++place) {
      visit(items[place], visits[items[place].first_row], max_parts);
      *std::ranges::min_element(hand_tiles) += rule.tiles_in(items[place]);
    }
    for (const std::vector<int>& row : visits) EXPECT_EQ(row, std::vector(row.size(), 1));
  }

  void visit(const AttentionItem& item, std::vector<int>& visits, int max_parts) {
    const int first = std::max(item.segment, 0) * rule.segment_tiles;
    for (int tile = 0; tile < rule.tiles_in(item); ++tile) ++visits.at(first + tile);
    if (item.segment == kAllSegments) return;
    EXPECT_TRUE(item.part() >= 0 && item.part() < max_parts && parts.insert(item.part()).second);
    const auto head = std::ranges::find(split, item.first_row, &AttentionItem::first_row);
    ASSERT_NE(head, split.end());
    EXPECT_EQ(item.part() - head->part(), std::max(item.segment + 1 - head->segments, 0));
  }
};

TEST(ItemDealer, CoversEveryTileOnce) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](int end) { return static_cast<int>(random() % end); };
    std::vector<int> lengths(below(seed % 2 == 0 ? 8 : 400));
    for (int& length : lengths) length = 1 + below(below(10) == 0 ? 100'000 : 5000);
    Deal(lengths, seed % 3 == 0 ? 128 : 16, 1 + below(132), below(5) == 0 ? below(40) : 2048);
  }
}

TEST(ItemDealer, EvensOutALargeBatchWithFewParts) {
  std::vector<int> lengths(128);
  for (int i = 0; i < 128; ++i) lengths[i] = 4096 + 64 * i;
  const Deal deal(lengths, 16, 132, 2048);
  EXPECT_GT(deal.pooled, 132);
  EXPECT_LE(std::ranges::max(deal.hand_tiles), 65);  // The mean is 62.
  EXPECT_LT(deal.parts.size(), 400);                 // Of 1,080 segments.
}

TEST(ItemDealer, SpreadsALoneRowBySegment) {
  const Deal deal({8192}, 16, 132, 2048);
  EXPECT_EQ(std::ranges::count(deal.hand_tiles, deal.rule.segment_tiles), 8);
}

}  // namespace
}  // namespace warploom::cuda

#include "cuda/item_dealer.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <utility>

namespace warploom::cuda {
namespace {

// Each item goes to the hand with the fewest tiles.
class Hands {
 public:
  Hands(int count, int most_items, std::vector<AttentionItem>& dealt)
      : count_(count), most_items_(most_items), dealt_(dealt) {
    for (int index = 0; index < count; ++index) open_.push({.index = index});
  }

  int64_t fewest_tiles() const { return open_.top().tiles; }

  void deal(const AttentionItem& item, int tiles) {
    const auto [held_tiles, round, index] = open_.top();
    open_.pop();
    const int place = round * count_ + (round % 2 == 0 ? index : count_ - 1 - index);
    if (place >= std::ssize(dealt_)) dealt_.resize(place + 1);
    dealt_[place] = item;
    if (round + 1 < most_items_) open_.push({held_tiles + tiles, round + 1, index});
  }

 private:
  struct Hand {
    int64_t tiles = 0;
    int items = 0;
    int index = 0;

    auto operator<=>(const Hand&) const = default;
  };

  int count_;
  int most_items_;
  std::vector<AttentionItem>& dealt_;
  std::priority_queue<Hand, std::vector<Hand>, std::greater<>> open_;
};

}  // namespace

int deal_items(const ItemRule& rule, int hands, int max_parts, std::vector<AttentionItem>& items,
               std::vector<AttentionItem>& split) {
  const auto tiles_in = [&](const AttentionItem& item) { return rule.tiles_in(item); };
  std::vector<AttentionItem> whole = std::exchange(items, {});
  std::ranges::stable_sort(whole, std::greater{}, tiles_in);
  int64_t all_tiles = 0;
  for (const AttentionItem& item : whole) all_tiles += tiles_of(item);
  // Memory serves some blocks a tenth faster than others, so the last of long hands is pooled.
  const auto fair_tiles = ceil_div<int64_t>(all_tiles, hands);
  const bool pools = rule.ways == 1 && fair_tiles >= int64_t{4} * rule.segment_tiles;
  const int64_t hand_tiles = pools ? fair_tiles - fair_tiles / 10 : fair_tiles;

  Hands dealer(hands, ceil_div(static_cast<int>(whole.size()) + max_parts, hands), items);
  std::vector<AttentionItem> later;
  int parts = 0;
  for (AttentionItem item : whole) {
    const int64_t room = hand_tiles - dealer.fewest_tiles();
    const int segments = ceil_div(tiles_of(item), rule.segment_tiles);
    const auto kept = static_cast<int>(std::max<int64_t>(room / rule.segment_tiles, 1));
    const int own_parts = 1 + segments - kept;
    if (item.rows == 1 && tiles_of(item) > room && own_parts > 1 &&
        parts + own_parts <= max_parts) {
      item.segment = 0;
      item.first_part = parts + 1 - kept;
      parts += own_parts;
      AttentionItem part = item;
      for (part.segment = kept; part.segment < segments; ++part.segment) later.push_back(part);
      item.segments = kept;
      split.push_back(item);
    }
    dealer.deal(item, tiles_in(item));
  }
  std::ranges::stable_sort(later, std::greater{}, tiles_in);
  auto part = later.begin();
  for (; part != later.end(); ++part) {
    if (pools && dealer.fewest_tiles() + tiles_in(*part) > hand_tiles) break;
    dealer.deal(*part, tiles_in(*part));
  }
  items.insert(items.end(), part, later.end());
  return static_cast<int>(later.end() - part);
}

}  // namespace warploom::cuda

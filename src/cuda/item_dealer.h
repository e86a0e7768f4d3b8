// Deals latent decode's items to its blocks, so that all end together and few rows are split. Each
// part of a split row is written to memory and read again, which costs as much as a page or two.
#pragma once

#include <vector>

#include "cuda/kernels/item_rule.h"

namespace warploom::cuda {

// Reorders `items` as WorkList reads them, for `hands` sets of `rule.ways` blocks. A hand's items
// end at one without rows. A row that does not fit its hand keeps the first segments that do, as
// one part, and its others go where there is room; `split` gets the item of its first part.
// Returns how many items follow the hands as a pool. There are at most `2 * max_parts + hands` more
// items than before.
int deal_items(const ItemRule& rule, int hands, int max_parts, std::vector<AttentionItem>& items,
               std::vector<AttentionItem>& split);

}  // namespace warploom::cuda

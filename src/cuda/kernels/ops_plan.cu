#include "cuda/kernels/numbers.cuh"
#include "cuda/kernels/ops_plan.h"

namespace warploom::cuda {
namespace {

__device__ int start_of(const Sequences& all, int index) {
  return all.starts.data != nullptr ? read<int>(all.starts, index) : index * all.rows_each;
}

// As one item, which has no rows if the sequence is left out.
__device__ AttentionItem sequence_at(const Sequences& all, int index) {
  if (index >= all.count) return {};
  const int first = start_of(all, index), end = start_of(all, index + 1);
  const int length = read<int>(all.lengths, index);
  if (first < 0 || end < first || end > all.rows) return {};
  const int rows = end - first;
  if (length < rows || length > all.max_tokens) return {};
  return {first, rows, length - rows, index * all.pages_stride, kAllSegments, 0};
}

template <typename Visit>
__device__ void for_each_item(const Sequences& all, const ItemList& list, int index, Visit visit) {
  const AttentionItem whole = sequence_at(all, index);
  if (whole.rows < list.fewest_rows || whole.rows > list.most_rows) return;
  for (int row = 0; row < whole.rows; row += list.rule.item_rows) {
    visit(AttentionItem{whole.first_row + row, min(list.rule.item_rows, whole.rows - row),
                        whole.first_position + row, whole.first_page, kAllSegments, 0});
  }
}

// The items after splitting, the same in every call. The whole block must call it.
template <typename Visit>
__device__ void for_each_piece(const Sequences& all, const ItemList& list, int64_t all_tiles,
                               Visit visit) {
  int64_t parts = 0;
  for (int first = 0; first < all.count; first += kOpsThreads) {
    const int index = first + threadIdx.x;
    int64_t wanted = 0;
    for_each_item(all, list, index, [&](const AttentionItem& item) {
      wanted += list.rule.parts_of(item, all_tiles);
    });
    int64_t total;
    int64_t part = parts + scan_block(wanted, total) - wanted;
    __syncthreads();
    parts += total;
    for_each_item(all, list, index, [&](AttentionItem item) {
      const int segments = list.rule.parts_of(item, all_tiles);
      item.first_part = static_cast<int32_t>(part);
      part += segments;
      if (segments == 0 || part > list.max_parts) return visit(item);
      for (item.segment = 0; item.segment < segments; ++item.segment) visit(item);
    });
  }
}

// A counting sort, with a bin for each number of tiles.
__device__ void list_items(const Sequences& all, const ItemList& list, AttentionItems& items,
                           AttentionItems* split) {
  __shared__ int places[kOpsThreads];
  __shared__ int splits;
  const auto place_of = [&](const AttentionItem& item) {
    return places + max(kOpsThreads - list.rule.tiles_in(item), 0);
  };
  places[threadIdx.x] = 0;
  if (threadIdx.x == 0) splits = 0;
  int64_t tiles = 0;
  for (int index = threadIdx.x; index < all.count; index += kOpsThreads) {
    for_each_item(all, list, index, [&](const AttentionItem& item) { tiles += tiles_of(item); });
  }
  tiles = reduce_block(tiles, Sum{});

  for_each_piece(all, list, tiles,
                 [&](const AttentionItem& item) { atomicAdd(place_of(item), 1); });
  __syncthreads();
  const int own = places[threadIdx.x];
  int count;
  places[threadIdx.x] = scan_block(own, count) - own;
  __syncthreads();

  // Only sequences that overlap can pass the capacity.
  const bool fits = count <= list.capacity;
  for_each_piece(all, list, tiles, [&](const AttentionItem& item) {
    if (!fits) return;
    list.items[atomicAdd(place_of(item), 1)] = item;
    if (item.segment == 0 || (list.lists_whole_rows && item.segment == kAllSegments)) {
      list.split[atomicAdd(&splits, 1)] = item;
    }
  });
  __syncthreads();
  if (threadIdx.x > 0) return;
  items = {list.items, fits ? count : 0};
  if (split != nullptr) *split = {list.split, splits};
}

__device__ DeviceRow row_at(const Sequences& all, int row) {
  int index = 0;
  for (int end = all.count; end - index > 1;) {
    const int middle = (index + end) / 2;
    if (start_of(all, middle) <= row) {
      index = middle;
    } else {
      end = middle;
    }
  }
  const AttentionItem whole = sequence_at(all, index);
  const int i = row - whole.first_row;
  if (i < 0 || i >= whole.rows) return {.page = kNoPage};
  const int position = whole.first_position + i;
  return {.position = position,
          .page = all.pages[whole.first_page + position / kPageTokens],
          .clears_tail = i > 0 && i == whole.rows - 1 ? 1 : 0};
}

}  // namespace

extern "C" __global__ __launch_bounds__(kOpsThreads) void plan_attention(
    const __grid_constant__ PlanParams p) {
  if (blockIdx.x < kListingBlocks) {
    const bool decodes = blockIdx.x == 0;
    list_items(p.sequences, decodes ? p.decode : p.prefill,
               decodes ? p.step->decode : p.step->prefill, decodes ? &p.step->split : nullptr);
    return;
  }
  const int row = (blockIdx.x - kListingBlocks) * kOpsThreads + threadIdx.x;
  if (row < p.sequences.rows) p.rows[row] = row_at(p.sequences, row);
  if (row > 0) return;
  p.step->row_count = p.sequences.rows;
  p.step->rows = p.rows;
  p.step->pooled = 0;
  p.step->pages = p.sequences.pages;
}

}  // namespace warploom::cuda

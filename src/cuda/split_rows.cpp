#include "cuda/split_rows.h"

#include <algorithm>

#include "comm/gather.h"
#include "cuda/matrices.h"

namespace warploom::cuda {

size_t SplitRows::bytes(const Matrix& partial, int members) {
  return std::max<size_t>(Slots::bytes_for_each(partial, members) * members, 1);
}

SplitRows::SplitRows(const PeerGroup& group, const Matrix& partial)
    : group_(group),
      memory_(allocate_device(bytes(partial, group.group().size()))),
      slots_(gather_from(group.group(), Slots{memory_.get(), Slots::bytes_for_each(
                                                                 partial, group.group().size())})) {
}

Transfer SplitRows::scatter(RowCount rows, const Matrix& partial) const {
  return scatter_of(group_.link(), rows.on_device, partial, slots_);
}

void SplitRows::sum(Stream& stream, const Matrix* partial, const Norm& norm, const Matrix& normed) {
  const auto& [rows, residual] = split_.value();
  launch_sum_own_rows(stream, group_.links(), std::min(group_.blocks(), rows.most),
                      slots_[group_.links().index], partial,
                      norm_params(rows.on_device, norm, residual, normed), residual.dtype);
  if (partial != nullptr) ungathered_.clear();
  if (norm.weight != nullptr) ungathered_.push_back(content_of(normed));
}

std::optional<Transfer> SplitRows::gather(Stream& stream, const Matrix& normed) {
  if (std::erase(ungathered_, content_of(normed)) == 0) return std::nullopt;
  return begin_gather(stream, group_.link(), split_.value().rows.on_device, normed,
                      gather_from(group_.group(), normed));
}

void SplitRows::make_whole(Stream& stream) {
  if (split_) group_.share(stream, split_->rows, split_->residual, DeviceGroup::Parts::kRows);
  split_.reset();
  ungathered_.clear();
}

}  // namespace warploom::cuda

#include "cuda/collectives.h"

#include <utility>

#include "cuda/gpu.h"
#include "cuda/nccl_group.h"

namespace warploom::cuda {
namespace {

// On a shared GPU, those who wait leave half of it to those they wait for.
int blocks_of(const BackendOptions& options, int all) {
  return options.gpu_sharers == 1 ? all : std::max(all / (2 * options.gpu_sharers), 1);
}

// For the parts of a sum, whose shares of the rows round up, or for the logits.
size_t staging_bytes(const BackendOptions& options, const Matrix& partial) {
  const size_t rows = options.limits.rows + options.peers.tensor.size();
  return std::max(size_of(partial.dtype) * partial.stride * rows,
                  sizeof(float) * options.vocabulary * options.limits.outputs);
}

bool is_near(const Group& group) { return group.size() > 1 && group.is_local(); }

bool may_split(const BackendOptions& options) {
  return is_near(options.peers.tensor) && options.overlaps(options.limits.rows);
}

// The stage before and this one, or this one and the next.
std::optional<Group> pair_from(const Group& pipeline, int first) {
  if (first < 0 || first + 1 == pipeline.size()) return std::nullopt;
  return pipeline.part(first, 2);
}

}  // namespace

void Collectives::check(const Peers& peers) {
  const auto check_size = [](const Group& group, int most_apart) {
    const int most = group.is_local() ? kMaxPeers : most_apart;
    if (group.size() <= most) return;
    throw InputError("at most {} GPUs share a layer, not {}; add --pipeline-parallel-size instead",
                     most, group.size());
  };
  check_size(peers.tensor, kMaxParties);
  check_size(peers.experts, kMaxParties * peers.tensor.size());
}

size_t Collectives::bytes(const BackendOptions& options, const Matrix& partial,
                          int multiprocessors) {
  const auto bytes_of = [&](const std::optional<Group>& group, size_t staging) -> size_t {
    if (!group || group->size() == 1) return 0;
    return group->is_local() ? PeerGroup::bytes(group->size(), blocks_of(options, multiprocessors))
                             : NcclGroup::kReserveBytes + staging;
  };
  const auto& [tensor, pipeline, experts] = options.peers;
  return bytes_of(tensor, staging_bytes(options, partial)) +
         bytes_of(pair_from(pipeline, pipeline.index() - 1), 0) +
         bytes_of(pair_from(pipeline, pipeline.index()), 0) +
         (is_near(experts) ? PeerGroup::bytes(experts.size(), 1) : 0) +
         (may_split(options) ? SplitRows::bytes(partial, tensor.size()) : 0);
}

Collectives::Collectives(Stream& stream, const BackendOptions& options, const Matrix& partial) {
  const auto join = [&](const std::optional<Group>& group,
                        size_t staging) -> std::unique_ptr<DeviceGroup> {
    if (!group || group->size() == 1) return nullptr;
    if (!group->is_local()) return std::make_unique<NcclGroup>(stream, *group, staging);
    return std::make_unique<PeerGroup>(stream, *group,
                                       blocks_of(options, Gpu::use().multiprocessors()), options);
  };
  const auto& [tensor, pipeline, experts] = options.peers;
  tensor_ = join(tensor, staging_bytes(options, partial));
  if (is_near(experts)) experts_.emplace(stream, experts, 1, options);
  if (may_split(options)) split_.emplace(*near_tensor(), partial);
  with_earlier_ = join(pair_from(pipeline, pipeline.index() - 1), 0);
  with_later_ = join(pair_from(pipeline, pipeline.index()), 0);
}

Collectives::Destination Collectives::destination(RowCount rows, const Matrix& partial,
                                                  const Matrix& residual) {
  if (!tensor_) return {residual, true};
  return {partial, std::exchange(pending_, PendingSum{rows, partial, residual}).has_value()};
}

std::optional<Transfer> Collectives::scatter() {
  if (!pending_ || !splits(pending_->rows)) return std::nullopt;
  pending_->is_scattered = true;
  return split_->scatter(pending_->rows, pending_->partial);
}

void Collectives::note_own_rows(Stream& stream, RowCount rows, const Matrix& residual) {
  if (splits(rows)) return split_->hold(rows, residual);
  if (tensor_) tensor_->share(stream, rows, residual, DeviceGroup::Parts::kRows);
}

void Collectives::sum(Stream& stream, const Norm& norm, const Matrix& normed) {
  const auto [rows, partial, residual, is_scattered] =
      std::exchange(pending_, std::nullopt).value();
  if (!splits(rows)) return tensor_->sum(stream, rows, partial, residual, norm, normed);
  if (!is_scattered) launch_carry(stream, split_->scatter(rows, partial));
  split_->hold(rows, residual);
  split_->sum(stream, &partial, norm, normed);
}

void Collectives::settle(Stream& stream) {
  if (pending_) sum(stream, {}, Matrix(pending_->residual));
}

void Collectives::make_whole(Stream& stream) {
  settle(stream);
  if (split_) split_->make_whole(stream);
}

bool Collectives::normalize(Stream& stream, const Norm& norm, const Matrix& in, const Matrix& out) {
  if (pending_ && pending_->residual.data == in.data) {
    sum(stream, norm, out);
    return true;
  }
  if (!split_ || !split_->holds(in)) return false;
  split_->sum(stream, nullptr, norm, out);
  return true;
}

std::optional<Transfer> Collectives::gather(Stream& stream, const Matrix& in) {
  return split_ ? split_->gather(stream, in) : std::nullopt;
}

void Collectives::send_on(Stream& stream, RowCount rows, const Matrix& residual) {
  make_whole(stream);
  with_later_->share(stream, rows, residual, DeviceGroup::Parts::kFirstHasAll);
}

void Collectives::take_over(Stream& stream, RowCount rows, const Matrix& residual) const {
  with_earlier_->share(stream, rows, residual, DeviceGroup::Parts::kFirstHasAll);
}

}  // namespace warploom::cuda

#include "cuda/collectives.h"

#include <utility>

#include "cuda/gpu.h"
#include "cuda/nccl_group.h"

namespace warploom::cuda {
namespace {

// On a shared GPU, those who wait leave half of it to those they wait for.
int blocks_of(const BackendOptions& options) {
  const int all = Gpu::use().multiprocessors();
  return options.gpu_sharers == 1 ? all : std::max(all / (2 * options.gpu_sharers), 1);
}

// For the parts of a sum, whose shares of the rows round up, or for the logits.
size_t staging_bytes(const BackendOptions& options, const Matrix& partial) {
  const size_t rows = options.limits.rows + options.peers.tensor.size();
  return std::max(size_of(partial.dtype) * partial.stride * rows,
                  sizeof(float) * options.vocabulary * options.limits.outputs);
}

// The stage before and this one, or this one and the next.
std::optional<Group> pair_from(const Group& pipeline, int first) {
  if (first < 0 || first + 1 == pipeline.size()) return std::nullopt;
  return pipeline.part(first, 2);
}

}  // namespace

void Collectives::check(const Peers& peers) {
  if (!peers.experts.is_local()) {
    throw InputError(
        "GPUs that share experts must be in one process; leave --enable-expert-parallel out, or "
        "give each stage a process");
  }
  const int size = std::max(peers.tensor.size(), peers.experts.size());
  const int most = peers.tensor.is_local() ? kMaxPeers : kMaxParties;
  if (size <= most) return;
  throw InputError("at most {} GPUs share a layer, not {}; add --pipeline-parallel-size instead",
                   most, size);
}

size_t Collectives::bytes(const BackendOptions& options, const Matrix& partial) {
  const auto bytes_of = [&](const std::optional<Group>& group, size_t staging) -> size_t {
    if (!group || group->size() == 1) return 0;
    return group->is_local() ? PeerGroup::bytes(group->size(), blocks_of(options))
                             : NcclGroup::kReserveBytes + staging;
  };
  const auto& [tensor, pipeline, experts] = options.peers;
  return bytes_of(tensor, staging_bytes(options, partial)) +
         bytes_of(pair_from(pipeline, pipeline.index() - 1), 0) +
         bytes_of(pair_from(pipeline, pipeline.index()), 0) +
         (experts.size() > 1 ? PeerGroup::bytes(experts.size(), 1) : 0);
}

Collectives::Collectives(Stream& stream, const BackendOptions& options, const Matrix& partial) {
  const auto join = [&](const std::optional<Group>& group,
                        size_t staging) -> std::unique_ptr<DeviceGroup> {
    if (!group || group->size() == 1) return nullptr;
    if (!group->is_local()) return std::make_unique<NcclGroup>(stream, *group, staging);
    return std::make_unique<PeerGroup>(stream, *group, blocks_of(options), options);
  };
  const auto& [tensor, pipeline, experts] = options.peers;
  tensor_ = join(tensor, staging_bytes(options, partial));
  if (experts.size() > 1) experts_.emplace(stream, experts, 1, options);
  with_earlier_ = join(pair_from(pipeline, pipeline.index() - 1), 0);
  with_later_ = join(pair_from(pipeline, pipeline.index()), 0);
}

Collectives::Destination Collectives::destination(RowCount rows, const Matrix& partial,
                                                  const Matrix& residual) {
  if (!tensor_) return {residual, true};
  return {partial, std::exchange(pending_, PendingSum{rows, partial, residual}).has_value()};
}

bool Collectives::settle(Stream& stream, const Norm& norm, const Matrix* normed) {
  if (!pending_) return false;
  const auto [rows, partial, residual] = *std::exchange(pending_, std::nullopt);
  tensor_->sum(stream, rows, partial, residual, norm, normed != nullptr ? *normed : residual);
  return true;
}

void Collectives::send_on(Stream& stream, RowCount rows, const Matrix& residual) {
  settle(stream);
  with_later_->share(stream, rows, residual, DeviceGroup::Parts::kFirstHasAll);
}

void Collectives::take_over(Stream& stream, RowCount rows, const Matrix& residual) const {
  with_earlier_->share(stream, rows, residual, DeviceGroup::Parts::kFirstHasAll);
}

}  // namespace warploom::cuda

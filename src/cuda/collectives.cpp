#include "cuda/collectives.h"

#include <utility>

#include "cuda/gpu.h"

namespace warploom::cuda {
namespace {

// On a shared GPU, those who wait leave half of it to those they wait for.
int blocks_of(const BackendOptions& options) {
  const int all = Gpu::use().multiprocessors();
  return options.gpu_sharers == 1 ? all : std::max(all / (2 * options.gpu_sharers), 1);
}

}  // namespace

void Collectives::check(const Peers& peers) {
  const int size = std::max(peers.tensor.size(), peers.experts.size());
  if (size <= kMaxPeers) return;
  throw InputError("at most {} GPUs share a layer, not {}; add --pipeline-parallel-size instead",
                   kMaxPeers, size);
}

size_t Collectives::bytes(const BackendOptions& options) {
  const auto [tensor, pipeline, experts] = options.peers;
  return (tensor.size() > 1 ? PeerGroup::bytes(tensor.size(), blocks_of(options)) : 0) +
         (pipeline.size() > 1 ? 2 * PeerGroup::bytes(2, blocks_of(options)) : 0) +
         (experts.size() > 1 ? PeerGroup::bytes(experts.size(), 1) : 0);
}

Collectives::Collectives(Stream& stream, const BackendOptions& options) {
  const auto& [tensor, pipeline, experts] = options.peers;
  const int blocks = blocks_of(options);
  if (tensor.size() > 1) tensor_.emplace(stream, tensor, blocks, options);
  if (experts.size() > 1) experts_.emplace(stream, experts, 1, options);
  const int stage = pipeline.index();
  if (stage > 0) with_earlier_.emplace(stream, pipeline.part(stage - 1, 2), blocks, options);
  if (stage + 1 < pipeline.size()) {
    with_later_.emplace(stream, pipeline.part(stage, 2), blocks, options);
  }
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
  with_later_.value().share(stream, rows, residual, PeerGroup::Parts::kFirstHasAll);
}

void Collectives::take_over(Stream& stream, RowCount rows, const Matrix& residual) const {
  with_earlier_.value().share(stream, rows, residual, PeerGroup::Parts::kFirstHasAll);
}

}  // namespace warploom::cuda

#include "cuda/peer_group.h"

#include <algorithm>
#include <utility>

#include "comm/gather.h"
#include "cuda/gpu.h"
#include "cuda/matrices.h"

namespace warploom::cuda {
namespace {

// Half a minute. A stage waits while a step goes through all those before it.
constexpr uint32_t kTicksForAStage = 7;

}  // namespace

PeerGroup::PeerGroup(Stream& stream, Group group, int blocks, const BackendOptions& options)
    : group_(std::move(group)),
      blocks_(blocks),
      memory_(allocate_device(bytes(group_.size(), blocks))),
      ledger_(reinterpret_cast<Ledger*>(memory_.get() + bytes(group_.size(), blocks)) - 1),
      links_{.size = group_.size(),
             .index = group_.index(),
             .patience = kTicksForAStage * options.peers.pipeline.size(),
             .shares_gpu = options.gpu_sharers > 1} {
  stream.clear(memory_.get(), bytes(group_.size(), blocks));
  stream.synchronize();
  struct Member {
    const Gpu* gpu;
    std::byte* inboxes;
    int blocks;
  };
  const Gpu& gpu = Gpu::use();
  for (int index = 0;
       const Member& member : gather_from(group_, Member{&gpu, memory_.get(), blocks})) {
    gpu.reach(*member.gpu);
    links_.inboxes[index++] = reinterpret_cast<char*>(member.inboxes);
    blocks_ = std::min(blocks_, member.blocks);
  }
}

void PeerGroup::sum(Stream& stream, RowCount rows, const Matrix& partial, const Matrix& residual,
                    const Norm& norm, const Matrix& normed) const {
  stream.launch(
      fmt::format("sum_rows_{}", name_of(residual.dtype)),
      {std::min(blocks_, rows.most), threads_for_row(residual)},
      SumRowsParams{links_, partial.data, norm_params(rows.on_device, norm, residual, normed)});
}

// A matrix's stride leaves room for the last edge to be rounded up.
void PeerGroup::share(Stream& stream, RowCount rows, const Matrix& matrix, Parts parts) const {
  const auto size = static_cast<int>(size_of(matrix.dtype));
  ShareParams params{.links = links_,
                     .rows = rows.on_device,
                     .data = static_cast<char*>(matrix.data),
                     .stride_bytes = size * matrix.stride,
                     .by_rows = parts == Parts::kRows};
  for (int member = 0; member < group_.size(); ++member) {
    const Share cols = parts == Parts::kColumns ? columns_of(matrix.cols, group_.size(), member)
                                                : Share{0, matrix.cols};
    if (cols.first % 8 != 0) {
      throw InputError("{} columns are too few for {} GPUs; lower --tensor-parallel-size",
                       matrix.cols, group_.size());
    }
    params.edges[member + 1] = round_up(size * cols.end(), 16);
  }
  const int most_rounds = rows.most * ceil_div(params.stride_bytes, kSlotBytes);
  stream.launch("share_matrix", {std::min(blocks_, most_rounds), kShareThreads}, params);
}

void PeerGroup::meet(Stream& stream) const { stream.launch("meet_peers", {1, 32}, links_); }

}  // namespace warploom::cuda

#include "cuda/transfers.h"

#include <fmt/format.h>

#include <algorithm>

#include "cuda/gpu.h"
#include "cuda/kernels/gemm.h"
#include "cuda/matrices.h"

namespace warploom::cuda {
namespace {

// A scatter's panel is a tile's columns, which are at least half the most.
Transfer transfer_of(const Link& link, Direction direction, const int32_t* rows,
                     const Matrix& matrix) {
  const DeviceCodes codes = codes_of(matrix);
  const auto size = static_cast<int>(size_of(matrix.dtype));
  const bool gathers = direction == Direction::kGather;
  Transfer transfer{link, direction, rows, static_cast<char*>(content_of(matrix))};
  transfer.stride_bytes = size * matrix.stride;
  transfer.row_bytes = round_up(size * matrix.cols, gathers ? kGemmChunkBytes : 16);
  if (codes.data != nullptr) transfer.stride_bytes = transfer.row_bytes = codes.stride;
  const int64_t panels = ceil_div(transfer.row_bytes, gathers ? kPanelBytes : kPanelBytes / 2);
  if (panels * ceil_div(matrix.rows, kBandRows) > kMaxLegs) {
    throw InputError("{} rows of {} values are too many to overlap with a product", matrix.rows,
                     matrix.cols);
  }
  return transfer;
}

}  // namespace

Transfer begin_gather(Stream& stream, const Link& link, const int32_t* rows, const Matrix& x,
                      std::span<const Matrix> from, const Manifest& manifest) {
  const DeviceCodes codes = codes_of(x);
  Transfer gather = transfer_of(link, Direction::kGather, rows, x);
  gather.manifest = manifest;
  std::ranges::transform(from, gather.peers,
                         [](const Matrix& it) { return static_cast<char*>(content_of(it)); });
  if (codes.data == nullptr) return gather;

  FetchScalesParams params{.transfer = gather,
                           .to = codes.scales,
                           .from_stride = codes_of(from.front()).scale_stride,
                           .to_stride = codes.scale_stride,
                           .blocks = codes.by_rows ? 1 : codes.stride / kFloat8Block};
  std::ranges::transform(from, params.from, [](const Matrix& it) { return it.codes.scales; });
  stream.launch("fetch_scales", {4 * Gpu::use().multiprocessors(), kCarryThreads}, params);
  return gather;
}

Transfer scatter_of(const Link& link, const int32_t* rows, const Matrix& partial,
                    std::span<const Slots> slots) {
  Transfer scatter = transfer_of(link, Direction::kScatter, rows, partial);
  std::ranges::transform(slots, scatter.peers, [&](const Slots& owner) {
    return reinterpret_cast<char*>(owner.of(link.index));
  });
  return scatter;
}

Transfer with_sums(Transfer scatter, const Matrix& results, const Manifest& manifest, bool adds) {
  scatter.partial = scatter.local;
  scatter.local = static_cast<char*>(results.data);
  scatter.manifest = manifest;
  scatter.adds = adds;
  scatter.is_float16 = results.dtype == DType::kFloat16;
  return scatter;
}

void launch_sum_own_rows(Stream& stream, const PeerLinks& links, int blocks, const Slots& slots,
                         const Matrix* partial, const NormParams& norm, DType dtype) {
  SumOwnRowsParams params{.links = links, .norm = norm};
  for (int& member = params.part_count; partial != nullptr && member < links.size; ++member) {
    params.parts[member] = member == links.index ? partial->data : slots.of(member);
  }
  stream.launch(fmt::format("sum_own_rows_{}", name_of(dtype)), {blocks, row_threads(norm.width)},
                params);
}

void launch_add_parts(Stream& stream, std::span<const void* const> parts, DType dtype, size_t bytes,
                      void* to, bool adds) {
  AddPartsParams params{.residual = to,
                        .words = static_cast<int64_t>(bytes / 16),
                        .members = static_cast<int32_t>(parts.size()),
                        .adds = adds};
  std::ranges::copy(parts, params.parts);
  const auto blocks = static_cast<int>(ceil_div<int64_t>(params.words, kShareThreads));
  if (blocks == 0) return;
  stream.launch(fmt::format("add_parts_{}", name_of(dtype)), {blocks, kShareThreads}, params);
}

void launch_carry(Stream& stream, const Transfer& transfer) {
  stream.launch("carry", {Gpu::use().multiprocessors(), kCarryThreads}, transfer);
}

}  // namespace warploom::cuda

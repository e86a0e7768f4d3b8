#include "cuda/nccl_group.h"

#include <array>
#include <utility>

#include "base/shared_library.h"
#include "comm/message.h"
#include "cuda/matrices.h"
#include "cuda/transfers.h"

namespace warploom::cuda {
namespace {

// The ABI of NCCL 2.
struct Nccl {
  struct Id {
    std::array<char, 128> bytes;
  };
  static constexpr int kUint8 = 1;

  static constexpr SharedLibrary kLibrary{"libnccl.so.2", "GPUs in several processes need NCCL",
                                          "add it to LD_LIBRARY_PATH"};

  using Move = int(void* data, size_t count, int type, int peer, void* communicator, CUstream);
  using Join = int(void** communicator, int size, Id id, int index);

  int (*make_id)(Id*) = kLibrary.find<int(Id*)>("ncclGetUniqueId");
  Join* join = kLibrary.find<Join>("ncclCommInitRank");
  int (*abort)(void*) = kLibrary.find<int(void*)>("ncclCommAbort");
  int (*begin_group)() = kLibrary.find<int()>("ncclGroupStart");
  int (*end_group)() = kLibrary.find<int()>("ncclGroupEnd");
  Move* send = kLibrary.find<Move>("ncclSend");
  Move* receive = kLibrary.find<Move>("ncclRecv");
  const char* (*describe)(int) = kLibrary.find<const char*(int)>("ncclGetErrorString");
};

const Nccl& nccl() {
  static const Nccl table;
  return table;
}

void check_nccl(int result) {
  if (result != 0) throw Error("NCCL error {}: {}", result, nccl().describe(result));
}

std::span<std::byte> bytes_of_rows(const Matrix& matrix, Share rows) {
  const size_t row_bytes = size_of(matrix.dtype) * matrix.stride;
  return {static_cast<std::byte*>(matrix.data) + row_bytes * rows.first, row_bytes * rows.count};
}

}  // namespace

NcclGroup::NcclGroup(Stream& stream, Group group, size_t staging_bytes)
    : group_(std::move(group)),
      staging_bytes_(std::max<size_t>(staging_bytes, group_.size())),
      staging_(allocate_device(staging_bytes_)) {
  Nccl::Id id{};
  if (group_.index() == 0) {
    check_nccl(nccl().make_id(&id));
    for (int member = 0; member < group_.size(); ++member) group_.send(member, pack_message(id));
  }
  MessageReader(group_.receive(0)).read(id);
  check_nccl(nccl().join(&communicator_, group_.size(), id, group_.index()));
  // It connects at the first exchange, which must not be one that a graph records.
  exchange(
      stream, [&](int) { return staged(group_.index(), 1); },
      [&](int member) { return staged(member, 1); });
  stream.synchronize();
}

// Unlike ncclCommDestroy, it waits for no other rank. The graphs that use it are gone.
NcclGroup::~NcclGroup() { nccl().abort(communicator_); }

NcclGroup::Bytes NcclGroup::staged(size_t first, size_t bytes) const {
  if (first + bytes > staging_bytes_) throw Error("a matrix is too large for NCCL's staging");
  return {staging_.get() + first, bytes};
}

void NcclGroup::exchange(Stream& stream, const BytesOf& sent_to,
                         const BytesOf& received_from) const {
  const auto transfer = [&](Nccl::Move* call, Bytes bytes, int member) {
    if (bytes.empty()) return;
    check_nccl(call(bytes.data(), bytes.size(), Nccl::kUint8, member, communicator_, stream.get()));
  };
  check_nccl(nccl().begin_group());
  for (int member = 0; member < group_.size(); ++member) {
    if (member == group_.index()) continue;
    transfer(nccl().send, sent_to(member), member);
    transfer(nccl().receive, received_from(member), member);
  }
  check_nccl(nccl().end_group());
}

// NCCL's groups nest, and it launches once, at the end of the outermost.
void NcclGroup::stack(Stream& stream, std::initializer_list<Stacked> pieces) const {
  for (const auto& [own, bytes, all] : pieces) {
    stream.copy({all + bytes * group_.index(), bytes, own, bytes, bytes, 1});
  }
  check_nccl(nccl().begin_group());
  for (const Stacked& piece : pieces) {
    const auto part_of = [&](int member) {
      return Bytes(piece.all + piece.bytes * member, piece.bytes);
    };
    exchange(stream, [&](int) { return part_of(group_.index()); }, part_of);
  }
  check_nccl(nccl().end_group());
}

// The others' parts are staged in their order.
void NcclGroup::sum_shares(Stream& stream, const Matrix& partial, int rows, void* to,
                           bool adds) const {
  const auto share_for = [&](int member) {
    return bytes_of_rows(partial, share_of(rows, group_.size(), member));
  };
  const int index = group_.index();
  const Bytes own = share_for(index);
  const auto part_of = [&](int member) {
    if (member == index) return own;
    return staged(own.size() * (member > index ? member - 1 : member), own.size());
  };
  exchange(stream, share_for, part_of);

  std::vector<const void*> parts(group_.size());
  for (int member = 0; member < group_.size(); ++member) parts[member] = part_of(member).data();
  launch_add_parts(stream, parts, partial.dtype, own.size(), to, adds);
}

void NcclGroup::sum(Stream& stream, RowCount rows, const Matrix& partial, const Matrix& residual,
                    const Norm& norm, const Matrix& normed) const {
  const auto rows_of = [&](int member) {
    return bytes_of_rows(residual, share_of(rows.most, group_.size(), member));
  };
  sum_shares(stream, partial, rows.most, rows_of(group_.index()).data(), true);
  exchange(stream, [&](int) { return rows_of(group_.index()); }, rows_of);
  if (norm.weight != nullptr) {
    launch_normalize(stream, rows.on_device, rows.most, norm, residual, normed);
  }
}

// Columns are staged densely, one member's after another's.
void NcclGroup::share(Stream& stream, RowCount rows, const Matrix& matrix, Parts parts) const {
  if (parts == Parts::kRows) throw Error("NCCL cannot share a matrix by rows");
  const int index = group_.index();
  if (parts == Parts::kFirstHasAll) {
    const auto held_by = [&](int member) {
      return bytes_of_rows(matrix, {0, member == 0 ? rows.most : 0});
    };
    return exchange(stream, [&](int) { return held_by(index); }, held_by);
  }
  const size_t size = size_of(matrix.dtype);
  const size_t count = rows.most;
  const auto part_of = [&](int member) {
    const Share cols = columns_of(matrix.cols, group_.size(), member);
    return staged(size * count * cols.first, size * count * cols.count);
  };
  const auto staging_of = [&](int member) {
    const Share cols = columns_of(matrix.cols, group_.size(), member);
    return StridedCopy{
        part_of(member).data(), size * cols.count, matrix.columns(cols.first, cols.count).data,
        size * matrix.stride,   size * cols.count, count};
  };
  stream.copy(staging_of(index));
  exchange(stream, [&](int) { return part_of(index); }, part_of);
  for (int member = 0; member < group_.size(); ++member) {
    if (member == index) continue;
    const auto [staging, staging_stride, columns, stride, bytes, runs] = staging_of(member);
    stream.copy({const_cast<void*>(columns), stride, staging, staging_stride, bytes, runs});
  }
}

}  // namespace warploom::cuda

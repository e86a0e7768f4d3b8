// Collectives between processes. NCCL only moves the bytes, as its own sums take an order that
// depends on their size. A graph moves all the rows that it has room for. libnccl.so.2 is opened on
// demand.
#pragma once

#include <functional>
#include <initializer_list>

#include "cuda/device_group.h"

namespace warploom::cuda {

class NcclGroup final : public DeviceGroup {
 public:
  // What NCCL is left for its own buffers.
  static constexpr size_t kReserveBytes = size_t{512} << 20;

  // A matrix that is summed, or shared by columns, may have up to `staging_bytes`.
  NcclGroup(Stream& stream, Group group, size_t staging_bytes);
  ~NcclGroup() override;
  NcclGroup(const NcclGroup&) = delete;
  NcclGroup& operator=(const NcclGroup&) = delete;

  void sum(Stream& stream, RowCount rows, const Matrix& partial, const Matrix& residual,
           const Norm& norm, const Matrix& normed) const override;
  // Not by rows, whose shares only the device knows.
  void share(Stream& stream, RowCount rows, const Matrix& matrix, Parts parts) const override;

  // Gives every member each one's bytes, in their order.
  struct Stacked {
    const void* own;
    size_t bytes;
    std::byte* all;
  };
  void stack(Stream& stream, std::initializer_list<Stacked> pieces) const;

  // Sums this member's `share_of` the rows of all members' `partial`. They go to the rows at `to`.
  void sum_shares(Stream& stream, const Matrix& partial, int rows, void* to, bool adds) const;

 private:
  using Bytes = std::span<std::byte>;
  using BytesOf = std::function<Bytes(int member)>;

  void exchange(Stream& stream, const BytesOf& sent_to, const BytesOf& received_from) const;
  Bytes staged(size_t first, size_t bytes) const;

  Group group_;
  size_t staging_bytes_;
  DeviceMemory staging_;
  void* communicator_ = nullptr;
};

}  // namespace warploom::cuda

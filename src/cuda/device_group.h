#pragma once

#include "backend/backend.h"
#include "cuda/stream.h"

namespace warploom::cuda {

// Rows of a matrix, of which the device knows how many are in use.
struct RowCount {
  const int32_t* on_device = nullptr;
  int most = 0;
  bool overlaps = false;  // They are enough to move between GPUs while products run.
};

// Collectives among some ranks' GPUs. All members make the same calls, and every kind of group
// gives the same bits.
class DeviceGroup {
 public:
  virtual ~DeviceGroup() = default;

  // Adds all members' `partial` to `residual`, and normalizes that if `norm` has a weight.
  virtual void sum(Stream& stream, RowCount rows, const Matrix& partial, const Matrix& residual,
                   const Norm& norm, const Matrix& normed) const = 0;

  // Gives every member the whole matrix. Each has its `columns_of` it, or its `share_of` the rows,
  // or the first has all.
  enum class Parts : uint8_t { kColumns, kRows, kFirstHasAll };
  virtual void share(Stream& stream, RowCount rows, const Matrix& matrix, Parts parts) const = 0;
};

}  // namespace warploom::cuda

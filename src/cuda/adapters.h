#pragma once

#include <map>
#include <span>
#include <vector>

#include "cuda/gemm.h"
#include "cuda/kernel_sets.h"
#include "cuda/kernels/low_rank.h"
#include "cuda/packed_linear.h"
#include "cuda/region.h"
#include "cuda/stream.h"

namespace warploom::cuda {

// A step's rows, by adapter. Both are empty if none has any.
struct AdapterPlan {
  std::vector<AdapterGroup> rows;
  std::vector<AdapterGroup> outputs;
};

// LoRA adapters. All stay in pinned memory, and the GPU has slots for those that were used last.
class Adapters {
 public:
  explicit Adapters(const BackendOptions& options) : options_(options) {}

  // Start-up.
  void expect(PackedLinear& weight, int parts);
  size_t device_bytes(const GpuKernels& kernels) const;
  void start(Stream& stream, Region& region);

  // As in Backend.
  void add(AdapterId id, std::span<const LinearChange> changes);
  void drop(AdapterId id);
  void empty_slots();  // Their memory has lost its contents.

  // Copies in the adapters that the step lacks, behind the steps that still read their slots.
  const AdapterPlan& prepare(Stream& stream, const Step& step);
  // Gives what the product, which must be the next launch, has to add.
  Changes launch(Stream& stream, const PackedLinear& weight, const Matrix& in,
                 const AdapterGroups* rows, int max_rows) const;

 private:
  struct Image {
    PinnedMemory memory;
    size_t bytes = 0;
  };
  struct Slot {
    AdapterId id = kNoAdapter;
    int64_t last_step = 0;
  };

  size_t table_bytes() const;
  size_t slot_bytes() const { return table_bytes() + change_bytes_; }
  size_t region_bytes() const;
  Slot* slot_of(AdapterId id);
  const uint8_t* bring_in(Stream& stream, AdapterId id);

  const BackendOptions& options_;
  int layers_ = 0;
  int most_units_ = 0;
  size_t change_bytes_ = 0;  // Of the largest adapter that is allowed.
  std::byte* memory_ = nullptr;
  uint16_t* changes_ = nullptr;
  DeviceMemory ledgers_;  // For the portable kernel.

  std::map<AdapterId, Image> images_;
  std::vector<Slot> slots_;
  int64_t steps_ = 0;
  AdapterPlan plan_;
};

}  // namespace warploom::cuda

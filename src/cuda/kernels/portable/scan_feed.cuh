// All threads of delta_scan copy a chunk's records when it is wanted, as one stage nearly fills
// Turing's shared memory.
#pragma once

#include "cuda/kernels/delta_chunks.cuh"
#include "cuda/kernels/portable/feed.cuh"

namespace warploom::cuda {

class ScanFeed {
 public:
  using Stage = DeltaScanPortableShared;

  __device__ void begin(const ValueHead& head, int first_row, int rows, int block) {
    keys_ = key_records(head, first_row);
    values_ = value_records(head, first_row);
    rows_ = rows;
    block_ = block;
  }

  __device__ const Stage& take(int row) const {
    constexpr int kFirst = offsetof(Stage::Record, v) / 16, kOwn = sizeof(Stage::Record::v) / 16;
    Stage& stage = dynamic_shared<Stage>();
    copy(stage.keys, keys_ + row, rows_ - row, [](int unit) { return unit; });
    copy(stage.values, values_ + row, rows_ - row, [&](int unit) {
      return unit + kOwn * (unit < kFirst ? 0 : unit < kFirst + kOwn ? block_ : 1);
    });
    if constexpr (Copies::kIsAsynchronous) wait_for_copies();
    __syncthreads();
    return stage;
  }

  __device__ void release(int /*row*/) const {}

 private:
  static constexpr int kCopies = 4;
  using Copies = portable::Feed<kCopies>;
  static_assert(kDeltaScanBlocks == 2);

  // `source_of` gives the unit of 16 bytes in a whole record, for each that the stage has.
  template <typename Own, typename Whole, typename SourceOf>
  __device__ static void copy(Own* to, const Whole* from, int rows, SourceOf source_of) {
    constexpr unsigned kUnits = sizeof(Own) / 16, kAll = kUnits * kPageTokens;
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < kAll; first += kCopies * kDeltaScanThreads) {
      const auto batch = [&](auto copy) {
#pragma unroll
        for (int i = 0; i < kCopies; ++i) {
          const unsigned at = first + i * kDeltaScanThreads;
          if (at >= kAll) continue;
          copy(i, shared_address(to) + 16 * at,
               reinterpret_cast<const uint4*>(from + at / kUnits) + source_of(at % kUnits),
               static_cast<int>(at / kUnits) < rows);
        }
      };
      Copies copies;
      copies.start(batch);
      if constexpr (!Copies::kIsAsynchronous) copies.land(batch);
    }
  }

  const DeltaKeyRecord* keys_;
  const DeltaValueRecord* values_;
  int rows_;
  int block_;
};

}  // namespace warploom::cuda

// Bulk copies fill a ring for delta_scan.
#pragma once

#include "cuda/kernels/delta_chunks.cuh"
#include "cuda/kernels/hopper/ptx.cuh"

namespace warploom::cuda {

class ScanFeed {
 public:
  using Stage = DeltaScanShared::Stage;

  __device__ ScanFeed() : full_(Barrier::first_of(shared().full)) {
    if (threadIdx.x == 0) {
      for (int i = 0; i < kDeltaScanStages; ++i) full_[i].init(1);
      Barrier::publish();
    }
    __syncthreads();
  }

  __device__ void begin(const ValueHead& head, int first_row, int rows, int /*block*/) {
    keys_ = key_records(head, first_row);
    values_ = value_records(head, first_row);
    rows_ = rows;
    filling_ = taking_;
    for (int i = 0; i < kDeltaScanStages; ++i) fetch(i * kPageTokens);
  }

  __device__ const Stage& take(int row) {
    Stage& stage = shared().stages[taking_.stage];
    full_[taking_.stage].wait(taking_.lap);
    taking_.advance(kDeltaScanStages);
    if (rows_ - row < kPageTokens) clear_tail(stage, rows_ - row);
    return stage;
  }

  __device__ void release(int row) { fetch(row + kDeltaScanStages * kPageTokens); }

 private:
  __device__ static DeltaScanShared& shared() { return dynamic_shared<DeltaScanShared>(); }

  __device__ void fetch(int row) {
    if (row >= rows_) return;
    if (threadIdx.x == 0) {
      const int bytes = min(kPageTokens, rows_ - row) * kDeltaRecordBytes;
      const Stage& stage = shared().stages[filling_.stage];
      const Barrier barrier = full_[filling_.stage];
      barrier.arrive_expecting(2 * bytes);
      copy_bulk(shared_address(stage.keys), keys_ + row, bytes, barrier, l2_policy(false));
      copy_bulk(shared_address(stage.values), values_ + row, bytes, barrier, l2_policy(false));
    }
    __syncwarp();
    filling_.advance(kDeltaScanStages);
  }

  __device__ static void clear_tail(Stage& stage, int rows) {
    constexpr int kWords = kDeltaRecordBytes / sizeof(uint4);
    for (int i = rows * kWords + threadIdx.x; i < kPageTokens * kWords; i += kDeltaScanThreads) {
      reinterpret_cast<uint4*>(stage.keys)[i] = {};
      reinterpret_cast<uint4*>(stage.values)[i] = {};
    }
    publish_shared();
    __syncthreads();
  }

  Barrier full_;
  RingCursor taking_;
  RingCursor filling_;
  const DeltaKeyRecord* keys_;
  const DeltaValueRecord* values_;
  int rows_;
};

}  // namespace warploom::cuda

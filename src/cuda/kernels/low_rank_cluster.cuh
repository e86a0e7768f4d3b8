// How the blocks of a cluster of low_rank.h trade their sums.
#pragma once

#include "cuda/kernels/flags.cuh"
#include "cuda/kernels/hopper/ptx.cuh"
#include "cuda/kernels/low_rank.h"

namespace warploom::cuda {

// Hopper's blocks read each other's shared memory. Elsewhere they go through a ClusterLedger, which
// counts on a GPU starting its blocks in order.
class Cluster {
 public:
  __device__ Cluster(const LowRankParams& p, BlockSums& shared)
      : shared_(shared), ledger_(p.ledgers[blockIdx.x / kLowRankBlocks]) {}

  __device__ BlockSums& own() const {
    return kIsHopper ? shared_ : ledger_.of_blocks[blockIdx.x % kLowRankBlocks];
  }

  __device__ float2 of(int block, int tile) const {
    if constexpr (kIsHopper) {
      return load_from_block(shared_address(&shared_[tile][threadIdx.x]), block);
    } else {
      return __ldcg(&ledger_.of_blocks[block][tile][threadIdx.x]);
    }
  }

  __device__ void sync() const {
    if constexpr (kIsHopper) {
      sync_cluster();
    } else {
      __syncthreads();
      if (threadIdx.x == 0) {
        const unsigned round = count_arrival(&ledger_.arrivals, UINT32_MAX) / kLowRankBlocks;
        const auto* arrivals = reinterpret_cast<const int*>(&ledger_.arrivals);
        spin_until([&] { return unsigned(acquire(arrivals)) / kLowRankBlocks != round; });
      }
      __syncthreads();
    }
  }

 private:
  BlockSums& shared_;
  ClusterLedger& ledger_;
};

}  // namespace warploom::cuda

#pragma once

#include "cuda/kernels/peers.h"
#include "cuda/kernels/ptx.cuh"

namespace warploom::cuda {

// This block's rounds with its twins. The whole block makes it, at the kernel's start.
class Meetings {
 public:
  __device__ explicit Meetings(const PeerLinks& links) : links_(links) {
    if (!links.shares_gpu) let_next_kernel_start();
    wait_for_previous_kernel();
    round_ = load_past_l1(flags_at(links.index) + links.index);
  }

  // What the member will find after the next meeting, and what it has left before the last.
  template <typename V>
  __device__ V* outbox(int member) const {
    return slot<V>(member, round_, links_.index);
  }
  template <typename V>
  __device__ const V* inbox(int member) const {
    return slot<V>(links_.index, round_ - 1, member);
  }

  // What any member wrote before it, in this block or in an earlier kernel, all can read after it.
  __device__ void meet() {
    __syncthreads();
    ++round_;
    if (threadIdx.x < links_.size) {
      asm volatile(
          "st.release.sys.global.u32 [%0], %1;" ::"l"(flags_at(threadIdx.x) + links_.index),
          "r"(round_)
          : "memory");
      await(flags_at(links_.index) + threadIdx.x);
    }
    __syncthreads();
  }

 private:
  __device__ int* flags_at(int member) const {
    return reinterpret_cast<int*>(links_.inboxes[member] + blockIdx.x * inbox_bytes(links_.size));
  }

  template <typename V>
  __device__ V* slot(int holder, unsigned round, int sender) const {
    return reinterpret_cast<V*>(reinterpret_cast<char*>(flags_at(holder)) + kFlagsBytes +
                                (round % 2 * links_.size + sender) * kSlotBytes);
  }

  // The counts wrap around, and the other's may be one ahead.
  __device__ void await(const int* flag) const {
    const auto ticks = [] {
      uint32_t now;
      asm volatile("mov.u32 %0, %%globaltimer_hi;" : "=r"(now));
      return now;
    };
    for (const uint32_t start = ticks();;) {
      unsigned seen;
      asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
      if (static_cast<int>(seen - round_) >= 0) return;
      if (ticks() - start > links_.patience) __trap();
    }
  }

  const PeerLinks& links_;
  unsigned round_;
};

}  // namespace warploom::cuda

#pragma once

#include "cuda/kernels/flags.cuh"
#include "cuda/kernels/peers.h"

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
    arrive();
    await();
  }

  // Its two halves, which may lie in two kernels. None of the group's may come between those.
  __device__ void arrive() {
    __syncthreads();
    ++round_;
    if (threadIdx.x >= links_.size) return;
    asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(flags_at(threadIdx.x) + links_.index),
                 "r"(round_)
                 : "memory");
  }
  __device__ void await() const {
    if (threadIdx.x < links_.size) {
      spin_until([&] { return has_come(flags_at(links_.index) + threadIdx.x); }, links_.patience);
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
  __device__ bool has_come(const int* flag) const {
    unsigned seen;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
    return static_cast<int>(seen - round_) >= 0;
  }

  const PeerLinks& links_;
  unsigned round_;
};

}  // namespace warploom::cuda

// Copies from global into shared memory, of which each thread of a block makes a few.
#pragma once

#include "cuda/kernels/ptx.cuh"

namespace warploom::cuda::portable {

// A batch is a function that calls `copy(i, to, from, exists)` for up to kCopies units of 16 bytes,
// with `i` known at compile time. What does not exist arrives as zeros. Turing has no asynchronous
// copies, so one batch at a time waits in its registers.
template <int kCopies>
class Feed {
 public:
  static constexpr bool kIsAsynchronous = kLevel >= 80;

  template <typename Batch>
  __device__ void start(Batch batch) {
    batch([&](int i, uint32_t to, const void* from, bool exists) {
      if constexpr (kIsAsynchronous) {
        asm volatile(
            "{ .reg .pred zeros; setp.eq.b32 zeros, %2, 0;"
            "  cp.async.cg.shared.global.L2::128B [%0], [%1], 16, zeros; }" ::"r"(to),
            "l"(from), "r"(int{exists})
            : "memory");
      } else {
        uint4& own = held_[i] = {};
        asm volatile(
            "{ .reg .pred on; setp.ne.b32 on, %5, 0;"
            "  @on ld.global.cg.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
            : "+r"(own.x), "+r"(own.y), "+r"(own.z), "+r"(own.w)
            : "l"(from), "r"(int{exists})
            : "memory");
      }
    });
    if constexpr (kIsAsynchronous) asm volatile("cp.async.commit_group;" ::: "memory");
  }

  // Ends this thread's share of the oldest batch, after which kLater more have been started.
  template <int kLater = 0, typename Batch>
  __device__ void land(Batch batch) {
    if constexpr (kIsAsynchronous) {
      asm volatile("cp.async.wait_group %0;" ::"n"(kLater) : "memory");
    } else {
      batch([&](int i, uint32_t to, const void*, bool) { in_shared<uint4>(to) = held_[i]; });
    }
  }

 private:
  uint4 held_[kIsAsynchronous ? 1 : kCopies];
};

}  // namespace warploom::cuda::portable

// Counts by which warps tell each other what they have written, and waits for them.
#pragma once

#include "cuda/kernels/ptx.cuh"

namespace warploom::cuda {

// Traps after so many ticks of 2^32 ns, which fails the step instead of hanging the GPU. With
// `trap` itself, ptxas would deny a warp the registers that it has traded for.
template <typename Done>
__device__ void spin_until(Done is_done, uint32_t patience = 4) {
  const auto ticks = [] {
    uint32_t now;
    asm volatile("mov.u32 %0, %%globaltimer_hi;" : "=r"(now));
    return now;
  };
  for (const uint32_t start = ticks(); !is_done();) {
    if (ticks() - start > patience) __brkpt();
  }
}

// The same with pauses, for a warp that would take issue slots from those that multiply.
template <typename Done>
__device__ void doze_until(Done is_done) {
  spin_until([&] { return is_done() || (__nanosleep(200), false); });
}

// Across the GPU.

__device__ inline int acquire(const int* count) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(count) : "memory");
  return value;
}

__device__ inline void release_one(int* count) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(count) : "memory");
}

// Across the block, in shared memory.

__device__ inline int acquire(uint32_t count) {
  int value;
  asm volatile("ld.acquire.cta.shared.s32 %0, [%1];" : "=r"(value) : "r"(count) : "memory");
  return value;
}

__device__ inline void release(uint32_t count, int added) {
  asm volatile("red.release.cta.shared.add.s32 [%0], %1;" ::"r"(count), "r"(added) : "memory");
}

}  // namespace warploom::cuda

// Instructions that every GPU has, or can do without. Shared memory is named by 32-bit address.
#pragma once

#include <cstdint>

namespace warploom::cuda {

// What this file is being compiled for: see kernel_sets.h.
inline constexpr int kLevel = __CUDA_ARCH__ / 10;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define WARPLOOM_HOPPER
inline constexpr bool kIsHopper = true;
#else
inline constexpr bool kIsHopper = false;
#endif

inline constexpr unsigned kWholeWarp = 0xffffffff;

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <typename V>
__device__ V& in_shared(uint32_t address) {
  return *static_cast<V*>(__cvta_shared_to_generic(address));
}

// Tells the compiler that the value is the same across the warp, so uniform registers can hold it.
__device__ inline int warp_uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

// The same value, which the compiler must keep: it would rather compute it anew at every use. The
// whole warp must call it.
__device__ inline int opaque(int value) { return __shfl_xor_sync(kWholeWarp, value, 0); }

__device__ inline int warp_index() { return warp_uniform(threadIdx.x / 32); }
__device__ inline int lane_index() { return threadIdx.x % 32; }

// True in one lane of the warp. Unlike a test of the lane's index, it tells the compiler so, which
// otherwise wraps every copy in a loop over the lanes.
__device__ inline bool elect_one() {
  int elected = threadIdx.x % 32 == 0;
  if constexpr (kLevel >= 90) {
    asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }"
                 : "=r"(elected));
  }
  return elected != 0;
}

// Dependent launch. Every kernel lets the next one start early, for which one thread of each block
// is enough, and waits for the one ahead before it touches anything that a kernel of the same
// step writes. At least one of its threads must wait, so that its own completion implies that of
// all before it. Before level 90, kernels start one after another.

__device__ inline void let_next_kernel_start() {
  if constexpr (kLevel >= 90) asm volatile("griddepcontrol.launch_dependents;");
}

__device__ inline void wait_for_previous_kernel() {
  if constexpr (kLevel >= 90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// For a block that has nothing to do, perhaps like all others.
__device__ inline void end_without_work() {
  if (blockIdx.x == 0) wait_for_previous_kernel();
}

// It wraps around.
__device__ inline uint32_t nanoseconds() {
  uint32_t now;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(now));
  return now;
}

inline constexpr int kPrefetchBytes = 64;

__device__ inline void prefetch(const void* from) {  // Into L2.
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

// The same for a run, by one thread. It is left out where that would take many instructions.
__device__ inline void prefetch_bulk(const void* from, int bytes) {
  if constexpr (kLevel >= 90) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
  }
}

// From level 80: a thread's own copy of 16 bytes, which needs no register to wait in.
__device__ inline void start_copy_16(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Unlike __ldcg, it stays behind a wait for the kernel ahead.
__device__ inline int load_past_l1(const int* from) {
  int value;
  asm volatile("ld.global.cg.s32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

__device__ inline int4 load_past_l1(const int4* from) {
  int4 values;
  asm volatile("ld.global.cg.v4.s32 {%0, %1, %2, %3}, [%4];"
               : "=r"(values.x), "=r"(values.y), "=r"(values.z), "=r"(values.w)
               : "l"(from)
               : "memory");
  return values;
}

// Returns the count before, and wraps it from `last` to 0. It releases what the block wrote before
// its last barrier, and acquires what the earlier arrivals did.
__device__ inline unsigned count_arrival(unsigned* count, unsigned last) {
  unsigned before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(count), "r"(last)
               : "memory");
  return before;
}

}  // namespace warploom::cuda

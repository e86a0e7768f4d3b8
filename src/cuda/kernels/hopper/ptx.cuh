// Hopper's synchronization and copy instructions.
#pragma once

#include <cuda.h>

#include "cuda/kernels/ptx.cuh"

namespace warploom::cuda {

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// From the twin of `address` in a block of the cluster.
__device__ inline float2 load_from_block(uint32_t address, int block) {
  float2 pair;
  asm volatile(
      "{ .reg .u32 twin; mapa.shared::cluster.u32 twin, %2, %3;"
      "  ld.shared::cluster.v2.f32 {%0, %1}, [twin]; }"
      : "=f"(pair.x), "=f"(pair.y)
      : "r"(address), "r"(block)
      : "memory");
  return pair;
}

// Among the block's first four warps, on barrier 1.
__device__ inline void sync_warpgroup() { asm volatile("bar.sync 1, 128;" ::: "memory"); }

// A turn that goes from warpgroup to warpgroup, on the barriers from 1.

__device__ inline void take_turn(int warpgroup) {
  asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup) : "memory");
}

__device__ inline void give_turn_to(int warpgroup) {
  asm volatile("bar.arrive %0, 256;" ::"r"(1 + warpgroup) : "memory");
}

__device__ inline void pass_turn(int warpgroup) { give_turn_to(1 - warpgroup); }  // Between two.

template <int kRegisters>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Before wgmma or the copy engine touches shared memory that this thread wrote.
__device__ inline void publish_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

class Barrier {
 public:
  // The first of an array. The whole warp must call it: an address that the compiler can see
  // through is read from a special register again at every use.
  __device__ static Barrier first_of(uint64_t* states) {
    return Barrier(warp_uniform(shared_address(states)));
  }

  __device__ static Barrier at(uint64_t* state) { return Barrier(shared_address(state)); }

  __device__ Barrier operator[](int index) const { return Barrier(address_ + 8 * index); }

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address_), "r"(arrivals)
                 : "memory");
  }

  // Before the copy engine or another block uses what this thread initialized.
  __device__ static void publish() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    publish_shared();
  }

  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address_) : "memory");
  }

  // Its twin in a block of the cluster, which takes only `arrive_in_cluster`.
  __device__ Barrier in_block(int block) const {
    uint32_t twin;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(twin) : "r"(address_), "r"(block));
    return Barrier(twin);
  }

  __device__ void arrive_in_cluster(bool enabled) const {
    asm volatile(
        "{ .reg .pred on; setp.ne.b32 on, %1, 0;"
        "  @on mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(address_),
        "r"(int{enabled})
        : "memory");
  }

  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address_),
                 "r"(bytes)
                 : "memory");
  }

  __device__ bool is_complete(int parity) const {
    int complete;
    asm volatile(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;"
        "  selp.b32 %0, 1, 0, done; }"
        : "=r"(complete)
        : "r"(address_), "r"(parity)
        : "memory");
    return complete != 0;
  }

  // Until the phase of this parity is complete. After some 17 s it traps, which fails the step
  // instead of hanging the GPU.
  __device__ void wait(int parity) const {
    asm volatile(
        "{ .reg .pred done; .reg .b32 start, now;\n"
        "  mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "  @done bra FINISHED;\n"
        "  mov.u32 start, %%globaltimer_hi;\n"
        "AGAIN:\n"
        "  mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "  @done bra FINISHED;\n"
        "  mov.u32 now, %%globaltimer_hi;\n"
        "  sub.u32 now, now, start;\n"
        "  setp.lt.u32 done, now, 4;\n"
        "  @done bra AGAIN;\n"
        "  trap;\n"
        "FINISHED: }" ::"r"(address_),
        "r"(parity)
        : "memory");
  }

  __device__ uint32_t address() const { return address_; }

 private:
  __device__ explicit Barrier(uint32_t address) : address_(address) {}

  uint32_t address_;
};

// A place in a ring of stages, each with a `full` and an `empty` barrier. The consumer waits for
// `full` with `lap`; the producer waits for `empty` with `lap ^ 1`, which passes on the first lap.
struct RingCursor {
  int stage = 0;
  int lap = 0;

  __device__ void advance(int stages) {
    if (++stage == stages) {
      stage = 0;
      lap ^= 1;
    }
  }
};

__device__ inline uint64_t l2_policy(bool read_once) {
  uint64_t policy;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

__device__ inline void copy_bulk(uint32_t to, const void* from, int bytes, Barrier full,
                                 uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(full.address()), "l"(policy)
      : "memory");
}

// To the same place, and the same barrier, in each of the cluster's first `blocks`. What lies
// outside the tensor arrives as zeros.
__device__ inline void copy_box(uint32_t to, const CUtensorMap& map, int3 at, Barrier full,
                                uint64_t policy, int blocks) {
  if (blocks == 1) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(full.address()), "l"(policy)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(to),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(full.address()),
        "h"(static_cast<uint16_t>((1 << blocks) - 1)), "l"(policy)
        : "memory");
  }
}

// From shared memory, which may be written again once this thread has called `wait_for_boxes`.
__device__ inline void store_box(const CUtensorMap& map, int3 at, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(from)
      : "memory");
}

__device__ inline void wait_for_boxes() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Between what threads and what the copy engine do to the same global memory.
__device__ inline void publish_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Until what this thread gave `store_box` may be released.
__device__ inline void wait_for_stored_boxes() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  publish_global();
}

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

}  // namespace warploom::cuda

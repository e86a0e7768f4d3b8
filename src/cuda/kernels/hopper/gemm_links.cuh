// What a block of a linked product does for its Transfer. couriers.h has the design.
#pragma once

#include "cuda/kernels/couriers.cuh"
#include "cuda/kernels/hopper/ptx.cuh"

namespace warploom::cuda {

template <bool kExperts, int kWarps>  // That multiply.
class BlockLinks {
 public:
  static constexpr int kHelperWarps = 3;  // The herald, then the couriers.

  __device__ explicit BlockLinks(const Transfer& transfer) : t_(transfer) {}

  // By one warp, before the block's first barrier.
  __device__ static void prepare() {
    if (lane_index() < kNotes) in_shared<int>(note(lane_index())) = 0;
  }

  __device__ bool gathers() const { return t_.direction == Direction::kGather; }

  // By the producer, before it loads x from `byte`. It knows that `open_legs` have arrived.
  __device__ void await_x(int band, int byte, int& open_legs) const {
    if (!gathers()) return;
    const int leg =
        band * ceil_div(t_.row_bytes, kPanelBytes) + min(byte, t_.row_bytes - 1) / kPanelBytes;
    if (leg < open_legs) return;
    spin_until([&] { return leg < (open_legs = acquire(note(kOpenLegs))); });
    publish_global();
  }

  // By all warps, before they take their roles. The experts' first rows hold most of the tokens, so
  // two couriers would keep the others waiting.
  __device__ void fetch_first_rows(int rows) const {
    if (!gathers()) return;
    wait_for_previous_kernel();
    const Couriers<kExperts> couriers(t_);
    couriers.template gather<16>(ceil_div(rows, kBandRows) * couriers.panels() - 1);
  }

  // By each warp that multiplies: for each tile, and after the last, when it joins the couriers.
  __device__ void note_stored_tile(int warp) const {
    if (gathers()) return;
    __syncwarp();
    if (lane_index() == 0) release(note(warp), 1);
  }
  __device__ void end_products(int expert_tiles) const {
    if (!gathers()) {
      wait_for_previous_kernel();
      if (all_have_started()) scatter<16>(expert_tiles);
    }
    gather_warps();
  }

  // `for_each_leg(visit)` gives the leg of each of the block's tiles in a scatter, or -1.
  template <typename ForEachLeg>
  __device__ void herald(ForEachLeg for_each_leg) const {
    wait_for_previous_kernel();
    if (gathers()) {
      announce_arrivals();
    } else {
      if (lane_index() == 0) release_one(&t_.ledger->started_blocks);
      int tiles = 0;
      for_each_leg([&](int leg) {
        ++tiles;
        doze_until(
            [&] { return __all_sync(kWholeWarp, acquire(note(lane_index() % kWarps)) >= tiles); });
        __syncwarp();
        if (lane_index() == 0 && leg >= 0) release_one(t_.ledger->done + leg);
      });
      if (lane_index() == 0) release(note(kAnnouncedAll), 1);
    }
    gather_warps();
    Couriers<kExperts>(t_).sign_off();
  }

  // The block that starts last always finds that all have, so its couriers leave nothing behind.
  template <int kDepth>
  __device__ void courier(int expert_tiles) const {
    wait_for_previous_kernel();
    if (gathers()) {
      Couriers<kExperts>(t_).template gather<kDepth>();
    } else {
      doze_until([&] {
        return all_have_started() || __any_sync(kWholeWarp, acquire(note(kAnnouncedAll)) != 0);
      });
      if (all_have_started()) scatter<kDepth>(expert_tiles);
    }
    gather_warps();
  }

 private:
  // In shared memory, after how many tiles each warp has stored.
  enum Note { kOpenLegs = kWarps, kAnnouncedAll, kNotes };

  __device__ static uint32_t note(int index) {
    __shared__ int notes[kNotes];
    return shared_address(notes + index);
  }

  __device__ static void gather_warps() {
    asm volatile("bar.sync 1, %0;" ::"n"(32 * (kWarps + kHelperWarps)) : "memory");
  }

  __device__ bool all_have_started() const {
    return __any_sync(kWholeWarp, acquire(&t_.ledger->started_blocks) == gridDim.x);
  }

  template <int kDepth>
  __device__ void scatter(int expert_tiles) const {
    Couriers<kExperts>(t_).template scatter<kDepth>(
        [&](int band_rows) { return kExperts ? expert_tiles : band_rows / (16 * kWarps); });
  }

  // Lane l watches the l-th leg that has yet to arrive.
  __device__ void announce_arrivals() const {
    const Couriers<kExperts> couriers(t_);
    const int legs = couriers.legs();
    for (int open = 0, more = 0; open < legs; open += more) {
      const int leg = open + lane_index();
      const int parcels = couriers.height_of(leg);
      doze_until([&] {
        const bool has_arrived = leg < legs && acquire(t_.ledger->done + leg) == parcels;
        more = __clz(__brev(~__ballot_sync(kWholeWarp, has_arrived)));
        return more > 0;
      });
      __syncwarp();
      if (lane_index() == 0) release(note(kOpenLegs), more);
    }
  }

  const Transfer& t_;
};

}  // namespace warploom::cuda

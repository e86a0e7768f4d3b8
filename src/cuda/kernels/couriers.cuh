// The warps of couriers.h. A whole warp calls each function, after the kernel ahead has ended.
#pragma once

#include "cuda/kernels/choices.cuh"
#include "cuda/kernels/couriers.h"
#include "cuda/kernels/flags.cuh"

namespace warploom::cuda {

// Where a row of a gather comes from.
struct Origin {
  int token = -1;  // Its row, without experts. Negative if it is not fetched.
  int member = 0;
  int row = 0;

  __device__ static Origin of(const Transfer& t, int row, int rows) {
    if (row >= rows) return {};
    if (t.has_experts()) {
      const int token = __ldcg(t.manifest.firsts + row);
      return token < 0 ? Origin{} : Origin{token, token / t.manifest.room, token % t.manifest.room};
    }
    const int owner = holder_of(row, rows, t.members);
    return owner == t.index ? Origin{} : Origin{row, owner, row};
  }
};

__device__ inline Placed placed_choice(const Manifest& manifest, int token, int choice) {
  if (choice >= manifest.top_k) return {-1, 0};
  const int2 both =
      __ldcg(reinterpret_cast<const int2*>(manifest.choices + token * manifest.top_k + choice));
  return {both.x, __int_as_float(both.y)};
}

template <bool kExperts>
class Couriers {
 public:
  __device__ explicit Couriers(const Transfer& transfer)
      : t_(transfer), rows_(load_past_l1(transfer.rows)) {}

  __device__ int panels() const { return ceil_div(t_.row_bytes, t_.panel_bytes); }
  __device__ int legs() const { return ceil_div(groups(), band_groups()) * panels(); }
  // How many parcels.
  __device__ int height_of(int leg) const {
    return min(band_groups(), groups() - leg / panels() * band_groups());
  }

  // Both claim parcels until none is left. A lane has registers for kDepth loads in flight.

  // Or until one has been claimed that lies past `last_leg`.
  template <int kDepth>
  __device__ void gather(int last_leg = kMaxLegs) const {
    for_each_parcel(last_leg, [&](int first_row, int panel, int leg) {
      if constexpr (kExperts) {
        spread<kDepth >= 16 ? 8 : 3>(first_row, panel);
      } else {
        copy<kDepth>(first_row, panel);
      }
      __syncwarp();
      if (lane_index() == 0) release_one(t_.ledger->done + leg);
    });
  }

  // A leg leaves once `tiles_of(rows of its band)` are done.
  template <int kDepth, typename TilesOf>
  __device__ void scatter(TilesOf tiles_of) const {
    const auto send_all = [&](auto send) {
      for_each_parcel(kMaxLegs, [&](int first_row, int panel, int leg) {
        const int tiles = tiles_of(height_of(leg) * parcel_rows());
        doze_until([&] { return acquire(t_.ledger->done + leg) >= tiles; });
        send(first_row, panel);
      });
    };
    if constexpr (!kExperts) {
      send_all([&](int first_row, int panel) { copy<kDepth>(first_row, panel); });
    } else if (t_.is_float16) {
      send_all([&](int first_row, int panel) { send_sums<float16, kDepth>(first_row, panel); });
    } else {
      send_all([&](int first_row, int panel) { send_sums<bfloat16, kDepth>(first_row, panel); });
    }
  }

  // By one warp of each block, after a barrier with all that have used the ledger.
  __device__ void sign_off() const {
    Ledger& ledger = *t_.ledger;
    const bool is_last =
        lane_index() == 0 && count_arrival(&ledger.ended_blocks, gridDim.x - 1) == gridDim.x - 1;
    if (!__any_sync(kWholeWarp, is_last)) return;
    __syncwarp();
    ledger.started_blocks = ledger.claimed_parcels = 0;
    for (int leg = lane_index(); leg < legs(); leg += 32) ledger.done[leg] = 0;
  }

 private:
  __device__ bool gathers() const { return t_.direction == Direction::kGather; }
  __device__ bool sums() const { return kExperts && !gathers(); }
  __device__ int parcel_rows() const { return sums() ? 8 : 32; }
  __device__ int padded_rows() const { return round_up(rows_, t_.cluster_rows); }
  __device__ int groups() const { return sums() ? ceil_div(rows_, 8) : padded_rows() / 32; }
  __device__ int band_groups() const { return sums() ? max(groups(), 1) : kBandRows / 32; }

  template <typename Visit>
  __device__ void for_each_parcel(int last_leg, Visit visit) const {
    for (int leg = 0; leg <= last_leg;) {
      int parcel = 0;
      if (lane_index() == 0) parcel = atomicAdd(&t_.ledger->claimed_parcels, 1);
      parcel = warp_uniform(parcel);
      if (parcel >= groups() * panels()) return;
      const int band = parcel / (band_groups() * panels());
      const int height = min(band_groups(), groups() - band * band_groups());
      const int within = parcel - band * band_groups() * panels();
      const int panel = within / height;
      leg = band * panels() + panel;
      visit((band * band_groups() + within % height) * parcel_rows(), panel, leg);
    }
  }

  // Where this lane's 16 bytes lie in a row. A lane that has none may still read there.
  struct Word {
    int byte;
    bool exists;
  };
  __device__ Word word_in(int panel) const {
    const int byte = panel * t_.panel_bytes + 16 * lane_index();
    const bool exists = 16 * lane_index() < t_.panel_bytes && byte < t_.row_bytes;
    return {exists ? byte : 0, exists};
  }

  __device__ uint4* at(const void* matrix, int row, int byte = 0) const {
    char* bytes = static_cast<char*>(const_cast<void*>(matrix));
    return reinterpret_cast<uint4*>(bytes + int64_t{row} * t_.stride_bytes + byte);
  }

  // Lane `from`'s.
  __device__ static uint4* shuffled(uint4* row, int from, int byte) {
    return reinterpret_cast<uint4*>(
        __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(row), from) + byte);
  }

  // Waits until a link of the given speed would have carried the panel of so many rows.
  __device__ void pace(int rows, int panel) const {
    if (t_.ns_per_byte == 0 || rows == 0) return;
    if (lane_index() == 0) {
      const int bytes = rows * min(t_.panel_bytes, t_.row_bytes - panel * t_.panel_bytes);
      const unsigned time = __float2uint_ru(bytes * t_.ns_per_byte);
      unsigned long long now;
      asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
      atomicMax(&t_.ledger->link_free_ns, now);
      const uint32_t due = atomicAdd(&t_.ledger->link_free_ns, time) + time;
      doze_until([&] { return static_cast<int>(nanoseconds() - due) >= 0; });
    }
    __syncwarp();
  }

  // Either way, without experts. A parcel is mostly one owner's.
  template <int kDepth>
  __device__ void copy(int first_row, int panel) const {
    int row = first_row + t_.turn(rows_) * t_.cluster_rows;
    if (row >= padded_rows()) row -= padded_rows();
    const auto [byte, exists] = word_in(panel);
#pragma unroll 1
    for (const int end = min(row + parcel_rows(), rows_); row < end;) {
      const int owner = holder_of(row, rows_, t_.members);
      const Share share = share_of(rows_, t_.members, owner);
      const int count = min(end, share.end()) - row;
      uint4* here = at(t_.local, row, byte);
      uint4* there = at(t_.peers[owner], gathers() ? row : row - share.first, byte);
      row += count;
      if (owner == t_.index) continue;
      pace(count, panel);
      copy_rows<kDepth>(gathers() ? there : here, gathers() ? here : there, exists ? count : 0);
    }
  }

  template <int kDepth>
  __device__ void copy_rows(const uint4* from, uint4* to, int count) const {
#pragma unroll 1
    for (; count > 0; count -= kDepth) {
      uint4 bits[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i, from = at(from, 1)) {
        bits[i] = i < count ? __ldcg(from) : uint4{};
      }
#pragma unroll
      for (int i = 0; i < kDepth; ++i, to = at(to, 1)) {
        if (i < count) __stcg(to, bits[i]);
      }
    }
  }

  // Lane l looks up row l of the parcel, and then lane j a token's choice j.
  template <int kDepth>
  __device__ void spread(int first_row, int panel) const {
    const auto [byte, exists] = word_in(panel);
    const Origin origin = Origin::of(t_, first_row + lane_index(), rows_);
    uint4* from = at(t_.peers[origin.member], origin.row);
    pace(__popc(__ballot_sync(kWholeWarp, origin.token >= 0 && origin.member != t_.index)), panel);
#pragma unroll 1
    for (unsigned left = __ballot_sync(kWholeWarp, origin.token >= 0); left != 0;) {
      uint4 bits[kDepth];
      int places[kDepth];
      const int first = __ffs(left) - 1;
#pragma unroll
      for (int i = 0; i < kDepth; ++i, left &= left - 1) {
        const int row = left != 0 ? __ffs(left) - 1 : first;
        bits[i] = __ldcg(shuffled(from, row, byte));
        const int token = __shfl_sync(kWholeWarp, origin.token, row);
        places[i] = placed_choice(t_.manifest, token, left != 0 ? lane_index() : 32).place;
      }
#pragma unroll 1
      for (int choice = 0; choice < t_.manifest.top_k; ++choice) {
#pragma unroll
        for (int i = 0; i < kDepth; ++i) {
          const int place = __shfl_sync(kWholeWarp, places[i], choice);
          if (place >= 0 && exists) __stcg(at(t_.local, place, byte), bits[i]);
        }
      }
    }
  }

  // Lane l looks after the parcel's token l, and lane j reads each token's choice j.
  template <typename T, int kDepth>
  __device__ void send_sums(int first_row, int panel) const {
    constexpr int kTokens = kDepth >= 16 ? 2 : 1;
    const auto [byte, exists] = word_in(panel);
    const int count = min(parcel_rows(), rows_ - first_row);
    const int own_row = first_row + min(lane_index(), count - 1);
    const int owner = holder_of(own_row, rows_, t_.members);
    uint4* to = owner == t_.index
                    ? at(t_.partial, own_row)
                    : at(t_.peers[owner], own_row - share_of(rows_, t_.members, owner).first);
    pace(__popc(__ballot_sync(kWholeWarp, lane_index() < count && owner != t_.index)), panel);
    Placed next[kTokens];
    const auto look_up = [&](int first) {
#pragma unroll
      for (int i = 0; i < kTokens; ++i) {
        const int token = __shfl_sync(kWholeWarp, owner * t_.manifest.room + own_row, first + i);
        next[i] = placed_choice(t_.manifest, token, lane_index());
      }
    };
    look_up(0);
#pragma unroll 1
    for (int first = 0; first < count; first += kTokens) {
      Placed own[kTokens];
#pragma unroll
      for (int i = 0; i < kTokens; ++i) own[i] = next[i];
      look_up(first + kTokens);
      Vector sums[kTokens] = {};
      sum_choices<T, kTokens == 2 ? 8 : kDepth / 2>(
          sums, t_.manifest.top_k, [&, byte = byte](int i, int choice) {
            const int place = __shfl_sync(kWholeWarp, own[i].place, choice);
            return Term{at(t_.local, max(place, 0), byte),
                        __shfl_sync(kWholeWarp, own[i].weight, choice), place >= 0};
          });
#pragma unroll
      for (int i = 0; i < kTokens; ++i) {
        uint4* word = shuffled(to, first + i, byte);
        if (!exists || first + i >= count) continue;
        sums[i] += Vector::unpacked<T>(t_.adds ? __ldcg(at(t_.partial, first_row + first + i, byte))
                                               : uint4{});
        __stcg(word, sums[i].template packed<T>());
      }
    }
  }

  const Transfer& t_;
  int rows_;
};

}  // namespace warploom::cuda

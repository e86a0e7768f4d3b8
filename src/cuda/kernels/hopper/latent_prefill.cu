// The expanded form of latent.h.
//
// Work: a persistent grid takes (item, head) pairs of 128 tokens. One thread copies the queries,
// and
//       tiles of 128 keys and values. Two warpgroups take turns at the tensor cores, so one's
//       softmax overlaps the other's products.
#include "cuda/kernels/attention_work.cuh"
#include "cuda/kernels/hopper/wgmma.cuh"
#include "cuda/kernels/latent.cuh"

namespace warploom::cuda {
namespace {

constexpr int kConsumers = 256;
constexpr int kBlockBytes = 2 * kLatentBlockBytes;  // 64 values of 128 queries or keys.

// kStages places of kDim values for 128 rows. The producer and the consumers each have a copy.
template <int kDim, int kStages>
class Queue {
 public:
  static constexpr int kStageBytes = kDim / 64 * kBlockBytes;
  static constexpr int kBytes = kStages * kStageBytes;
  static constexpr int kBarriers = 2 * kStages;

  __device__ Queue(uint32_t base, Barrier barriers) : base_(base), barriers_(barriers) {}

  __device__ void init() const {
    for (int i = 0; i < kBarriers; ++i) barriers_[i].init(i < kStages ? 1 : kConsumers / 32);
  }

  __device__ uint32_t address() const { return base_ + count_ % kStages * kStageBytes; }

  // `copy` is given the stage's address and barrier.
  template <typename Copy>
  __device__ void fill(Copy copy) {
    empty().wait(lap() ^ 1);
    full().arrive_expecting(kStageBytes);
    copy(address(), full());
    ++count_;
  }

  __device__ void wait() const { full().wait(lap()); }

  __device__ void release() {
    if (threadIdx.x % 32 == 0) empty().arrive();
    ++count_;
  }

 private:
  __device__ int lap() const { return count_ / kStages % 2; }
  __device__ Barrier full() const { return barriers_[count_ % kStages]; }
  __device__ Barrier empty() const { return barriers_[kStages + count_ % kStages]; }

  uint32_t base_;
  Barrier barriers_;
  unsigned count_ = 0;
};

struct Queues {
  using Queries = Queue<kExpandedDim, 1>;
  using Keys = Queue<kExpandedDim, 2>;
  using Values = Queue<kPlainDim, 2>;
  static constexpr int kBarriers = Queries::kBarriers + Keys::kBarriers + Values::kBarriers;
  static_assert(Queries::kBytes + Keys::kBytes + Values::kBytes == kLatentPrefillSharedBytes);

  Queries queries;
  Keys keys;
  Values values;

  __device__ Queues(uint32_t base, Barrier barriers)
      : queries(base, barriers),
        keys(base + Queries::kBytes, barriers[Queries::kBarriers]),
        values(base + Queries::kBytes + Keys::kBytes,
               barriers[Queries::kBarriers + Keys::kBarriers]) {}
};

// A way is a head. An item's `first_page` counts the pages of the context.
__device__ WorkList work_list(const LatentPrefillParams& p) {
  return {p.step->prefill, p.heads, INT32_MAX};
}

// A tile that lacks its second page loads the first twice.
__device__ void produce(const LatentPrefillParams& p, Queues queues) {
  const uint64_t policy = l2_policy(false);
  wait_for_previous_kernel();
  for (int round = 0; work_list(p).has(round); ++round) {
    const Work work = work_list(p)[round];
    const auto copy_block = [&](uint32_t to, const CUtensorMap& map, int tile, int chunk,
                                Barrier full) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int page =
            work.item.first_page + min(2 * tile + i, work.last_position() / kPageTokens);
        copy_box(to + i * kLatentBlockBytes, map, {0, page * kPageTokens, chunk}, full, policy, 1);
      }
    };
    const auto copy_head = [&](uint32_t to, const CUtensorMap& map, int tile, Barrier full) {
      copy_block(to, map, tile, 2 * work.way, full);
      copy_block(to + kBlockBytes, map, tile, 2 * work.way + 1, full);
    };
#pragma unroll 1
    for (int tile = 0; tile < work.end_tile; ++tile) {
      queues.keys.fill([&](uint32_t to, Barrier full) {
        copy_head(to, p.plain_keys, tile, full);
        copy_block(to + 2 * kBlockBytes, p.rotary_keys, tile, 0, full);
      });
      if (tile == 0) {
        queues.queries.fill([&](uint32_t to, Barrier full) {
          copy_box(to, p.queries, {0, work.item.first_row, kExpandedDim / 64 * work.way}, full,
                   policy, 1);
        });
      }
      queues.values.fill([&](uint32_t to, Barrier full) { copy_head(to, p.values, tile, full); });
    }
  }
}

// One warpgroup's 64 tokens of one Work. Each thread has two of them, called its halves.
template <typename T>
class Tokens {
 public:
  __device__ Tokens(const LatentPrefillParams& params, const Work& work, Queues& queues,
                    int warpgroup)
      : p_(params), work_(work), queues_(queues), warpgroup_(warpgroup) {}

  __device__ void attend() {
    queues_.queries.wait();
    queues_.keys.wait();
    take_turn(warpgroup_);
    start_scores();
    pass_turn(warpgroup_);
    wait_for_products<0>();
    weigh(0);
    pack_weights();

    for (int tile = 1; tile < work_.end_tile; ++tile) {
      queues_.keys.wait();
      take_turn(warpgroup_);
      start_scores();
      start_values(tile > 1);
      pass_turn(warpgroup_);
      wait_for_products<1>();
      const bool rescales = weigh(tile);
      wait_for_values();
      if (rescales) {
#pragma unroll
        for (int i = 0; i < kPlainDim / 2; ++i) values_[i] *= softmax_[i / 2 % 2].shrink();
      }
      pack_weights();
    }

    queues_.queries.release();
    take_turn(warpgroup_);
    start_values(work_.end_tile > 1);
    pass_turn(warpgroup_);
    wait_for_values();
    store_output();
  }

 private:
  __device__ static int token_of(int half) {
    return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
  }

  __device__ auto scores_of(int half) {
    return [this, half](int i) -> float& { return scores_[i / 2 * 4 + 2 * half + i % 2]; };
  }

  __device__ void start_scores() {
    const uint64_t queries = describe(queues_.queries.address() + warpgroup_ * kLatentBlockBytes);
    const uint64_t keys = describe(queues_.keys.address());
    begin_products();
#pragma unroll
    for (int k = 0; k < kExpandedDim / 16; ++k) {
      const int offset = k / 4 * kBlockBytes + k % 4 * 32;
      multiply<T>(scores_, offset_by(queries, offset), offset_by(keys, offset), k > 0);
    }
    commit_products();
  }

  __device__ void start_values(bool adds) {
    queues_.values.wait();
    const uint64_t values = describe(queues_.values.address(), kBlockBytes);
    pin(values_);
    pin(weights_);
    begin_products();
#pragma unroll
    for (int k = 0; k < kKeyTile / 16; ++k) {
      multiply_transposed<T>(values_, weights_ + 4 * k, offset_by(values, k * 16 * 128),
                             adds || k > 0);
    }
    commit_products();
  }

  __device__ void wait_for_values() {
    wait_for_products<0>();
    pin(values_);
    pin(weights_);
    queues_.values.release();
  }

  // Turns the scores into weights, in place. Returns whether the values before must shrink.
  __device__ bool weigh(int tile) {
    pin(scores_);
    queues_.keys.release();
    if (work_.ends_in(tile)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        RowSoftmax::hide_after(scores_of(half),
                               work_.item.first_position + token_of(half) - tile * kKeyTile);
      }
    }
    const auto may_raise = [&](int half) {
      return softmax_[half].may_raise_peak(scores_of(half), p_.slack);
    };
    const bool raises = __any_sync(kWholeWarp, may_raise(0) | may_raise(1));
    if (raises) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        softmax_[half].raise_peak(scores_of(half), p_.slack, p_.scale_log2);
      }
    } else {
#pragma unroll
      for (RowSoftmax& softmax : softmax_) softmax.keep_peak();
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      softmax_[half].template weigh<0, RowSoftmax::kScores>(scores_of(half), p_.scale_log2);
    }
    return raises;
  }

  __device__ void pack_weights() {
#pragma unroll
    for (int i = 0; i < kKeyTile / 4; ++i)
      weights_[i] = pack<T>(scores_[2 * i], scores_[2 * i + 1]);
  }

  __device__ void store_output() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float inverse = fast_inverse(reduce_lanes<4>(softmax_[half].end_segment().sum, Sum{}));
      store_row<kPlainDim / 8>(head_at<T>(p_.out, work_.item.first_row + token_of(half), work_.way),
                               token_of(half) < work_.item.rows ? kPlainDim : 0, false, [&](int j) {
                                 return pack<T>(values_[4 * j + 2 * half] * inverse,
                                                values_[4 * j + 2 * half + 1] * inverse);
                               });
    }
    __syncwarp();
  }

  const LatentPrefillParams& p_;
  const Work& work_;
  Queues& queues_;
  int warpgroup_;

  float scores_[kKeyTile / 2];
  uint32_t weights_[kKeyTile / 4];
  float values_[kPlainDim / 2];
  RowSoftmax softmax_[2];
};

template <typename T>
__device__ void latent_prefill(const LatentPrefillParams& p) {
  __shared__ uint64_t barriers[Queues::kBarriers];
  extern __shared__ __align__(1024) char shared[];
  Queues queues(warp_uniform(shared_address(shared)), Barrier::first_of(barriers));
  let_next_kernel_start();
  if (!work_list(p).has(0)) {
    if (blockIdx.x == 0) wait_for_previous_kernel();
    return;
  }
  if (threadIdx.x == 0) {
    queues.queries.init();
    queues.keys.init();
    queues.values.init();
    Barrier::publish();
  }
  __syncthreads();

  const int warp = warp_index();
  if (warp >= 8) {
    shrink_registers<40>();
    if (warp == 8 && elect_one()) produce(p, queues);
    return;
  }
  grow_registers<232>();
  if (warp >= 4) pass_turn(1);
  for (int round = 0; warp_uniform(work_list(p).has(round)); ++round) {
    Work work = work_list(p)[round];
    work.end_tile = warp_uniform(work.end_tile);
    Tokens<T>(p, work, queues, warp / 4).attend();
  }
}

}  // namespace

#define WL_LATENT_PREFILL(T)                                                                 \
  extern "C" __global__ __launch_bounds__(kLatentPrefillThreads, 1) void latent_prefill_##T( \
      const __grid_constant__ LatentPrefillParams params) {                                  \
    latent_prefill<T>(params);                                                               \
  }
WL_LATENT_PREFILL(float16)
WL_LATENT_PREFILL(bfloat16)

}  // namespace warploom::cuda

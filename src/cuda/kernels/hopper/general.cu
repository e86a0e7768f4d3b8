// `attend` of general.h.
//
// Work: a persistent grid takes (item, KV head) pairs, whose query rows are the item's tokens times
//       the heads of the group. One thread copies pages through a ring, and three warps widen FP8
//       where it lands. Two warpgroups take 64 query rows each. At a width of 512 both score the
//       same 64, and each weighs half of the values' columns. A single row fills little of a
//       product, which still takes less time than its page takes to arrive.
#include "cuda/kernels/hopper/general_feed.cuh"
#include "cuda/kernels/hopper/wgmma.cuh"
#include "cuda/kernels/warp_rows.cuh"

namespace warploom::cuda {
namespace {

constexpr int kWarpgroupRows = 64;

template <int kThreads>
__device__ void sync_on(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// One warpgroup's share of one work. Each thread has two query rows, called its halves.
template <typename T, typename Operand, int kWidth>
class Share {
 public:
  __device__ Share(const GeneralParams& params, const PagesWork& work, PageRing<kWidth>& ring,
                   int warpgroup)
      : p_(params), work_(work), ring_(ring), warpgroup_(warpgroup) {}

  __device__ void run() {
    if (warp_uniform(first_row() >= rows())) {
#pragma unroll 1
      for (int left = ring_.stages_of(work_); left > 0; --left) ring_.release(ring_.take());
      return;
    }
    load_queries();
    const int end = warp_uniform(work_.end_page);
#pragma unroll 1
    for (int page = warp_uniform(work_.first_page);;) {
      const bool follows = page > work_.first_page;
      rows_.begin_segment();
#pragma unroll 1
      do {
        score();
        weigh(page);
        add_values(page);
      } while (++page < end && page % kSegmentPages != 0);
      // A warp whose first row is not in use sets nothing aside.
      rows_.template end_segment<kAttendConsumers>(warp_uniform(follows && row_of(0) < rows()),
                                                   merged(), p_.scale_log2);
      if (page == end) break;
      if (warp_uniform(row_of(0) < rows())) rows_.template set_aside<kAttendConsumers>(merged());
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row_of(half) >= rows()) continue;
      store_half<T, kWidth>(p_, work_.item, token_of(row_of(half)), head_of(row_of(half)),
                            kPieces == 1 ? 0 : kCols * warpgroup_, rows_, half);
    }
    __syncwarp();
  }

 private:
  static constexpr int kPieces = GeneralTiling{kWidth}.pieces();
  static constexpr int kCols = GeneralTiling{kWidth}.cols();
  static constexpr int kSegmentPages = GeneralTiling{kWidth}.segment_pages();

  __device__ int rows() const { return work_.item.rows * p_.group; }
  __device__ int first_row() const { return kPieces == 1 ? kWarpgroupRows * warpgroup_ : 0; }
  __device__ int row_of(int half) const {
    return first_row() + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * half;
  }
  __device__ int token_of(int row) const { return row / p_.group; }
  __device__ int head_of(int row) const { return work_.kv_head * p_.group + row % p_.group; }

  // They follow the stages, in blocks of 64 columns.
  __device__ uint32_t queries() const {
    return ring_.address(ring_.kStages) + first_row() * 2 * kWidth;
  }

  // This thread's column of [kCols / 8, kAttendConsumers].
  __device__ float4* merged() const {
    constexpr GeneralTiling kTiling{kWidth};
    if constexpr (kTiling.shares_merged()) {
      return &in_shared<float4>(ring_.address(ring_.kStages) + kTiling.query_bytes()) + threadIdx.x;
    } else {
      return reinterpret_cast<float4*>(p_.merged) + blockIdx.x * (kTiling.merged_bytes() / 16) +
             threadIdx.x;
    }
  }

  // Rows that are not in use keep what they held, and columns past head_dim stay zero.
  __device__ void load_queries() const {
    constexpr int kWarps = 4 * kPieces;  // That read the same queries.
    const auto sync = [&] { sync_on<32 * kWarps>(kPieces == 1 ? 1 + warpgroup_ : 3); };
    wait_for_previous_kernel();
    sync();
    const int count = min(rows() - first_row(), kWarpgroupRows);
#pragma unroll 1
    for (int own = threadIdx.x / 32 % kWarps; own < count; own += kWarps) {
      const int row = first_row() + own;
      const T* query = query_at<T>(p_, work_.item.first_row + token_of(row), head_of(row));
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const int chunk = 32 * i + threadIdx.x % 32;
        if (8 * chunk >= p_.head_dim) continue;
        start_copy_16(queries() + BlockLayout::offset(own, chunk), query + 8 * chunk);
      }
    }
    wait_for_copies();
    publish_shared();
    __syncwarp();
    sync();
  }

  __device__ void score() {
    int stages[kPieces];
#pragma unroll
    for (int& stage : stages) stage = ring_.take();
    // Or else the compiler keeps a description for each step.
    const uint64_t left = describe(warp_uniform(queries()));
    begin_products();
#pragma unroll
    for (int k = 0; k < kWidth / 16; ++k) {
      const auto offset = [](int step) { return step / 4 * kSwizzledBytes + step % 4 * 32; };
      const uint64_t keys = describe(ring_.address(stages[k / (kCols / 16)]));
      multiply<Operand>(rows_.scores, offset_by(left, offset(k)),
                        offset_by(keys, offset(k % (kCols / 16))), k > 0);
    }
    commit_products();
    wait_for_products<0>();
    pin(rows_.scores);
#pragma unroll
    for (const int stage : stages) ring_.release(stage);
  }

  __device__ void weigh(int page) {
    if (p_.cap_log2 != 0) rows_.cap(p_.cap_log2);
    const int first_own = work_.item.first_position - page * kPageTokens;
    const auto own_key = [&](int half) { return first_own + token_of(row_of(half)); };
    if (first_own < kPageTokens - 1) rows_.hide_after(own_key);
    if (first_own + work_.item.rows > p_.window) {
      rows_.hide_before([&](int half) { return own_key(half) - p_.window + 1; });
    }
    rows_.template weigh<Operand>(p_.slack, p_.scale_log2);
  }

  // Warpgroups that read the same stage each write the same zeros.
  __device__ void clear_from(uint32_t stage, int token) const {
#pragma unroll 1
    for (int at = 128 * token + threadIdx.x % 128 * 16; at < kSwizzledBytes; at += 128 * 16) {
#pragma unroll
      for (int block = 0; block < kCols / 64; ++block) {
        in_shared<uint4>(stage + block * kSwizzledBytes + at) = {};
      }
    }
    publish_shared();
    __syncwarp();
    sync_on<128>(1 + warpgroup_);
  }

  __device__ void add_values(int page) {
    int stages[kPieces];
#pragma unroll
    for (int& stage : stages) stage = ring_.take();
    const uint32_t own = ring_.address(warpgroup_ == 0 ? stages[0] : stages[kPieces - 1]);
    const int tokens = warp_uniform(work_.last_position() + 1 - page * kPageTokens);
    if (tokens < kPageTokens) clear_from(own, tokens);
    const uint64_t right = describe(own, kSwizzledBytes);
    pin_operands();
    begin_products();
#pragma unroll
    for (int k = 0; k < kPageTokens / 16; ++k) {
#pragma unroll
      for (int i = 0; i < kCols / 128; ++i) {
        const uint32_t* own = rows_.weights + 4 * k;
        uint32_t left[4] = {own[0], own[1], own[2], own[3]};
        multiply_transposed<Operand>(reinterpret_cast<float (&)[64]>(rows_.values[64 * i]), left,
                                     offset_by(right, 2 * i * kSwizzledBytes + k * 16 * 128), 1);
      }
    }
    commit_products();
    wait_for_products<0>();
    pin_operands();
#pragma unroll
    for (const int stage : stages) ring_.release(stage);
  }

  __device__ void pin_operands() {
    pin(rows_.values);
    pin(rows_.weights);
  }

  const GeneralParams& p_;
  const PagesWork& work_;
  PageRing<kWidth>& ring_;
  int warpgroup_;

  WarpRows<kPageTokens, kCols> rows_;
};

template <typename T, int kWidth, bool kFloat8>
__device__ void attend(const GeneralParams& p) {
  __shared__ typename PageRing<kWidth>::State state;
  extern __shared__ __align__(1024) char shared[];
  PageRing<kWidth> ring{static_cast<uint32_t>(warp_uniform(shared_address(shared))),
                        Barrier::first_of(state.barriers)};

  let_next_kernel_start();
  if (threadIdx.x < ring.kStages) {
    ring.full(threadIdx.x).init(kFloat8 ? kWidenThreads : 1);
    ring.empty(threadIdx.x).init(kAttendConsumers / 32 + (kFloat8 ? kWidenThreads : 0));
    ring.landed(threadIdx.x).init(1);
    Barrier::publish();
  }
  for (int at = 16 * threadIdx.x; at < GeneralTiling{kWidth}.query_bytes();
       at += 16 * kAttendThreads) {
    in_shared<uint4>(ring.address(ring.kStages) + at) = {};
  }
  publish_shared();
  __syncthreads();

  const int warp = warp_index();
  if (warp >= 8) {
    shrink_registers<56>();
    if (warp == 8) {
      if (elect_one()) fill_pages<kWidth, kFloat8>(p, ring);
    } else if constexpr (kFloat8) {
      widen_pages(p, ring, threadIdx.x - 9 * 32);
    }
  } else {
    grow_registers<224>();
    for_each_work<kWidth>(p, [&](const PagesWork& work) {
      Share<T, OperandOf<T, kFloat8>, kWidth>(p, work, ring, warp / 4).run();
    });
  }
}

}  // namespace

#define WL_ATTEND(T, name, width, float8)                                                         \
  extern "C" __global__ __launch_bounds__(                                                        \
      kAttendThreads, 1) void attend_##name##_##T(const __grid_constant__ GeneralParams params) { \
    attend<T, width, float8>(params);                                                             \
  }
WARPLOOM_GENERAL_FORMS(WL_ATTEND)

}  // namespace warploom::cuda

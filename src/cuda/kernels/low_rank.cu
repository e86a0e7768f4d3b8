#include "base/math.h"
#include "cuda/kernels/codes.cuh"
#include "cuda/kernels/low_rank_cluster.cuh"
#include "cuda/kernels/mma.cuh"

namespace warploom::cuda {
namespace {

constexpr int kThreads = 32 * kLowRankWarps;
// On Hopper, two blocks fit beside one of the product's.
constexpr int kRegisters = kIsHopper ? 104 : 168;
constexpr int kBatch = 4;   // Steps or units that a warp loads before it needs the first.
constexpr int kAhead = 12;  // Units that it has asked L2 for by then.

// A tile's [kGroupRows, kRankTile] values, as the four pairs that each lane holds of them.
struct Shared {
  float2 of_warps[kLowRankWarps][kThreads];
  BlockSums of_block;
};
static_assert(sizeof(Shared) == kLowRankSharedBytes);

// One warp's part in one group.
template <typename T>
class GroupChange {
 public:
  __device__ GroupChange(const LowRankParams& params, const AdapterGroup& group)
      : p_(params),
        adapter_(group.adapter),
        change_(adapter_ != nullptr ? reinterpret_cast<const LayerChange*>(adapter_)[params.layer]
                                    : LayerChange{}),
        rows_{group.rows[lane_index() / 4], group.rows[lane_index() / 4 + 8]} {}

  // Adapters are constant during a step, so this need not wait for the kernel ahead.
  __device__ void prefetch() const {
    if (change_.tiles == 0 || !elect_one()) return;
    prefetch_bulk(down_at(0), change_.down_tiles * p_.steps * 2 * kFragmentBytes);
    prefetch_up(first_unit(), kAhead);
  }

  // The product keeps memory so busy that each wait for it takes microseconds. So several tiles
  // share one exchange, and `up` is always loaded one batch ahead.
  // reduced: [down_tiles, kThreads], in shared memory.
  __device__ void run(Shared& shared, uint32_t* reduced) const {
    const Cluster cluster(p_, shared.of_block);
    UpBatch up{};
    for (int first = 0; first < change_.down_tiles; first += kMaxAdaptedParts) {
      const int count = min(change_.down_tiles - first, kMaxAdaptedParts);
      for (int i = 0; i < count; ++i) sum_block(first + i, shared, cluster.own()[i]);
      up = load_up(first_unit(), 0);
      cluster.sync();
      sum_cluster(cluster, count, reduced + first * kThreads);
      cluster.sync();
    }
    expand(reduced, up);
  }

 private:
  struct UpBatch {
    uint4 of_units[kBatch];
  };

  __device__ void sum_block(int tile, Shared& shared, float2* out) const {
    float sums[2][4] = {};
    p_.codes.data != nullptr ? sum_slice<true>(tile, sums) : sum_slice<false>(tile, sums);
    __syncthreads();  // The last tile's have been read.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      *reinterpret_cast<float4*>(shared.of_warps[warp_index()] + 4 * lane_index() + 2 * half) = {
          sums[half][0], sums[half][1], sums[half][2], sums[half][3]};
    }
    __syncthreads();
    out[threadIdx.x] =
        sum_of<kLowRankWarps>([&](int warp) { return shared.of_warps[warp][threadIdx.x]; });
  }

  __device__ static void sum_cluster(const Cluster& cluster, int tiles, uint32_t* reduced) {
    for (int i = 0; i < tiles; ++i) {
      const float2 sum = sum_of<kLowRankBlocks>([&](int block) { return cluster.of(block, i); });
      reduced[i * kThreads + threadIdx.x] = pack<T>(sum.x, sum.y);
    }
  }

  __device__ UpBatch load_up(int first, int tile) const {
    UpBatch up;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      up.of_units[i] =
          first + i < end_unit() ? __ldg(up_at(first + i) + 32 * tile + lane_index()) : uint4{};
    }
    return up;
  }

  __device__ void expand(const uint32_t* reduced, UpBatch next) const {
    const auto* tiles = reinterpret_cast<const uint4*>(reduced) + lane_index();
    for (int first = first_unit(); first < end_unit(); first += kBatch) {
      if (change_.tiles > 0 && elect_one()) prefetch_up(first + kAhead, kBatch);
      float sums[kBatch][2][4];
#pragma unroll
      for (int i = 0; i < kBatch * 8; ++i) sums[i / 8][i / 4 % 2][i % 4] = -0.0F;
#pragma unroll 1
      for (int tile = 0; tile < change_.tiles; ++tile) {
        const UpBatch up = next;
        const bool is_last = tile + 1 == change_.tiles;
        next = load_up(is_last ? first + kBatch : first, is_last ? 0 : tile + 1);
#pragma unroll
        for (int i = 0; i < kBatch * 2; ++i) {
          const uint4 a = tiles[32 * (part_of(2 * first + i) * change_.tiles + tile)];
          const uint4 b = up.of_units[i / 2];
          const uint32_t half[2] = {i % 2 == 0 ? b.x : b.z, i % 2 == 0 ? b.y : b.w};
          add_product<T>(sums[i / 2][i % 2], {a.x, a.y, a.z, a.w}, half);
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < end_unit()) store(first + i, sums[i]);
      }
    }
  }

  __device__ static int slice() {
    return blockIdx.x % kLowRankBlocks * kLowRankWarps + threadIdx.x / 32;
  }
  __device__ int own_units() const { return ceil_div(p_.units, kLowRankSlices); }
  __device__ int first_unit() const { return slice() * own_units(); }
  __device__ int end_unit() const { return min(first_unit() + own_units(), p_.units); }

  __device__ const uint4* down_at(int tile) const {
    return reinterpret_cast<const uint4*>(adapter_ + change_.down) +
           (slice() * change_.down_tiles + tile) * p_.steps * 2 * 32;
  }
  __device__ const uint4* up_at(int unit) const {
    return reinterpret_cast<const uint4*>(adapter_ + change_.up) + unit * change_.tiles * 32;
  }

  __device__ void prefetch_up(int first, int units) const {
    units = min(units, end_unit() - first);
    if (units > 0) prefetch_bulk(up_at(first), units * change_.tiles * kFragmentBytes);
  }

  // `eight` counts groups of 8 weight rows.
  __device__ int part_of(int eight) const {
    if (change_.alternates) return eight % 2;
    return (8 * eight >= change_.part_ends[0]) + (8 * eight >= change_.part_ends[1]);
  }

  template <int kCount, typename Term>
  __device__ static float2 sum_of(Term term) {
    float2 terms[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) terms[i] = term(i);
#pragma unroll
    for (int i = 1; i < kCount; ++i) terms[0] = {terms[0].x + terms[i].x, terms[0].y + terms[i].y};
    return terms[0];
  }

  // Eight values.
  template <bool kCodes>
  __device__ uint4 load_x(int row, int col) const {
    if (row < 0 || col >= p_.inputs) return {};
    if (!kCodes) {
      return *reinterpret_cast<const uint4*>(static_cast<const T*>(p_.x) +
                                             int64_t{row} * p_.x_stride + col);
    }
    const uint2 codes = *reinterpret_cast<const uint2*>(codes_at(p_.codes, row, col));
    const float scale = scale_at(p_.codes, row, p_.codes.by_rows ? 0 : col);
    const auto scaled = [&](uint32_t four_codes, bool upper) {
      const float2 values = unpack<float16>(widen_pair<float16>(four_codes, upper));
      return pack<T>(values.x * scale, values.y * scale);
    };
    return {scaled(codes.x, false), scaled(codes.x, true), scaled(codes.y, false),
            scaled(codes.y, true)};
  }

  // A lane takes 8 consecutive inputs of both operands, which only reorders the sum.
  template <bool kCodes>
  __device__ void sum_slice(int tile, float (&sums)[2][4]) const {
    constexpr int kSteps = kCodes ? kBatch / 2 : kBatch;
    const uint4* down = down_at(tile) + lane_index();
#pragma unroll 1
    for (int first = 0; first < p_.steps; first += kSteps) {
      uint4 b[kSteps][2], x[kSteps][2];
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        const int step = first + i / 2;
        const int col = (slice() * p_.steps + step) * kLowRankStep + lane_index() % 4 * 8;
        b[i / 2][i % 2] = step < p_.steps ? __ldg(down + 32 * (2 * first + i)) : uint4{};
        x[i / 2][i % 2] = load_x<kCodes>(step < p_.steps ? rows_[i % 2] : -1, col);
      }
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        const auto [upper, lower] = x[i / 2];
        const uint4 ranks = b[i / 2][i % 2];
        const uint32_t pairs[4] = {ranks.x, ranks.y, ranks.z, ranks.w};
        add_product<T>(sums[i % 2], {upper.x, lower.x, upper.y, lower.y}, pairs);
        add_product<T>(sums[i % 2], {upper.z, lower.z, upper.w, lower.w}, pairs + 2);
      }
    }
  }

  __device__ void store(int unit, const float (&sums)[2][4]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (rows_[half] < 0) continue;
      uint16_t* to = p_.changes + (int64_t{rows_[half]} * p_.units + unit) * kChangeCols;
      reinterpret_cast<uint2*>(to)[lane_index() % 4] = {
          pack<bfloat16>(sums[0][2 * half], sums[0][2 * half + 1]),
          pack<bfloat16>(sums[1][2 * half], sums[1][2 * half + 1])};
    }
  }

  const LowRankParams& p_;
  const uint8_t* adapter_;
  LayerChange change_;
  int rows_[2];  // Of this lane.
};

template <typename T>
__device__ void low_rank(const LowRankParams& params) {
  __shared__ __align__(16) Shared shared;
  extern __shared__ __align__(16) uint32_t reduced[];
  const auto [groups, count] = *params.rows;
  bool has_waited = false;
  const auto wait_for_x = [&] {
    if (has_waited) return;
    // In this order, which tells the product that x exists.
    wait_for_previous_kernel();
    let_next_kernel_start();
    has_waited = true;
  };
  for (int index = blockIdx.x / kLowRankBlocks; index < count;
       index += gridDim.x / kLowRankBlocks) {
    const GroupChange<T> change(params, groups[index]);
    change.prefetch();
    wait_for_x();
    change.run(shared, reduced);
  }
  wait_for_x();
}

}  // namespace

#define WL_LOW_RANK(T, ...)                                        \
  extern "C" __global__ __maxnreg__(kRegisters) void low_rank_##T( \
      const __grid_constant__ LowRankParams params) {              \
    low_rank<T>(params);                                           \
  }
WARPLOOM_TENSOR_DTYPES(WL_LOW_RANK)

}  // namespace warploom::cuda

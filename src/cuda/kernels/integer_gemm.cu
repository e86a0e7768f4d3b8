#include "cuda/kernels/integer_finish.cuh"
#include "cuda/kernels/integer_weights.cuh"

namespace warploom::cuda {
namespace {

template <typename T, bool kInt8, int kMostWarpgroups, int kTokens, int kChunks>
class IntegerGemm {
 public:
  __device__ static void run(const IntegerGemmParams& params) {
    __shared__ uint64_t barriers[2 * kGemmMaxStages + 1];
    extern __shared__ __align__(1024) char ring[];
    IntegerGemm(params, Barrier::first_of(barriers), warp_uniform(shared_address(ring))).run();
  }

 private:
  using Weights = std::conditional_t<kInt8, Int8Weights<kChunks>, Int4Weights<T, kChunks>>;

  __device__ static constexpr IntegerTile shape() { return {kMostWarpgroups, kTokens, kChunks}; }
  // Chunks whose products start together. A lone warp needs two to cover their latency.
  static constexpr int kBatch = kMostWarpgroups == 2 && kChunks == 4 ? 2 : 1;
  static constexpr int kUnrolled = kChunks == 4 ? 4 : 2;

  struct Tile {
    int row;
    int end_row;
    int run;
    int first_run;  // Of its expert.
  };

  __device__ IntegerGemm(const IntegerGemmParams& params, Barrier barriers, uint32_t ring)
      : p_(params), full_(barriers), empty_(barriers[kGemmMaxStages]), ring_(ring) {}

  __device__ void run() {
    const int warp = warp_index();
    const int lane = threadIdx.x % 32;
    const int producer = 4 * p_.warpgroups;
    if (warp == producer && lane < p_.stages) {
      full_[lane].init(1);
      empty_[lane].init(4 * p_.warpgroups);
      Barrier::publish();
    }
    if (warp == 0 && elect_one()) {
      x_exists().init(1);
      prefetch_map(p_.x);
    }
    __syncthreads();
    if (warp >= producer) {
      if constexpr (shape().trades_registers()) shrink_registers<40>();
      if (warp == producer && elect_one()) produce();
    } else {
      if constexpr (shape().trades_registers()) grow_registers<232>();
      consume(warp);
    }
  }

  // The kernel ahead has finished.
  __device__ Barrier x_exists() const { return full_[2 * kGemmMaxStages]; }

  __device__ int runs() const { return ceil_div(p_.weight_rows, kRunRows); }

  // Tiles go through one band of rows after another. Spans are read past L1, which may hold an
  // earlier layer's.
  template <typename Visit>
  __device__ void for_each_tile(Visit visit) const {
    const Span* spans = p_.stack.spans;
    if (spans != nullptr && !p_.stack.spans_are_settled) wait_for_previous_kernel();
    const int count = load_past_l1(p_.rows);
    const int down = spans != nullptr ? count : ceil_div(count, kTokens);
    const int across = ceil_div(runs(), p_.warpgroups);
    const int band = spans != nullptr ? 1 : max(kBandRows / kTokens, 1);
    for (int index = blockIdx.x; index < down * across; index += gridDim.x) {
      const int edge = index / (band * across) * band;
      const int thickness = min(band, down - edge);
      const int within = index - edge * across;
      const int over = edge + within % thickness;
      Tile tile{over * kTokens, count, within / thickness * p_.warpgroups, 0};
      if (spans != nullptr) {
        const int4 span = load_past_l1(reinterpret_cast<const int4*>(spans + over));
        tile = {span.y, span.z, tile.run, span.x * runs()};
      }
      visit(tile);
    }
  }

  // The ring has the stages' x, and then their runs.
  __device__ uint32_t x_at(int stage) const { return ring_ + stage * shape().x_bytes(); }
  __device__ uint32_t slot_at(int stage, int warpgroup) const {
    return x_at(p_.stages) + (stage * p_.warpgroups + warpgroup) * p_.slot_bytes;
  }

  __device__ void produce() const {
    const uint64_t kept = l2_policy(false), of_weights = l2_policy(p_.stream_weights);
    const int steps = p_.chunks / kChunks;
    // A tile that ends past the last run repeats it.
    const auto load_weights = [&](Tile tile, int step, int stage) {
      int offset = step * p_.slot_bytes, bytes = p_.slot_bytes;
      if (!kInt8 && kChunks == 1) {
        offset -= step / 2 * p_.scale_bytes;
        bytes -= step % 2 * p_.scale_bytes;
      }
      full_[stage].arrive_expecting(shape().x_bytes() + p_.warpgroups * bytes);
#pragma unroll 1
      for (int i = 0; i < p_.warpgroups; ++i) {
        const int64_t run = tile.first_run + min(tile.run + i, runs() - 1);
        copy_bulk(slot_at(stage, i), p_.runs + run * p_.run_bytes + offset, bytes, full_[stage],
                  of_weights);
      }
    };
    const auto load_x = [&](Tile tile, int step, int stage) {
      copy_box(x_at(stage), p_.x, {0, tile.row, step * kChunks}, full_[stage], kept, 1);
    };

    RingCursor ring;
    bool waited = false;
    for_each_tile([&](Tile tile) {
      int step = 0;
      if (!waited && !p_.x_is_ready) {
        int early = 0;
#pragma unroll 1
        for (uint32_t due = nanoseconds(); early < min(p_.stages, steps);) {
          if (x_exists().is_complete(0)) break;
          if (static_cast<int>(nanoseconds() - due) < 0) continue;
          load_weights(tile, early, early);
          ++early;
          due += p_.handover.pace_ns;
        }
        wait_for_previous_kernel();
        waited = true;
#pragma unroll 1
        for (; step < early; ++step, ring.advance(p_.stages)) load_x(tile, step, step);
      }
#pragma unroll 1
      for (; step < steps; ++step, ring.advance(p_.stages)) {
        if (step + p_.handover.lead_steps >= steps) let_next_kernel_start();
        empty_[ring.stage].wait(ring.lap ^ 1);
        load_weights(tile, step, ring.stage);
        load_x(tile, step, ring.stage);
      }
    });
    let_next_kernel_start();
    if (!waited && blockIdx.x == 0) wait_for_previous_kernel();
  }

  __device__ void consume(int warp) const {
    RingCursor ring;
    bool is_first = true;
    for_each_tile([&](Tile tile) {
      if (is_first && warp == 0 && !p_.x_is_ready) {
        wait_for_previous_kernel();
        if (elect_one()) x_exists().arrive();
      }
      is_first = false;
      uint32_t words[kTokens / 2] = {};
      sum_chain(words, ring, warp / 4);

      const int weight_row = tile.run * kRunRows + 16 * warp;
      const IntegerFinish<T, kTokens> finish(p_, tile.row, tile.end_row, weight_row,
                                             tile.first_run * kRunRows + weight_row);
      if (!finish.has_work()) return;
      if (kInt8 || p_.changes != nullptr) wait_for_previous_kernel();
      float sums[kTokens / 2];
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) {
        sums[i] =
            kInt8 ? static_cast<float>(static_cast<int>(words[i])) : __uint_as_float(words[i]);
      }
      if constexpr (kInt8) finish.scale(sums);
      finish(sums);
    });
  }

  // While one batch's products run, the next is unfolded. ptxas allows that only if the wait for
  // the batch before directly follows the commit.
  __device__ void sum_chain(uint32_t (&sums)[kTokens / 2], RingCursor& ring, int warpgroup) const {
    Weights weights(p_);
    ChunkOperand operands[2][kBatch];
    const uint32_t slots = warp_uniform(slot_at(0, warpgroup));
    const int slots_apart = warp_uniform(p_.warpgroups * p_.slot_bytes);
    int previous = 0;
    const auto release = [&] {
      if (elect_one()) empty_[previous].arrive();
    };
    full_[ring.stage].wait(ring.lap);
    weights.fetch(slots + ring.stage * slots_apart, 0);
    pin(sums);
#pragma unroll 1
    for (int first = 0; first < p_.chunks; first += kUnrolled) {
#pragma unroll
      for (int batch = 0; batch < kUnrolled; batch += kBatch) {
        const int stage = ring.stage;
        const uint64_t x = describe(x_at(stage) + batch % kChunks * kTokens * kGemmChunkBytes);
        ChunkOperand(&a)[kBatch] = operands[batch / kBatch % 2];
#pragma unroll
        for (int i = batch; i < batch + kBatch; ++i) {
          weights.hold(i);
          if ((i + 1) % kChunks == 0) {
            ring.advance(p_.stages);
            // After the last chunk it fetches whatever is there, and drops it.
            if (first + i + 1 < p_.chunks) full_[ring.stage].wait(ring.lap);
          }
          weights.fetch(slots + ring.stage * slots_apart, (i + 1) % kUnrolled);
          weights.unfold(i, a[i - batch]);
          pin(a[i - batch]);
        }
        begin_products();
#pragma unroll
        for (int i = 0; i < 4 * kBatch; ++i) {
          add_to_words<typename Weights::Operand>(
              sums, a[i / 4] + i % 4 * 4,
              offset_by(x, i / 4 * kTokens * kGemmChunkBytes + i % 4 * 32));
        }
        commit_products();
        wait_for_products<1>();
        if (batch % kChunks != 0) continue;
        if (first + batch > 0) release();
        previous = stage;
      }
    }
    wait_for_products<0>();
    pin(sums);
    release();
  }

  const IntegerGemmParams& p_;
  Barrier full_;
  Barrier empty_;
  uint32_t ring_;
};

template <typename T>
__device__ void prepare_row(const PrepareInputsParams& p, int64_t row, int expert) {
  extern __shared__ __align__(16) uint16_t staged[];
  const auto vector_at = [&](int col) -> uint4& { return *reinterpret_cast<uint4*>(staged + col); };
  float largest = 0;
  __syncthreads();  // The last row has been read.
  for (int col = 8 * threadIdx.x; col < p.inputs; col += 8 * kInputsThreads) {
    const uint4 bits = __ldcg(
        reinterpret_cast<const uint4*>(static_cast<const T*>(p.in) + row * p.in_stride + col));
    largest = fmaxf(largest, Vector::unpacked<T>(bits).largest());
    vector_at(col) = bits;
  }
  const float scale = int8_scale(reduce_block(largest, Max{}));  // Which also shares the row.
  const float inverse = __frcp_rn(scale);
  if (p.order == nullptr && threadIdx.x == 0) p.scales[row] = scale;

  for (int place = 8 * threadIdx.x; place < p.places; place += 8 * kInputsThreads) {
    if (p.order != nullptr) {
      const auto* order = reinterpret_cast<const int4*>(p.order + expert * p.places + place);
      const auto value = [&](int col) -> uint32_t { return col < 0 ? 0 : staged[col]; };
      const auto pair = [&](int low, int high) { return value(low) | value(high) << 16; };
      const int4 a = order[0], b = order[1];
      *reinterpret_cast<uint4*>(static_cast<T*>(p.out) + row * p.places + place) = {
          pair(a.x, a.y), pair(a.z, a.w), pair(b.x, b.y), pair(b.z, b.w)};
      continue;
    }
    const Vector values = Vector::unpacked<T>(place < p.inputs ? vector_at(place) : uint4{});
    uint32_t codes[2] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      codes[i / 4] |= (__float2int_rn(values.at[i] * inverse) & 0xff) << i % 4 * 8;
    }
    *reinterpret_cast<uint2*>(static_cast<int8_t*>(p.out) + row * p.places + place) = {codes[0],
                                                                                       codes[1]};
  }
}

template <typename T>
__device__ void prepare_inputs(const PrepareInputsParams& p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int count = load_past_l1(p.count) * p.span_rows;
  for (int index = blockIdx.x; index < count; index += gridDim.x) {
    int4 span{0, index, index + 1};
    if (p.spans != nullptr) {
      span = load_past_l1(reinterpret_cast<const int4*>(p.spans + index / p.span_rows));
      span.y += index % p.span_rows;
    }
    if (span.y < span.z) prepare_row<T>(p, span.y, span.x);
  }
}

}  // namespace

#define WL_INTEGER_GEMM(T, bits, warpgroups, tokens, chunks)                                   \
  extern "C" __global__ __launch_bounds__((IntegerTile{warpgroups, tokens, chunks}.threads()), \
                                          1) void                                              \
      gemm_int##bits##_##warpgroups##_##tokens##_##T(                                          \
          const __grid_constant__ IntegerGemmParams params) {                                  \
    IntegerGemm<T, bits == 8, warpgroups, tokens, chunks>::run(params);                        \
  }
#define WL_INT4(...) \
  WL_INTEGER_GEMM(float16, 4, __VA_ARGS__) WL_INTEGER_GEMM(bfloat16, 4, __VA_ARGS__)
#define WL_INT8(...) \
  WL_INTEGER_GEMM(float16, 8, __VA_ARGS__) WL_INTEGER_GEMM(bfloat16, 8, __VA_ARGS__)
WARPLOOM_INT4_TILES(WL_INT4)
WARPLOOM_INT8_TILES(WL_INT8)

#define WL_PREPARE_INPUTS(T)                                                       \
  extern "C" __global__ __launch_bounds__(kInputsThreads) void prepare_inputs_##T( \
      const __grid_constant__ PrepareInputsParams params) {                        \
    prepare_inputs<T>(params);                                                     \
  }
WL_PREPARE_INPUTS(float16)
WL_PREPARE_INPUTS(bfloat16)

}  // namespace warploom::cuda

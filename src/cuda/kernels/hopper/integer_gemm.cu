#include "cuda/kernels/hopper/integer_weights.cuh"
#include "cuda/kernels/transposed_finish.cuh"

namespace warploom::cuda {

template <typename T, bool kInt8, int kMostRuns, int kTokens, int kChunks, int kTurns>
class IntegerGemm {
 public:
  __device__ static void run(const IntegerGemmParams& params) {
    __shared__ uint64_t barriers[2 * kGemmMaxStages + 2];
    extern __shared__ __align__(1024) char ring[];
    IntegerGemm(params, Barrier::first_of(barriers), warp_uniform(shared_address(ring))).run();
  }

 private:
  using Weights = std::conditional_t<kInt8, Int8Weights<kChunks>, Int4Weights<T, kChunks>>;

  __device__ static constexpr IntegerTile shape() { return {kMostRuns, kTokens, kChunks, kTurns}; }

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
    const int producer = 4 * kTurns * p_.tile_runs;
    if (warp == producer && lane < p_.stages) {
      full_[lane].init(2);
      empty_[lane].init(4 * p_.tile_runs);
      Barrier::publish();
    }
    if (warp == 0 && elect_one()) {
      x_exists().init(1);
      has_summed().init(1);
      prefetch_map(p_.x);
    }
    __syncthreads();
    if (warp >= producer) {
      if constexpr (shape().trades_registers()) shrink_registers<40>();
      if (warp == producer && elect_one()) load_weights();
      if (warp == producer + 1 && elect_one()) load_x();
    } else {
      if constexpr (shape().trades_registers()) grow_registers<232>();
      consume(warp);
    }
  }

  // The kernel ahead has finished.
  __device__ Barrier x_exists() const { return full_[2 * kGemmMaxStages]; }

  // The block's first tile is about to end.
  __device__ Barrier has_summed() const { return x_exists()[1]; }

  __device__ void look_ahead() const {
    const Lookahead& ahead = p_.ahead;
    uint32_t due = nanoseconds();
#pragma unroll 1
    for (int piece = blockIdx.x; piece < ahead.pieces; piece += gridDim.x, due += ahead.pace_ns) {
      if (has_summed().is_complete(0)) return;
      prefetch_bulk(ahead.first + int64_t{piece % ahead.runs} * ahead.run_bytes +
                        piece / ahead.runs * Lookahead::kPieceBytes,
                    Lookahead::kPieceBytes);
      if (const int left = static_cast<int>(due - nanoseconds()); left > 0) __nanosleep(left);
    }
  }

  __device__ int runs() const { return ceil_div(p_.weight_rows, kRunRows); }

  // Tiles go through one band of rows after another. Spans are read past L1, which may hold an
  // earlier layer's.
  template <typename Visit>
  __device__ void for_each_tile(Visit visit) const {
    const Span* spans = p_.stack.spans;
    if (spans != nullptr && !p_.stack.spans_are_settled) wait_for_previous_kernel();
    const int count = load_past_l1(p_.rows);
    const int down = spans != nullptr ? count : ceil_div(count, kTokens);
    const int across = ceil_div(runs(), p_.tile_runs);
    const int band = spans != nullptr ? 1 : max(kBandRows / kTokens, 1);
    for (int index = blockIdx.x; index < down * across; index += gridDim.x) {
      const auto [edge, over, along] = place_in_strips(index, down, across, band);
      Tile tile{over * kTokens, count, along * p_.tile_runs, 0};
      if (spans != nullptr) {
        const int4 span = load_past_l1(reinterpret_cast<const int4*>(spans + over));
        tile = {span.y, span.z, tile.run, span.x * runs()};
      }
      visit(tile);
    }
  }

  // The ring has the stages' x, then their runs, and then the sums that are handed on.
  __device__ uint32_t x_at(int stage) const { return ring_ + stage * shape().x_bytes(); }
  // A lone row is copied alone. wgmma reads on into the next chunks, and those results are dropped.
  __device__ int chunk_bytes() const {
    return (kTokens == 8 ? p_.x_rows : kTokens) * kGemmChunkBytes;
  }
  __device__ uint32_t slot_at(int stage, int warpgroup) const {
    return x_at(p_.stages) + (stage * p_.tile_runs + warpgroup) * p_.slot_bytes;
  }

  // Weights never change, so they fill the ring while the kernel ahead still runs. A tile that
  // ends past the last run repeats it.
  __device__ void load_weights() const {
    const uint64_t policy = l2_policy(p_.stream_weights);
    RingCursor ring;
    bool paces = p_.handover.pace_ns > 0;
    uint32_t due = nanoseconds();
    for_each_tile([&](Tile tile) {
      const std::byte* from = p_.runs + int64_t{tile.first_run + tile.run} * p_.run_bytes;
      const int last_run = runs() - 1 - tile.run;
#pragma unroll 1
      for (int chunk = 0; chunk < p_.chunks; chunk += kChunks, ring.advance(p_.stages)) {
        while (paces && static_cast<int>(nanoseconds() - due) < 0)
          paces = !x_exists().is_complete(0);
        due += p_.handover.pace_ns;
        const int bytes = p_.slot_bytes - (kChunks == 1 ? chunk % 2 * p_.scale_bytes : 0);
        empty_[ring.stage].wait(ring.lap ^ 1);
        full_[ring.stage].arrive_expecting(p_.tile_runs * bytes);
#pragma unroll
        for (int i = 0; i < kMostRuns; ++i) {
          if (i > 0 && i >= p_.tile_runs) break;
          copy_bulk(slot_at(ring.stage, i), from + min(i, last_run) * p_.run_bytes, bytes,
                    full_[ring.stage], policy);
        }
        from += bytes;
      }
      look_ahead();
    });
  }

  __device__ void load_x() const {
    const uint64_t policy = l2_policy(false);
    RingCursor ring;
    bool waited = false;
    for_each_tile([&](Tile tile) {
      if (!waited) {
        if (!p_.x_is_ready) wait_for_previous_kernel();
        x_exists().arrive();
        waited = true;
      }
#pragma unroll 1
      for (int chunk = 0; chunk < p_.chunks; chunk += kChunks, ring.advance(p_.stages)) {
        if (chunk + kChunks * p_.handover.lead_steps >= p_.chunks) let_next_kernel_start();
        empty_[ring.stage].wait(ring.lap ^ 1);
        full_[ring.stage].arrive_expecting(kChunks * chunk_bytes());
        copy_box(x_at(ring.stage), p_.x, {0, tile.row, chunk}, full_[ring.stage], policy, 1);
      }
    });
    let_next_kernel_start();
    if (blockIdx.x == 0) wait_for_previous_kernel();
  }

  __device__ void consume(int warp) const {
    RingCursor ring;
    bool is_first = true;
    int turn = 0;
    for_each_tile([&](Tile tile) {
      uint32_t words[kTokens / 2] = {};
      bool has_sums = true;
      if constexpr (kTurns > 1) {
        has_sums = sum_in_turns(words, ring, turn, warp / 4, is_first);
      } else {
        sum_chain(words, ring, warp / 4);
      }
      if (is_first && warp == 0 && elect_one()) has_summed().arrive();
      is_first = false;

      const int weight_row = tile.run * kRunRows + 16 * (kTurns > 1 ? warp % 4 : warp);
      const TransposedFinish<T, kTokens> finish(p_, tile.row, tile.end_row, weight_row,
                                                tile.first_run * kRunRows + weight_row);
      if (!has_sums || !finish.has_work()) return;
      if (kInt8 || p_.changes != nullptr) wait_for_previous_kernel();
      float sums[kTokens / 2];
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) {
        sums[i] =
            kInt8 ? static_cast<float>(static_cast<int>(words[i])) : __uint_as_float(words[i]);
      }
      if constexpr (kInt8) {
        __builtin_assume(p_.row_scales != nullptr);
        finish.scale(int8_scales(p_, tile.first_run * kRunRows + weight_row), p_.row_scales, sums);
      }
      finish(sums);
    });
  }

  __device__ void start_chunk(uint32_t (&sums)[kTokens / 2], ChunkOperand& a, uint64_t x,
                              int chunk) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      add_to_words<typename Weights::Operand>(sums, a + 4 * i,
                                              offset_by(x, chunk * chunk_bytes() + 32 * i));
    }
  }

  // While one chunk's products run, the next is unfolded. ptxas allows that only if the wait for
  // the chunk before directly follows the commit.
  __device__ void sum_chain(uint32_t (&sums)[kTokens / 2], RingCursor& ring, int warpgroup) const {
    constexpr int kUnrolled = kChunks == 4 ? 4 : 2;
    Weights weights(p_);
    ChunkOperand operands[2];
    const uint32_t slots = warp_uniform(slot_at(0, warpgroup));
    const int slots_apart = warp_uniform(p_.tile_runs * p_.slot_bytes);
    int previous = 0;
    full_[ring.stage].wait(ring.lap);
    weights.fetch(slots + ring.stage * slots_apart, 0);
    pin(sums);
#pragma unroll 1
    for (int first = 0; first < p_.chunks; first += kUnrolled) {
#pragma unroll
      for (int i = 0; i < kUnrolled; ++i) {
        const int stage = ring.stage;
        weights.hold(i);
        if ((i + 1) % kChunks == 0) {
          ring.advance(p_.stages);
          // After the last chunk it fetches whatever is there, and drops it.
          if (first + i + 1 < p_.chunks) full_[ring.stage].wait(ring.lap);
        }
        weights.fetch(slots + ring.stage * slots_apart, (i + 1) % kUnrolled);
        weights.unfold(i, operands[i % 2]);
        pin(operands[i % 2]);
        begin_products();
        start_chunk(sums, operands[i % 2], describe(x_at(stage)), i % kChunks);
        commit_products();
        wait_for_products<1>();
        if (i % kChunks != 0) continue;
        if (first + i > 0) release(previous);
        previous = stage;
      }
    }
    wait_for_products<0>();
    pin(sums);
    release(previous);
  }

  // A warpgroup unfolds a whole stage before its turn comes. Returns whether it had the last.
  __device__ bool sum_in_turns(uint32_t (&sums)[kTokens / 2], RingCursor& ring, int& turn,
                               int warpgroup, bool is_first_tile) const {
    Weights weights(p_);
    auto* handed = &in_shared<uint4>(slot_at(p_.stages, 0)) + threadIdx.x % 128;
    bool is_own = false;
#pragma unroll 1
    for (int first = 0; first < p_.chunks; first += kChunks, ring.advance(p_.stages)) {
      is_own = turn == warpgroup;
      turn = turn + 1 == kTurns ? 0 : turn + 1;
      if (!is_own) continue;
      ChunkOperand operands[kChunks];
      full_[ring.stage].wait(ring.lap);
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        weights.fetch(slot_at(ring.stage, 0), i);
        weights.hold(i);
        weights.unfold(i, operands[i]);
        pin(operands[i]);
      }
      const uint64_t x = describe(x_at(ring.stage));

      if (first > 0 || !is_first_tile) take_turn(warpgroup);
#pragma unroll
      for (int i = 0; i < kTokens / 2; i += 4) {
        const uint4 four = first > 0 ? handed[32 * i] : uint4{};
        sums[i] = four.x, sums[i + 1] = four.y, sums[i + 2] = four.z, sums[i + 3] = four.w;
      }
      pin(sums);
      begin_products();
#pragma unroll
      for (int i = 0; i < kChunks; ++i) start_chunk(sums, operands[i], x, i);
      commit_products();
      wait_for_products<0>();
      pin(sums);
#pragma unroll
      for (int i = 0; i < kTokens / 2; i += 4) {
        handed[32 * i] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
      }
      give_turn_to(turn);
      release(ring.stage);
    }
    return is_own;
  }

  __device__ void release(int stage) const {
    if (elect_one()) empty_[stage].arrive();
  }

  const IntegerGemmParams& p_;
  Barrier full_;
  Barrier empty_;
  uint32_t ring_;
};

#define WL_INTEGER_GEMM(T, bits, runs, tokens, chunks, turns)                                    \
  extern "C" __global__ __launch_bounds__(                                                       \
      (IntegerTile{runs, tokens, chunks, turns}.threads(runs)),                                  \
      1) void gemm_int##bits##_##runs##_##tokens##_##T(const __grid_constant__ IntegerGemmParams \
                                                           params) {                             \
    IntegerGemm<T, bits == 8, runs, tokens, chunks, turns>::run(params);                         \
  }
#define WL_INT4(...) \
  WL_INTEGER_GEMM(float16, 4, __VA_ARGS__) WL_INTEGER_GEMM(bfloat16, 4, __VA_ARGS__)
#define WL_INT8(...) \
  WL_INTEGER_GEMM(float16, 8, __VA_ARGS__) WL_INTEGER_GEMM(bfloat16, 8, __VA_ARGS__)
WARPLOOM_INT4_TILES(WL_INT4)
WARPLOOM_INT8_TILES(WL_INT8)

}  // namespace warploom::cuda

// The product of gemm.h, up to its sums. The files gemm*.cu compile it.
#pragma once

#include "cuda/kernels/hopper/gemm_finish.cuh"
#include "cuda/kernels/hopper/gemm_links.cuh"
#include "cuda/kernels/hopper/mxfp4.cuh"

namespace warploom::cuda {

template <typename T, Scaling kScaling, int kWarpgroups, int kCols, int kChunks, Stack kStack,
          bool kLinked>
class Gemm {
 public:
  __device__ static void run(const GemmParams& params) {
    __shared__ uint64_t barriers[(kUnfolds ? 3 : 2) * kGemmMaxStages + 1];
    extern __shared__ __align__(1024) char ring[];
    Gemm(params, Barrier::first_of(barriers), warp_uniform(shared_address(ring))).run();
  }

 private:
  __device__ static constexpr GemmTile shape() {
    return {kScaling, kWarpgroups, kCols, kChunks, kStack, kLinked};
  }
  static constexpr bool kExperts = kStack != Stack::kOne;
  static constexpr bool kUnfolds = kStack == Stack::kMxExperts;
  static constexpr bool kMayAdapt = !kExperts && !kLinked;
  static constexpr bool kByBlocks = kScaling == Scaling::kBlocks;
  static constexpr int kRows = 64 * kWarpgroups;
  static constexpr int kWeightChunkBytes = kCols * kGemmChunkBytes;
  // For tiles that trade them.
  static constexpr int kProducerRegisters = !kLinked ? 40 : kUnfolds ? 64 : 56;
  static constexpr int kConsumerRegisters = (kUnfolds           ? 168
                                             : kWarpgroups == 1 ? 216
                                                                : 232) -
                                            (kLinked ? 8 : 0);
  using Links = BlockLinks<kExperts, 4 * kWarpgroups>;

  struct Tile {
    int row;
    int end_row;
    int weight_row;
    int stack_row;  // Among the weight rows of all experts.
    bool is_rehearsal;
    int band = 0;  // Of the transfer.
  };

  // An FP8 chain may be cut again at a step of zeros, so every tile takes as many of them.
  __device__ Gemm(const GemmParams& params, Barrier barriers, uint32_t ring)
      : p_(params),
        full_(barriers),
        empty_(barriers[kGemmMaxStages]),
        ring_(ring),
        described_ring_(warp_uniform(describe(ring))),
        rows_(kExperts ? 1 : *params.rows),
        cluster_(params.x_sharers * params.weight_sharers),
        scales_(warp_uniform(x_at(params.stages))),
        steps_(ceil_div(round_up(params.chunks, kScaling == Scaling::kRows ? kGemmMaxChunks : 1),
                        kChunks)) {}

  __device__ void run() {
    const int warp = warp_index();
    const int lane = threadIdx.x % 32;
    if (warp == 4 * kWarpgroups && lane < p_.stages) {
      full_[lane].init(kUnfolds ? 1 + 128 : 1);
      if (kUnfolds) landed(lane).init(1);
      empty_[lane].init(4 * kWarpgroups * cluster_);
      Barrier::publish();
    }
    if (warp == 0 && elect_one()) {
      x_exists().init(1);
      if (!kUnfolds) prefetch_map(p_.weight);
      prefetch_map(p_.x);
      if (kByBlocks) prefetch_map(p_.x_scales);
    }
    if (kLinked && warp == 1) Links::prepare();
    if constexpr (kLinked && kExperts) links().fetch_first_rows(first_wave_rows());
    __syncthreads();
    if (cluster_ > 1) sync_cluster();

    if (warp >= shape().producer_warp()) {
      if constexpr (shape().trades_registers()) shrink_registers<kProducerRegisters>();
      if (warp == shape().producer_warp() && elect_one()) produce();
      if constexpr (kLinked) serve_links(warp - shape().producer_warp());
    } else if (kUnfolds && warp >= 4 * kWarpgroups) {
      if constexpr (kUnfolds) unfold();
    } else {
      if constexpr (shape().trades_registers()) grow_registers<kConsumerRegisters>();
      consume();
    }
  }

  __device__ Links links() const { return Links(p_.transfer); }

  // In each column, with experts.
  __device__ int tiles_down() const { return kExperts ? clusters_down() * p_.weight_sharers : 0; }

  // About how many routed rows the blocks' first tiles cover.
  __device__ int first_wave_rows() const {
    return ceil_div<int>(gridDim.x, ceil_div(p_.weight_rows, kCols)) * kRows;
  }

  // `role` counts warps from the producer's.
  __device__ void serve_links(int role) const {
    if (role > 1)
      links().template courier<shape().trades_registers() ? (kExperts ? 4 : 7) : 32>(tiles_down());
    if (role != 1) return;
    links().herald([&](auto visit) {
      for_each_tile(false, [&](Tile tile) {
        const int leg = tile.band * ceil_div(p_.weight_rows, kCols) + tile.weight_row / kCols;
        visit(tile.weight_row < p_.weight_rows ? leg : -1);
      });
    });
  }

  // Then x existed before this kernel began, and only the end of a tile waits for the one ahead.
  __device__ bool adapts() const { return kMayAdapt && p_.changes != nullptr; }

  // The kernel ahead has finished.
  __device__ Barrier x_exists() const { return full_[2 * kGemmMaxStages]; }

  // The stage's MXFP4 has arrived, and has yet to be unfolded.
  __device__ Barrier landed(int stage) const { return x_exists()[1 + stage]; }

  // `blocks` is 1 or 2, which spares a division.
  __device__ static int rank_among(int blocks) { return blockIdx.x & (blocks - 1); }
  __device__ static int among(int count, int blocks) {
    return (count + blocks - 1) >> (blocks - 1);
  }

  // How many clusters cover the rows. Spans are read past L1, which may hold an earlier layer's.
  __device__ int clusters_down() const {
    if constexpr (!kExperts) return among(ceil_div(rows_, kRows), p_.weight_sharers);
    if (!p_.stack.spans_are_settled) wait_for_previous_kernel();
    return load_past_l1(p_.rows);
  }

  __device__ Tile tile_at(int down, int across, bool is_rehearsal) const {
    const int weight_row = (across * p_.x_sharers + rank_among(p_.x_sharers)) * kCols;
    const int rank = rank_among(p_.weight_sharers);
    if constexpr (kExperts) {
      const auto [expert, first_row, end_row, unused] =
          load_past_l1(reinterpret_cast<const int4*>(p_.stack.spans + down));
      return {first_row + rank * kRows, end_row, weight_row,
              expert * p_.stack.expert_rows + weight_row, is_rehearsal};
    }
    return {(down * p_.weight_sharers + rank) * kRows, rows_, weight_row, weight_row, is_rehearsal};
  }

  // A cluster's blocks always have the same number of tiles; some may lie past the edge.
  template <typename Visit>
  __device__ void for_each_tile(bool rehearses, Visit visit) const {
    const int rank = rank_among(cluster_);
    const int down = clusters_down();
    const int across = among(ceil_div(p_.weight_rows, kCols), p_.x_sharers);
    const int band = among(kBandRows / kRows, p_.weight_sharers);
    const int turn = kLinked && !kExperts ? p_.transfer.turn(rows_) : 0;
    const bool by_slabs = kLinked && kExperts && !links().gathers();
    // Tiles go through one strip after another: bands of rows, or else slabs of columns.
    const int strip = by_slabs ? ceil_div(across, kScatterSlabs) : band;
    const int breadth = by_slabs ? across : down, length = by_slabs ? down : across;
    for (int index = among(blockIdx.x - rank, cluster_); index < down * across;
         index += rehearses ? 0 : among(gridDim.x, cluster_), rehearses = false) {
      auto [edge, over, along] = place_in_strips(index, breadth, length, strip);
      over += turn;
      if (kLinked && over >= breadth) over -= breadth;
      Tile tile = tile_at(by_slabs ? along : over, by_slabs ? over : along, rehearses);
      tile.band = !kExperts ? edge / band : by_slabs ? 0 : (tile.end_row - 1) / kBandRows;
      visit(tile);
    }
  }

  __device__ int x_rows() const { return kWarpgroups == 1 ? p_.x_rows : kRows; }

  // A stage holds its chunks of x, then its chunks of weights.
  __device__ uint32_t x_at(int stage) const {
    return ring_ + stage * shape().operand_bytes(x_rows());
  }
  __device__ uint32_t weights_at(int stage) const {
    return x_at(stage) + kChunks * x_rows() * kGemmChunkBytes;
  }
  __device__ uint32_t run_scales_at(int stage) const {
    return scales_ + stage * shape().scale_bytes(x_rows());
  }
  __device__ uint32_t mx_at(int stage, int run, int chunk) const {
    return run_scales_at(stage) + (run * kChunks + chunk) * sizeof(MxTile);
  }
  __device__ uint32_t x_scales_at(int stage) const { return run_scales_at(stage) + 128; }

  // This block's slice of one operand, which it loads for all who share it.
  struct Slice {
    const CUtensorMap& map;
    int sharers;
    int first_row;
    int first_chunk;
    int offset;
    uint64_t policy;

    __device__ Slice(const CUtensorMap& operand, int rows, int blocks, bool read_once)
        : map(operand),
          sharers(blocks),
          first_row(kChunks == 1 ? rank_among(blocks) * rows / 2 : 0),
          first_chunk(rank_among(blocks) * kChunks / 2),
          offset((first_chunk * rows + first_row) * kGemmChunkBytes),
          policy(l2_policy(read_once)) {}

    __device__ void load(uint32_t to, int row, int chunk, Barrier full) const {
      copy_box(to + offset, map, {0, row + first_row, chunk + first_chunk}, full, policy, sharers);
    }
  };

  // A tile that ends past the last expert repeats its last run.
  __device__ void load_mx(Tile tile, int step, int stage, uint64_t policy) const {
    landed(stage).arrive_expecting(shape().weight_bytes());
#pragma unroll
    for (int run = 0; run < kCols / kMxRunRows; ++run) {
      const int64_t from = min(tile.stack_row / kMxRunRows + run, p_.stack.mx_runs - 1);
      copy_bulk(mx_at(stage, run, 0),
                p_.stack.mx + from * round_up(p_.chunks, kMxChunkMultiple) + step * kChunks,
                kChunks * sizeof(MxTile), landed(stage), policy);
    }
  }

  __device__ void unfold() const {
    constexpr int kTiles = kCols / kMxRunRows * kChunks;
    RingCursor ring;
    for_each_tile(false, [&](Tile) {
#pragma unroll 1
      for (int step = 0; step < steps_; ++step, ring.advance(p_.stages)) {
        landed(ring.stage).wait(ring.lap);
        MxBlock<T> blocks[kTiles];
#pragma unroll
        for (int i = 0; i < kTiles; ++i) blocks[i] = MxBlock<T>(mx_at(ring.stage, 0, i));
#pragma unroll
        for (int i = 0; i < kTiles; ++i) {
          blocks[i].unfold(weights_at(ring.stage) + i % kChunks * kWeightChunkBytes +
                           i / kChunks * kMxRunRows * kGemmChunkBytes);
        }
        publish_shared();
        full_[ring.stage].arrive();
      }
    });
  }

  __device__ void produce() const {
    const Slice x(p_.x, x_rows(), p_.x_sharers, false);
    const Slice weights(p_.weight, kCols, p_.weight_sharers, p_.stream_weights);
    const bool has_run_scales = kByBlocks && p_.has_run_scales;
    const int bytes = shape().operand_bytes(x_rows()) + (kByBlocks ? 4 * kChunks * x_rows() : 0) +
                      (has_run_scales ? kChunks * shape().runs() * sizeof(RunScales) : 0);
    const auto load_weights = [&](Tile tile, int step, int stage) {
      full_[stage].arrive_expecting(kUnfolds ? bytes - kChunks * kWeightChunkBytes : bytes);
      if constexpr (kUnfolds) return load_mx(tile, step, stage, weights.policy);
      weights.load(weights_at(stage), tile.stack_row, step * kChunks, full_[stage]);
      if (!has_run_scales) return;
      const int first = tile.stack_row / kScaleRunRows * kRunScalesFloats;
      copy_box(run_scales_at(stage), p_.run_scales, {first, 0, step * kChunks}, full_[stage],
               x.policy, 1);
    };
    int first_x_chunk = 0;
    int open_legs = 0;
    const auto load_x = [&](Tile tile, int step, int stage) {
      if constexpr (kLinked) {
        links().await_x(tile.band, step * kChunks * kGemmChunkBytes, open_legs);
      }
      x.load(x_at(stage), tile.row, first_x_chunk + step * kChunks, full_[stage]);
      if (!kByBlocks) return;
      copy_box(x_scales_at(stage), p_.x_scales, {tile.row, 0, step * kChunks}, full_[stage],
               x.policy, 1);
    };

    RingCursor ring;
    bool waited = false;
    for_each_tile(false, [&](Tile tile) {
      if (kScaling == Scaling::kNone && !kExperts && p_.head_rows != 0) {
        first_x_chunk = tile.weight_row / p_.head_rows * p_.head_chunks;
      }
      int step = 0;
      if (!waited && !adapts()) {
        // Weights never change, so they fill the ring while the kernel ahead still runs.
        int early = 0;
#pragma unroll 1
        for (uint32_t due = nanoseconds(); early < min(p_.stages, steps_);) {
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
      for (; step < steps_; ++step, ring.advance(p_.stages)) {
        if (step + p_.handover.lead_steps >= steps_) let_next_kernel_start();
        empty_[ring.stage].wait(ring.lap ^ 1);
        load_weights(tile, step, ring.stage);
        load_x(tile, step, ring.stage);
      }
    });
    let_next_kernel_start();
    if (!waited && blockIdx.x == 0) wait_for_previous_kernel();
    // Other blocks arrive on this one's barriers, so it must outlive their last arrivals.
#pragma unroll 1
    for (int i = 0; cluster_ > 1 && i < p_.stages; ++i, ring.advance(p_.stages)) {
      empty_[ring.stage].wait(ring.lap ^ 1);
    }
  }

  __device__ void release(int stage) const {
    const int lane = threadIdx.x % 32;
    empty_.in_block(lane % 2)[stage].arrive_in_cluster(lane < cluster_);
  }

  // x arrives after the producer has waited for the kernel ahead, but row scales need a wait of
  // their own. Meanwhile the first warp rehearses, and the last tells the producer when to hurry.
  __device__ void consume() const {
    const int warp = warp_index();
    const uint32_t scales = run_scales_at(p_.stages) + warp * shape().warp_bytes();
    RingCursor ring;
    if (warp == 4 * kWarpgroups - 1 && rows_ > 0 && !adapts()) {
      wait_for_previous_kernel();
      if (elect_one()) x_exists().arrive();
    }
    // The copy engine's stores are given the time of the next tile's sums to arrive.
    bool has_stored = false;
    const auto note_stored_tile = [&] {
      if (!kLinked || !has_stored) return;
      if constexpr (shape().stages_results()) wait_for_stored_boxes();
      links().note_stored_tile(warp);
    };
    for_each_tile(kWarpgroups == 1 && p_.handover.rehearses && warp == 0, [&](Tile tile) {
      if (kScaling == Scaling::kRows && !tile.is_rehearsal && !adapts()) wait_for_previous_kernel();
      const Finish<T, kScaling, kCols, kExperts, shape().stages_results(), kMayAdapt> finish(
          p_, tile.is_rehearsal ? 0 : tile.end_row, tile.row + 16 * warp, tile.weight_row,
          tile.stack_row, scales);
      float sums[kCols / 2];
      if (tile.is_rehearsal) {
#pragma unroll
        for (float& sum : sums) sum = 0;
      } else if constexpr (kByBlocks) {
        sum_blocks(sums, ring, warp);
      } else {
        sum_chain(sums, ring, warp);
      }
      if constexpr (shape().stages_results()) note_stored_tile();
      if (adapts() && !tile.is_rehearsal) wait_for_previous_kernel();
      if (finish.has_work() || tile.is_rehearsal) finish(sums);
      has_stored = true;
      if constexpr (!shape().stages_results()) note_stored_tile();
    });
    if constexpr (shape().stages_results()) note_stored_tile();
    if constexpr (shape().stages_results()) wait_for_boxes();
    if constexpr (kLinked) links().end_products(tiles_down());
  }

  // Starts one chunk's products with the weight rows from `first_col`.
  template <int kCount>
  __device__ void start_chunk(float (&sums)[kCount], uint64_t x, uint64_t weights, int chunk,
                              int first_col, bool add) const {
#pragma unroll
    for (int byte = 0; byte < kGemmChunkBytes; byte += 32) {
      multiply<T>(
          sums, offset_by(x, chunk * x_rows() * kGemmChunkBytes + byte),
          offset_by(weights, chunk * kWeightChunkBytes + first_col * kGemmChunkBytes + byte),
          add || byte > 0);
    }
  }

  // One multiply and add from the stage's number, as the first product waits for it.
  __device__ uint64_t describe_in(int stage, uint32_t offset) const {
    const uint32_t low =
        described_ring_ + offset / 16 + stage * (shape().operand_bytes(x_rows()) / 16);
    return describe(0) >> 32 << 32 | low;
  }
  __device__ uint64_t describe_x(int stage, int warp) const {
    return describe_in(stage, (kWarpgroups == 1 ? 0 : warp >> 2) * 64 * kGemmChunkBytes);
  }
  __device__ uint64_t describe_weights(int stage) const {
    return describe_in(stage, kChunks * x_rows() * kGemmChunkBytes);
  }

  __device__ void sum_chain(float (&sums)[kCols / 2], RingCursor& ring, int warp) const {
    int previous = 0;
    for (int step = 0; step < steps_; ++step, ring.advance(p_.stages)) {
      const uint64_t x = describe_x(ring.stage, warp);
      const uint64_t weights = describe_weights(ring.stage);
      full_[ring.stage].wait(ring.lap);
      begin_products();
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        start_chunk(sums, x, weights, chunk, 0, step + chunk > 0);
      }
      commit_products();
      wait_for_products<1>();
      if (step > 0) release(previous);
      previous = ring.stage;
    }
    wait_for_products<0>();
    pin(sums);
    release(previous);
  }

  // A wide tile has registers for half of its columns at a time, and a narrow one for all of a
  // stage's chunks. That much is a piece.
  static constexpr int kPiece = kCols > 128 ? kCols / 2 : kCols;
  static constexpr int kPieceRuns =
      ceil_div(kPiece + (kCols - kPiece) % kScaleRunRows, kScaleRunRows);

  struct PieceScales {
    float of_x[kChunks][2];
    float2 of_weights[kChunks][kPieceRuns];
  };

  // `own_row` is the offset of this thread's upper row.
  __device__ PieceScales load_scales(int stage, int first_col, int own_row) const {
    PieceScales scales;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const uint32_t upper = x_scales_at(stage) + 4 * chunk * x_rows() + own_row;
      scales.of_x[chunk][0] = in_shared<float>(upper);
      scales.of_x[chunk][1] = in_shared<float>(upper + 4 * 8);
#pragma unroll
      for (int run = 0; run < kPieceRuns; ++run) {
        const int index = chunk * shape().runs() + first_col / kScaleRunRows + run;
        scales.of_weights[chunk][run] =
            shape().fits_runs() && p_.has_run_scales
                ? in_shared<float2>(run_scales_at(stage) + index * sizeof(RunScales))
                : float2{1, 1};
      }
    }
    return scales;
  }

  // A warpgroup scales one piece while the other's products run. Whatever else a piece needs is
  // fetched during the products of the piece before, or it would leave the tensor cores idle.
  __device__ void sum_blocks(float (&sums)[kCols / 2], RingCursor& ring, int warp) const {
    float chunk_sums[kChunks][kPiece / 2];
#pragma unroll
    for (float& sum : sums) sum = 0;
    // A warp whose rows were not loaded reads the scales of the last warp that has some.
    const int own_row = opaque(4 * (16 * min(warp, (x_rows() - 1) / 16) + threadIdx.x % 32 / 4));
    full_[ring.stage].wait(ring.lap);
    PieceScales next = load_scales(ring.stage, 0, own_row);
    for (int left = steps_ - 1; left >= 0; --left) {
      const int stage = ring.stage;
      const uint64_t x = describe_x(stage, warp);
      const uint64_t weights = describe_weights(stage);
      ring.advance(p_.stages);
#pragma unroll
      for (int first_col = 0; first_col < kCols; first_col += kPiece) {
#pragma unroll
        for (auto& piece : chunk_sums) pin(piece);
        begin_products();
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk) {
          start_chunk(chunk_sums[chunk], x, weights, chunk, first_col, false);
        }
        commit_products();

        float scales[kChunks][kPieceRuns][2][2];  // [group's parity][half]
#pragma unroll
        for (int i = 0; i < kChunks * kPieceRuns * 2; ++i) {
          const int chunk = i / 2 / kPieceRuns, run = i / 2 % kPieceRuns, half = i % 2;
          scales[chunk][run][0][half] = next.of_x[chunk][half] * next.of_weights[chunk][run].x;
          scales[chunk][run][1][half] = next.of_x[chunk][half] * next.of_weights[chunk][run].y;
        }
        const bool ends_stage = first_col + kPiece == kCols;
        if (!ends_stage) {
          next = load_scales(stage, first_col + kPiece, own_row);
        } else if (left > 0) {
          full_[ring.stage].wait(ring.lap);
          next = load_scales(ring.stage, 0, own_row);
        }
        wait_for_products<0>();
        if (ends_stage) {
          __syncwarp();  // Every lane has its scales.
          release(stage);
        }
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk) {
          pin(chunk_sums[chunk]);
#pragma unroll
          for (int i = 0; i < kPiece / 2; ++i) {
            const int group = first_col % kScaleRunRows / 8 + i / 4;
            float& sum = sums[first_col / 2 + i];
            sum = fmaf(chunk_sums[chunk][i],
                       scales[chunk][8 * group / kScaleRunRows][group % 2][i / 2 % 2], sum);
          }
        }
      }
    }
  }

  const GemmParams& p_;
  Barrier full_;
  Barrier empty_;
  uint32_t ring_;
  uint32_t described_ring_;  // The low word of its description.
  int rows_;                 // With experts, only not 0.
  int cluster_;
  uint32_t scales_;
  int steps_;
};

#define WL_GEMM_KERNEL(name, T, scaling, warpgroups, cols, chunks, ...)                           \
  extern "C" __global__ __launch_bounds__(                                                        \
      (GemmTile{scaling, warpgroups, cols, chunks, __VA_ARGS__}.threads()),                       \
      (GemmTile{scaling, warpgroups, cols, chunks, __VA_ARGS__}.resident_blocks())) void          \
      gemm_##warpgroups##_##cols##_##chunks##_##name(const __grid_constant__ GemmParams params) { \
    Gemm<T, scaling, warpgroups, cols, chunks, __VA_ARGS__>::run(params);                         \
  }
#define WL_GEMM(...) WL_GEMM_KERNEL(__VA_ARGS__, false)

}  // namespace warploom::cuda

// The part of the chunked form that goes from chunk to chunk; see delta_chunks.cuh.
#include "cuda/kernels/delta_chunks.cuh"

// A ScanFeed brings a sequence's records, a chunk at a time. 0 * NaN is NaN, so it leaves zeros
// after a short chunk. The whole block calls each method, and meets before `release`.
#ifdef WARPLOOM_HOPPER
#include "cuda/kernels/hopper/scan_feed.cuh"
#else
#include "cuda/kernels/portable/scan_feed.cuh"
#endif

namespace warploom::cuda {
namespace {

static_assert(kDeltaScanBlocks * kDeltaScanThreads / 32 * 16 == kDeltaDim);

// 16 x 16 sums as an operand: A, or after `as_b`, B.
struct Operand {
  uint32_t pairs[4];

  __device__ static Operand of(const float (&left)[4], const float (&right)[4]) {
    return {pack_finite(left[0], left[1]), pack_finite(left[2], left[3]),
            pack_finite(right[0], right[1]), pack_finite(right[2], right[3])};
  }

  __device__ Operand as_b() const { return {pairs[0], pairs[2], pairs[1], pairs[3]}; }
};

// Takes a slice through one chunk. R and D are transposed like S, so sums become operands without
// leaving their lanes. `out` is the slice's place in the chunk's first row.
__device__ void advance(StateSlice& state, const ScanFeed::Stage& stage, int slice, int rows,
                        uint16_t* out, int out_stride) {
  const int lane = lane_index();
  constexpr int kRecordBytes = sizeof stage.values[0];
  constexpr int kSlices = sizeof stage.values[0].v / 32;  // That the stage has.
  const Tiles queries{shared_address(stage.keys[0].q)};
  const Tiles keys{shared_address(stage.keys[0].k)};
  const Tiles solution{shared_address(stage.values[0].solution), kRecordBytes};
  const Tiles scores{shared_address(stage.values[0].scores), kRecordBytes};
  const Tiles values{shared_address(stage.values[0].v), kRecordBytes};
  // Of the chunk's row that is element i of half `half` of a transposed tile.
  const auto record_at = [&](int tile, int half, int i) -> const auto& {
    return stage.values[16 * tile + 8 * half + 2 * (lane % 4) + i % 2];
  };
  uint32_t loaded[4];

  float recalled[kRowTiles][2][4] = {};  // (K S)^T
  float results[kRowTiles][2][4] = {};   // Q S, and then O.
#pragma unroll
  for (int j = 0; j < kKeyTiles; ++j) {
    const Operand before = Operand::of(state.at[2 * j], state.at[2 * j + 1]);
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      keys.load_across(loaded, tile, j);
      add_tile<float16>(recalled[tile][0], recalled[tile][1], before.pairs, loaded);
      queries.load_down(loaded, tile, j);
      add_tile<float16>(results[tile][0], results[tile][1], loaded, before.as_b().pairs);
    }
  }
  state.scale(stage.values[rows - 1].decay_before);

  Operand errors[kRowTiles];
#pragma unroll
  for (int tile = 0; tile < kRowTiles; ++tile) {
    values.load_across<true>(loaded, tile, slice % kSlices);
    float error[2][4];
#pragma unroll
    for (int at = 0; at < 8; ++at) {
      const int half = at / 4, i = at % 4;
      const float2 v = unpack<float16>(loaded[at / 2]);
      error[half][i] = fmaf(-record_at(tile, half, i).decay_before, recalled[tile][half][i],
                            i % 2 == 0 ? v.x : v.y);
      results[tile][half][i] *= stage.values[16 * tile + 8 * (i / 2) + lane / 4].decay_before;
    }
    errors[tile] = Operand::of(error[0], error[1]);
  }

  float updates[kRowTiles][2][4] = {};  // D^T
#pragma unroll
  for (int j = 0; j < kRowTiles; ++j) {
#pragma unroll
    for (int tile = j; tile < kRowTiles; ++tile) {
      solution.load_across(loaded, tile, j);
      add_tile<float16>(updates[tile][0], updates[tile][1], errors[j].pairs, loaded);
    }
  }

#pragma unroll
  for (int j = 0; j < kRowTiles; ++j) {
    const Operand update = Operand::of(updates[j][0], updates[j][1]).as_b();
#pragma unroll
    for (int tile = j; tile < kRowTiles; ++tile) {
      scores.load_down(loaded, tile, j);
      add_tile<float16>(results[tile][0], results[tile][1], loaded, update.pairs);
    }
#pragma unroll
    for (int at = 0; at < 8; ++at) {
      updates[j][at / 4][at % 4] *= record_at(j, at / 4, at % 4).decay_after;
    }
    const Operand lasting = Operand::of(updates[j][0], updates[j][1]);
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      keys.load_down<true>(loaded, j, tile);
      add_tile<float16>(state.at[2 * tile], state.at[2 * tile + 1], lasting.pairs, loaded);
    }
  }

#pragma unroll
  for (int tile = 0; tile < kRowTiles; ++tile) {
    // Lane 4g + t gets row g of quarter t, and quarters go down first.
    const Operand result = Operand::of(results[tile][0], results[tile][1]);
    const uint4 bits =
        transpose_quad({result.pairs[0], result.pairs[1], result.pairs[2], result.pairs[3]});
    const int row = 16 * tile + 8 * (lane % 2) + lane / 4;
    if (row < rows) reinterpret_cast<uint4*>(out + row * out_stride)[lane % 4 / 2] = bits;
  }
}

// One block's slices of one value head.
__device__ void scan_sequence(const DeltaParams& p, int index, int block, ScanFeed& feed) {
  const StepSequence sequence = p.step->recurrent.sequences[index];
  const StateUse use = p.step->recurrent.states[index];
  const int rows = chunked_rows(sequence);
  const ValueHead head(p, block / kDeltaScanBlocks);
  const int slice = block % kDeltaScanBlocks * (kDeltaScanThreads / 32) + warp_index();
  feed.begin(head, sequence.first_row, rows, block % kDeltaScanBlocks);

  // The first three slices' warps also save a part of the window each.
  const InputRun run(head, min(slice, kValue), sequence.first_row,
                     slice <= kValue ? use.from : kNoState);
  StateSlice state;
  state.load(head, use.from, slice);
  state.scale(kDeltaValueScale);
  const auto save = [&](StateId to, int after) {
    if (slice <= kValue) run.save(after, head.window(to, slice));
    state.store(head, to, slice, 1 / kDeltaValueScale);
  };

  for (int row = 0; row < rows; row += kPageTokens) {
    const int count = min(kPageTokens, rows - row);
    advance(state, feed.take(row), slice, count, head.out(sequence.first_row + row) + 16 * slice,
            p.out_stride);
    __syncthreads();
    feed.release(row);
    if (use.snapshot.state != kNoState && use.snapshot.rows == row + count) {
      save(use.snapshot.state, row + count);
    }
  }
  save(use.kept.state, rows);  // If more rows are kept, delta_recur goes on from here.
}

// The blocks take turns over the sequences that have chunks, which may be few among many.
__device__ void scan(const DeltaParams& p) {
  let_next_kernel_start();
  ScanFeed feed;
  const RecurrentStep& step = p.step->recurrent;
  const int sequences = step.sequence_count;
  const int blocks = kDeltaScanBlocks * p.shape.value_heads;  // For each sequence.
  wait_for_previous_kernel();

  int block = blockIdx.x;  // Counted from the next sequence with chunks.
  for (int first = 0; first < sequences; first += 32) {
    const int own = first + lane_index();
    const bool has_chunks = own < sequences && chunked_rows(step.sequences[own]) > 0;
    for (unsigned left = __ballot_sync(kWholeWarp, has_chunks); left != 0; left &= left - 1) {
      for (; block < blocks; block += gridDim.x) {
        scan_sequence(p, first + __ffs(left) - 1, block, feed);
      }
      block -= blocks;
    }
  }
}

}  // namespace

extern "C" __global__ __launch_bounds__(kDeltaScanThreads, 1) void delta_scan(
    const __grid_constant__ DeltaParams params) {
  scan(params);
}

}  // namespace warploom::cuda

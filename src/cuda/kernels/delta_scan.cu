// The part of the chunked form that goes from chunk to chunk; see delta_chunks.cuh.
//
// Hazard: a short chunk leaves stale bytes in its stage, and 0 * NaN is NaN, so they are cleared.
#include "cuda/kernels/delta_chunks.cuh"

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
__device__ void advance(StateSlice& state, const DeltaScanShared::Stage& stage, int slice, int rows,
                        uint16_t* out, int out_stride) {
  const int lane = lane_index();
  const Tiles queries{shared_address(stage.keys[0].q)};
  const Tiles keys{shared_address(stage.keys[0].k)};
  const Tiles solution{shared_address(stage.values[0].solution)};
  const Tiles scores{shared_address(stage.values[0].scores)};
  const Tiles values{shared_address(stage.values[0].v)};
  // Of the chunk's row that is element i of half `half` of a transposed tile.
  const auto record_at = [&](int tile, int half, int i) -> const DeltaValueRecord& {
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
      add_tile(recalled[tile][0], recalled[tile][1], before.pairs, loaded);
      queries.load_down(loaded, tile, j);
      add_tile(results[tile][0], results[tile][1], loaded, before.as_b().pairs);
    }
  }
  state.scale(stage.values[rows - 1].decay_before);

  Operand errors[kRowTiles];
#pragma unroll
  for (int tile = 0; tile < kRowTiles; ++tile) {
    values.load_across<true>(loaded, tile, slice);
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
      add_tile(updates[tile][0], updates[tile][1], errors[j].pairs, loaded);
    }
  }

#pragma unroll
  for (int j = 0; j < kRowTiles; ++j) {
    const Operand update = Operand::of(updates[j][0], updates[j][1]).as_b();
#pragma unroll
    for (int tile = j; tile < kRowTiles; ++tile) {
      scores.load_down(loaded, tile, j);
      add_tile(results[tile][0], results[tile][1], loaded, update.pairs);
    }
#pragma unroll
    for (int at = 0; at < 8; ++at) {
      updates[j][at / 4][at % 4] *= record_at(j, at / 4, at % 4).decay_after;
    }
    const Operand lasting = Operand::of(updates[j][0], updates[j][1]);
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      keys.load_down<true>(loaded, j, tile);
      add_tile(state.at[2 * tile], state.at[2 * tile + 1], lasting.pairs, loaded);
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

__device__ void clear_tail(DeltaScanShared::Stage& stage, int rows) {
  constexpr int kWords = kDeltaRecordBytes / sizeof(uint4);
  for (int i = rows * kWords + threadIdx.x; i < kPageTokens * kWords; i += kDeltaScanThreads) {
    reinterpret_cast<uint4*>(stage.keys)[i] = {};
    reinterpret_cast<uint4*>(stage.values)[i] = {};
  }
  publish_shared();
  __syncthreads();
}

// One block's slices of one value head. Every stage is free before and after, and `ring` is at the
// next to be filled.
__device__ void scan_sequence(const DeltaParams& p, int index, int block, RingCursor& ring) {
  auto& shared = dynamic_shared<DeltaScanShared>();
  const StepSequence sequence = p.step->recurrent.sequences[index];
  const StateUse use = p.step->recurrent.states[index];
  const int rows = chunked_rows(sequence);
  const ValueHead head(p, block / kDeltaScanBlocks);
  const int slice = block % kDeltaScanBlocks * (kDeltaScanThreads / 32) + warp_index();
  const Barrier full = Barrier::first_of(shared.full);

  RingCursor filling = ring;
  const auto fetch = [&](int row) {
    if (row >= rows) return;
    if (threadIdx.x == 0) {
      const int bytes = min(kPageTokens, rows - row) * kDeltaRecordBytes;
      const DeltaScanShared::Stage& stage = shared.stages[filling.stage];
      const Barrier barrier = full[filling.stage];
      barrier.arrive_expecting(2 * bytes);
      copy_bulk(shared_address(stage.keys), key_records(head, sequence.first_row + row), bytes,
                barrier, l2_policy(false));
      copy_bulk(shared_address(stage.values), value_records(head, sequence.first_row + row), bytes,
                barrier, l2_policy(false));
    }
    __syncwarp();
    filling.advance(kDeltaScanStages);
  };
  for (int i = 0; i < kDeltaScanStages; ++i) fetch(i * kPageTokens);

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
    DeltaScanShared::Stage& stage = shared.stages[ring.stage];
    full[ring.stage].wait(ring.lap);
    ring.advance(kDeltaScanStages);
    if (count < kPageTokens) clear_tail(stage, count);
    advance(state, stage, slice, count, head.out(sequence.first_row + row) + 16 * slice,
            p.out_stride);
    __syncthreads();
    fetch(row + kDeltaScanStages * kPageTokens);
    if (use.snapshot.state != kNoState && use.snapshot.rows == row + count) {
      save(use.snapshot.state, row + count);
    }
  }
  save(use.kept.state, rows);  // If more rows are kept, delta_recur goes on from here.
}

// The blocks take turns over the sequences that have chunks, which may be few among many.
__device__ void scan(const DeltaParams& p) {
  let_next_kernel_start();
  if (threadIdx.x == 0) {
    for (uint64_t& full : dynamic_shared<DeltaScanShared>().full) Barrier::at(&full).init(1);
    Barrier::publish();
  }
  __syncthreads();
  const RecurrentStep& step = p.step->recurrent;
  const int sequences = step.sequence_count;
  const int blocks = kDeltaScanBlocks * p.shape.value_heads;  // For each sequence.
  wait_for_previous_kernel();

  RingCursor ring;
  int block = blockIdx.x;  // Counted from the next sequence with chunks.
  for (int first = 0; first < sequences; first += 32) {
    const int own = first + lane_index();
    const bool has_chunks = own < sequences && chunked_rows(step.sequences[own]) > 0;
    for (unsigned left = __ballot_sync(kWholeWarp, has_chunks); left != 0; left &= left - 1) {
      for (; block < blocks; block += gridDim.x) {
        scan_sequence(p, first + __ffs(left) - 1, block, ring);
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

// The parts of the chunked form that take each chunk alone; see delta_chunks.cuh.
#include "cuda/kernels/delta_chunks.cuh"

namespace warploom::cuda {
namespace {

constexpr int kWarpRows = kPageTokens / (kDeltaThreads / 32);
// A stronger decay is as good as this one, and would take the low bits of every later G.
constexpr float kLeastLog2Decay = -32;

static_assert(kDeltaThreads == kMaxDeltaGroup * kPageTokens);

// Steps 1 and 2 for a warp's rows of one part. Beyond the chunk, q and k are zeros.
template <typename T>
__device__ void convolve_rows(const ValueHead& head, int part, const PromptChunk& chunk,
                              DeltaPrepareShared& shared) {
  const RecurrentStep& step = head.p.step->recurrent;
  const int lane = lane_index();
  const int first = warp_index() * kWarpRows;
  const int sequence_row = step.sequences[chunk.sequence].first_row;
  const int earlier = chunk.first_row - sequence_row;
  const InputRun run(head, part, sequence_row,
                     earlier + first == 0 ? step.states[chunk.sequence].from : kNoState);
  const Taps taps(head, part);
  uint2 inputs[kWarpRows + kDeltaTaps - 1];
#pragma unroll
  for (int i = 0; i < kWarpRows + kDeltaTaps - 1; ++i) {
    const int row = first + i - (kDeltaTaps - 1);
    inputs[i] = row < chunk.rows ? run.at(earlier + row) : uint2{};
  }
#pragma unroll
  for (int i = 0; i < kWarpRows; ++i) {
    const int row = first + i;
    float4 x = taps.convolve<T>(inputs + i);
    x = part == kValue ? scaled(x, kDeltaValueScale) : with_unit_length(x);
    const uint2 bits =
        row < chunk.rows ? uint2{pack_finite(x.x, x.y), pack_finite(x.z, x.w)} : uint2{};
    uint2* to = reinterpret_cast<uint2*>(value_records(head, chunk.first_row + row)->v);
    if (part != kValue) {
      reinterpret_cast<uint2*>(&shared.rows[row])[32 * part + lane] = bits;
      to = reinterpret_cast<uint2*>(key_records(head, chunk.first_row + row)) + 32 * part;
    }
    if (row < chunk.rows) to[lane] = bits;
  }
}

// A warp takes 16 rows of Q K^T or of K K^T, up to the diagonal's tile.
__device__ void multiply_keys(DeltaPrepareShared& shared) {
  const int part = warp_index() / kRowTiles;
  const int row_tile = warp_index() % kRowTiles;
  const Tiles keys{shared_address(shared.rows[0].k)};
  const Tiles own{part == kKey ? keys.first : shared_address(shared.rows[0].q)};
  float sums[kRowTiles][2][4] = {};
#pragma unroll
  for (int col_tile = 0; col_tile < kRowTiles; ++col_tile) {
    if (col_tile > row_tile) break;
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      uint32_t a[4], b[4];
      own.load_down(a, row_tile, tile);
      keys.load_across(b, col_tile, tile);
      add_tile<float16>(sums[col_tile][0], sums[col_tile][1], a, b);
    }
  }
  __syncthreads();  // The products take the place of the rows.
#pragma unroll
  for (int i = 0; i < 4 * kRowTiles; ++i) {
    const int row = 16 * row_tile + 8 * (i % 2) + lane_index() / 4;
    const int col = 8 * (i / 2) + 2 * (lane_index() % 4);
    const float* pair = sums[i / 4][i / 2 % 2] + 2 * (i % 2);
    reinterpret_cast<float2&>(shared.products[part][row][col]) = {pair[0], pair[1]};
  }
}

// One column of the solution, by forward substitution, and of the scores.
__device__ void solve_column(const DeltaPrepareShared& shared, int member, int col, int rows,
                             DeltaValueRecord* records) {
  const float* log2_sums = shared.log2_sums[member];
  const float own_sum = log2_sums[col];
  const float own_rate = shared.rates[member][col];
  if (col < rows) {
    records[col].decay_before = fast_exp2(own_sum);
    records[col].decay_after = fast_exp2(log2_sums[rows - 1] - own_sum);
  }
  float inverse[kPageTokens];
#pragma unroll
  for (int row = 0; row < kPageTokens; ++row) {
    if (row >= rows) return;
    float sums[4] = {};
#pragma unroll
    for (int j = 0; j < row; j += 4) {
      const float4 four = reinterpret_cast<const float4&>(shared.products[kKey][row][j]);
      const float products[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (j + i < row) sums[i] = fmaf(products[i], inverse[j + i], sums[i]);
      }
    }
    const float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    inverse[row] = row == col ? 1 : -shared.rates[member][row] * sum;
    const float decay = fast_exp2(log2_sums[row] - own_sum);
    const uint32_t both =
        pack_finite(inverse[row] * own_rate * decay, shared.products[kQuery][row][col] * decay);
    const uint32_t bits = col <= row ? both : 0;
    records[row].solution[col] = static_cast<uint16_t>(bits);
    records[row].scores[col] = static_cast<uint16_t>(bits >> 16);
  }
}

template <typename T>
__device__ void prepare(const DeltaParams& p) {
  auto& shared = dynamic_shared<DeltaPrepareShared>();
  let_next_kernel_start();
  const RecurrentStep& step = p.step->recurrent;
  const int items = step.chunk_count * p.shape.key_heads;
  const int group = p.shape.group();
  const int member = warp_index() / (kPageTokens / 32);
  const int own = threadIdx.x % kPageTokens;  // A row of the gates, and a column of the solution.
  wait_for_previous_kernel();

  for (int item = blockIdx.x; item < items; item += gridDim.x) {
    const PromptChunk chunk = step.chunks[item / p.shape.key_heads];
    if (chunk.rows == 1) continue;
    const int first_head = item % p.shape.key_heads * group;
    const ValueHead head(p, first_head + min(member, group - 1));
    if (member < group) {
      const float2 pair =
          own < chunk.rows ? Gates(head).of_row<T>(head, chunk.first_row + own) : float2{};
      shared.log2_decays[member][own] = fmaxf(pair.x, kLeastLog2Decay);
      shared.rates[member][own] = pair.y;
    }
#pragma unroll 1
    for (int i = 0; i < kValue + group; ++i) {
      convolve_rows<T>(ValueHead(p, first_head + max(i - kValue, 0)), min(i, kValue), chunk,
                       shared);
    }
    __syncthreads();

    multiply_keys(shared);
    if (member < group) {
      float sum = 0;
#pragma unroll
      for (int row = 0; row < kPageTokens; ++row) {
        sum += row <= own ? shared.log2_decays[member][row] : 0;
      }
      shared.log2_sums[member][own] = sum;
    }
    __syncthreads();

    if (member < group) {
      solve_column(shared, member, own, chunk.rows, value_records(head, chunk.first_row));
    }
    __syncthreads();
  }
}

template <typename T>
__device__ void finish(const DeltaParams& p) {
  let_next_kernel_start();
  const RecurrentStep& step = p.step->recurrent;
  const int items = step.chunk_count * p.shape.value_heads;
  const int lane = lane_index();
  const int first = warp_index() * kWarpRows;
  const float4 weight = reinterpret_cast<const float4*>(p.layer.norm_weight)[lane];
  wait_for_previous_kernel();

  for (int item = blockIdx.x; item < items; item += gridDim.x) {
    const PromptChunk chunk = step.chunks[item / p.shape.value_heads];
    if (chunk.rows == 1 || first >= chunk.rows) continue;
    const ValueHead head(p, item % p.shape.value_heads);
    const uint2* gates = head.input(kGate, chunk.first_row + first);
    uint2* out = reinterpret_cast<uint2*>(head.out(chunk.first_row + first)) + lane;
    uint2 results[kWarpRows] = {}, z[kWarpRows] = {};
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i) {
      if (first + i >= chunk.rows) continue;
      results[i] = out[i * (p.out_stride / 4)];
      z[i] = gates[i * (p.input_stride / 4)];
    }
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i) {
      const float4 x = scaled(unpack_four<float16>(results[i]), kQueryScale / kDeltaValueScale);
      const uint2 bits = gated_norm<T>(x, z[i], weight, p.layer.epsilon);
      if (first + i < chunk.rows) out[i * (p.out_stride / 4)] = bits;
    }
  }
}

}  // namespace

#define WL_DELTA_CHUNKS(T)                                                                       \
  extern "C" __global__ __launch_bounds__(                                                       \
      kDeltaThreads,                                                                             \
      kDeltaResidentBlocks) void delta_prepare_##T(const __grid_constant__ DeltaParams params) { \
    prepare<T>(params);                                                                          \
  }                                                                                              \
  extern "C" __global__ __launch_bounds__(kDeltaThreads, kDeltaFinishResidentBlocks) void        \
      delta_finish_##T(const __grid_constant__ DeltaParams params) {                             \
    finish<T>(params);                                                                           \
  }
WL_DELTA_CHUNKS(float16)
WL_DELTA_CHUNKS(bfloat16)

}  // namespace warploom::cuda

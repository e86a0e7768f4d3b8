#include "cuda/kernels/head.cuh"
#include "cuda/kernels/numbers.cuh"

namespace warploom::cuda {
namespace {

constexpr float kColdest = 1e-5F;  // As in SamplingParams.

template <typename T, int kDim>
__device__ void rotate(const RotateParams& p) {
  constexpr int kLanes = kDim / 16;
  using Head = Head<kDim, kLanes>;
  __shared__ __align__(16) float angles[kDim];
  if (threadIdx.x < kDim / 2) {
    const float2 both =
        cos_sin(read<int>(p.positions, blockIdx.x), read<float>(p.frequencies, threadIdx.x));
    angles[threadIdx.x] = both.x;
    angles[kDim / 2 + threadIdx.x] = both.y;
  }
  __syncthreads();

  const HeadTransform transform{.angles = angles};
  const Head own_angles = Head::angles_of(transform, 0);
  const T* in = static_cast<const T*>(p.in) + int64_t{blockIdx.x} * p.in_stride;
  T* out = static_cast<T*>(p.out) + int64_t{blockIdx.x} * p.out_stride;
  for (int head = threadIdx.x / kLanes; head < p.heads; head += kRotateThreads / kLanes) {
    Head::load(in + head * kDim).transformed(transform, own_angles).store(out + head * kDim);
  }
}

}  // namespace

extern "C" __global__ __launch_bounds__(kOpsThreads) void stage(
    const __grid_constant__ StageParams p) {
  const unsigned first = blockIdx.x * kOpsThreads + threadIdx.x;
  if (first == 0 && p.count_to != nullptr) *p.count_to = p.count;
  for (int tensor = 0; tensor < p.tensors; ++tensor) {
    const StagedFloats& floats = p.floats[tensor];
    const unsigned size = floats.lines * floats.line_floats;
    for (unsigned at = first; at < size; at += gridDim.x * kOpsThreads) {
      const int line = at / floats.line_floats, within = at % floats.line_floats;
      const int group = within / floats.group_floats, i = within % floats.group_floats;
      const int64_t offset = line * floats.line_stride + group * floats.group_stride;
      floats.to[at] =
          group < floats.groups ? read<float>(floats.from, i / floats.repeats, offset) : 0;
    }
  }
}

extern "C" __global__ __launch_bounds__(kOpsThreads) void list_spans(
    const __grid_constant__ ListSpansParams p) {
  int listed = 0;
  for (int first_run = 0; first_run < p.runs; first_run += kOpsThreads) {
    const int run = first_run + threadIdx.x;
    const int first_row = min(run, p.runs) * p.run_rows;
    int expert = run;
    int rows = 0;
    if (run < p.runs && p.row_experts.data != nullptr) {
      expert = read<int>(p.row_experts, first_row);
      if (expert >= 0 && expert < p.experts) rows = min(p.run_rows, p.rows - first_row);
    } else if (run < p.runs) {
      rows = min(max(read<int>(p.run_counts, run), 0), p.run_rows);
    }
    const int own = ceil_div(rows, p.span_rows);
    int total;
    Span* span = p.spans + listed + scan_block(own, total) - own;
    __syncthreads();
    listed += total;
    for (int row = 0; row < rows; row += p.span_rows) {
      *span++ = {expert, first_row + row, first_row + min(row + p.span_rows, rows)};
    }
  }
  if (threadIdx.x == 0) *p.counts = {listed, p.rows};
}

extern "C" __global__ __launch_bounds__(kOpsThreads) void list_outputs(
    const __grid_constant__ ListOutputsParams p) {
  const int row = blockIdx.x * kOpsThreads + threadIdx.x;
  if (row == 0) *p.step = {.output_count = p.count, .outputs = p.outputs, .results = p.results};
  if (row >= p.count) return;
  const float temperature = read<float>(p.temperature, row);
  p.outputs[row] = {.row = row,
                    .slot = row,
                    .position = read<int>(p.positions, row),
                    .given = kSampleToken,
                    .params = {.seed = static_cast<uint64_t>(read<int64_t>(p.seeds, row)),
                               .temperature = temperature >= kColdest ? temperature : 0,
                               .top_k = max(read<int>(p.top_k, row), 0),
                               .top_p = fminf(fmaxf(read<float>(p.top_p, row), 0), 1),
                               .min_p = fminf(fmaxf(read<float>(p.min_p, row), 0), 1)}};
}

#define WL_ROTATE(dim, T)                                                          \
  extern "C" __global__ __launch_bounds__(kRotateThreads) void rotate_##dim##_##T( \
      const __grid_constant__ RotateParams params) {                               \
    rotate<T, dim>(params);                                                        \
  }
WL_ROTATE(64, float16)
WL_ROTATE(64, bfloat16)
WL_ROTATE(128, float16)
WL_ROTATE(128, bfloat16)

}  // namespace warploom::cuda

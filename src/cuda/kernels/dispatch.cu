// The `dispatch` and `combine` of experts.h.
#include "cuda/kernels/codes.cuh"
#include "cuda/kernels/experts.h"
#include "cuda/kernels/rows.h"

namespace warploom::cuda {
namespace {

// The sum over the lanes before this one.
__device__ int sum_before(int value) {
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int other = __shfl_up_sync(kWholeWarp, sum, distance);
    if (threadIdx.x % 32 >= distance) sum += other;
  }
  return sum - value;
}

// The experts' rows, as one warp sees them. A lane has a run of neighbouring experts.
class Layout {
 public:
  __device__ explicit Layout(const DispatchParams& params)
      : p_(params),
        first_(threadIdx.x * ceil_div(params.shape.experts, 32)),
        end_(min(first_ + ceil_div(params.shape.experts, 32), params.shape.experts)) {
    int rows = 0;
#pragma unroll 4
    for (int expert = first_; expert < end_; ++expert) {
      rows += round_up(p_.counts[expert], kSpanAlignment);
    }
    first_row_ = sum_before(rows);
    end_row_ = first_row_ + rows;
  }

  // Calls visit(expert, first row, rows) for each of this lane's experts that has rows.
  template <typename Visit>
  __device__ void for_each_expert(Visit visit) const {
    int row = first_row_;
#pragma unroll 1
    for (int expert = first_; expert < end_; ++expert) {
      const int count = p_.counts[expert];
      if (count > 0) visit(expert, row, count);
      row += round_up(count, kSpanAlignment);
    }
  }

  __device__ void list_spans() const {
    int spans = 0, touched = 0;
    for_each_expert([&](int, int, int rows) { spans += ceil_div(rows, p_.span_rows), ++touched; });
    int index = sum_before(spans);
    for_each_expert([&](int expert, int first_row, int rows) {
#pragma unroll 1
      for (int row = first_row; row < first_row + rows; row += p_.span_rows) {
        p_.spans[index++] = {expert, row, min(row + p_.span_rows, first_row + rows)};
      }
    });
    touched = __reduce_add_sync(kWholeWarp, touched);
    if (threadIdx.x != 31) return;
    *p_.span_counts = {index, end_row_};
    add(p_.load->routings, touched > 0);
    add(p_.load->touched, touched);
  }

 private:
  __device__ static void add(int64_t& total, int count) {
    atomicAdd(reinterpret_cast<unsigned long long*>(&total), count);
  }

  const DispatchParams& p_;
  int first_;  // Of this lane's experts.
  int end_;
  int first_row_;
  int end_row_;
};

// The first warp finds the row's places while all load it.
template <typename T>
__device__ void dispatch(const DispatchParams& p) {
  __shared__ int first_rows[kMaxExperts];
  __shared__ int places[kMaxTopK];
  let_next_kernel_start();
  const bool in_use = blockIdx.x < *p.rows;
  if (!in_use && blockIdx.x > 0) return;
  wait_for_previous_kernel();

  const auto col_of = [](int i) -> int { return 8 * (i * blockDim.x + threadIdx.x); };
  const T* in = static_cast<const T*>(p.in) + int64_t{blockIdx.x} * p.stride;
  uint4 bits[kNormVectors] = {};
#pragma unroll
  for (int i = 0; i < kNormVectors; ++i) {
    if (col_of(i) < p.width) bits[i] = *reinterpret_cast<const uint4*>(in + col_of(i));
  }
  if (warp_index() == 0) {
    const bool chooses = in_use && threadIdx.x < p.shape.top_k;
    Choice* choice = p.choices + blockIdx.x * p.shape.top_k + threadIdx.x;
    const Choice own = chooses ? *choice : Choice{};
    const Layout layout(p);
    layout.for_each_expert([&](int expert, int row, int) { first_rows[expert] = row; });
    __syncwarp();
    if (chooses) choice->place = places[threadIdx.x] = first_rows[own.expert] + own.rank;
    if (blockIdx.x == 0) layout.list_spans();
  }
  if (!in_use) return;
  __syncthreads();

  float largest = 0;
  if (p.codes.data != nullptr && p.codes.by_rows) {
#pragma unroll
    for (const uint4 eight : bits) largest = fmaxf(largest, Vector::unpacked<T>(eight).largest());
    largest = reduce_block(largest, Max{});
  }
#pragma unroll
  for (int i = 0; i < kNormVectors; ++i) {
#pragma unroll 1
    for (int choice = 0; choice < p.shape.top_k; ++choice) {
      const int place = places[choice];
      if (p.codes.data != nullptr) {
        store_codes(p.codes, place, col_of(i), p.width, Vector::unpacked<T>(bits[i]), largest);
      } else if (col_of(i) < p.width) {
        T* out = static_cast<T*>(p.out) + int64_t{place} * p.stride;
        *reinterpret_cast<uint4*>(out + col_of(i)) = bits[i];
      }
    }
  }
}

template <typename T>
__device__ void combine(const CombineParams& p) {
  let_next_kernel_start();
  const bool in_use = blockIdx.x < *p.rows;
  if (!in_use && blockIdx.x > 0) return;
  wait_for_previous_kernel();
  for (int expert = threadIdx.x; blockIdx.x == 0 && expert < p.shape.experts;
       expert += blockDim.x) {
    p.counts[expert] = 0;
  }

  const Choice* choices = p.choices + blockIdx.x * p.shape.top_k;
  T* residual = static_cast<T*>(p.residual) + int64_t{blockIdx.x} * p.stride;
  for (int col = 8 * threadIdx.x; in_use && col < p.width; col += 8 * blockDim.x) {
    const Vector before = Vector::load(residual + col);
    Vector sum{};
    // In batches, whose loads are all in flight together.
    constexpr int kBatch = 8;
    for (int first = 0; first < p.shape.top_k; first += kBatch) {
      float weights[kBatch];
      uint4 bits[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Choice& choice = choices[min(first + i, p.shape.top_k - 1)];
        weights[i] = choice.weight;
        bits[i] = *reinterpret_cast<const uint4*>(static_cast<const T*>(p.routed) +
                                                  int64_t{choice.place} * p.stride + col);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Vector values = Vector::unpacked<T>(bits[i]);
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          if (first + i < p.shape.top_k) sum.at[j] = fmaf(values.at[j], weights[i], sum.at[j]);
        }
      }
    }
    sum += before;
    sum.store(residual + col);
  }
}

}  // namespace

#define WL_DISPATCH(T)                                                       \
  extern "C" __global__ __launch_bounds__(1024) void dispatch_##T(           \
      const __grid_constant__ DispatchParams params) {                       \
    dispatch<T>(params);                                                     \
  }                                                                          \
  extern "C" __global__ __launch_bounds__(kCombineThreads) void combine_##T( \
      const __grid_constant__ CombineParams params) {                        \
    combine<T>(params);                                                      \
  }
WL_DISPATCH(float16)
WL_DISPATCH(bfloat16)

}  // namespace warploom::cuda

// The `place_rows`, `dispatch` and `combine` of experts.h.
#include "cuda/kernels/choices.cuh"
#include "cuda/kernels/experts.h"
#include "cuda/kernels/norm.cuh"
#include "cuda/kernels/peers.cuh"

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

__device__ void count_routing(ExpertLoad& load, int touched) {
  const auto add = [](int64_t& total, int count) {
    atomicAdd(reinterpret_cast<unsigned long long*>(&total), count);
  };
  add(load.routings, touched > 0);
  add(load.touched, touched);
}

// One rank's experts' rows, as one warp sees them. A lane has a run of neighbouring experts.
class Layout {
 public:
  __device__ Layout(const int* counts, int experts)
      : counts_(counts),
        first_(threadIdx.x % 32 * ceil_div(experts, 32)),
        end_(min(first_ + ceil_div(experts, 32), experts)) {
    int rows = 0;
#pragma unroll 4
    for (int expert = first_; expert < end_; ++expert) {
      rows += round_up(counts_[expert], kSpanAlignment);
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
      const int count = counts_[expert];
      if (count > 0) visit(expert, row, count);
      row += round_up(count, kSpanAlignment);
    }
  }

  // Returns how many experts have rows.
  __device__ int list_spans(const SpanList& list) const {
    const int most = list.span_rows;
    int spans = 0, touched = 0;
    for_each_expert([&](int, int, int rows) { spans += ceil_div(rows, most), ++touched; });
    int index = sum_before(spans);
    for_each_expert([&](int expert, int first_row, int rows) {
#pragma unroll 1
      for (int row = first_row; row < first_row + rows; row += most) {
        list.spans[index++] = {expert, row, min(row + most, first_row + rows)};
      }
    });
    if (threadIdx.x % 32 == 31) *list.counts = {index, end_row_};
    return reduce_warp(touched, Sum{});
  }

 private:
  const int* counts_;
  int first_;  // Of this lane's experts.
  int end_;
  int first_row_;
  int end_row_;
};

// By the first warp. Lane j has the row's choice j, if it `chooses`.
__device__ Choice find_place(const DispatchParams& p, bool chooses) {
  __shared__ int first_rows[kMaxExperts];
  Choice* choice = p.choices + blockIdx.x * p.shape.top_k + threadIdx.x;
  Choice own = chooses ? *choice : Choice{.expert = -1};
  own.place = -1;
  if (p.first_rows != nullptr) {
    if (own.expert >= 0) {
      own.holder = static_cast<int16_t>(holder_of(own.expert, p.shape.experts, p.holders));
      own.place = load_past_l1(p.first_rows + own.expert) + own.rank;
    }
  } else {
    const Layout layout(p.counts, p.shape.experts);
    layout.for_each_expert([&](int expert, int row, int) { first_rows[expert] = row; });
    __syncwarp();
    if (own.expert >= 0) own.place = first_rows[own.expert] + own.rank;
    if (blockIdx.x == 0) {
      const int touched = layout.list_spans(p.list);
      if (threadIdx.x == 0) count_routing(*p.list.load, touched);
    }
  }
  if (chooses) *choice = own;
  return own;
}

// Likewise by the first warp: tells every holder of the row's experts its places there.
__device__ void post(const DispatchParams& p, const Choice& own, int row) {
  for (int holder = 0; holder < p.holders; ++holder) {
    const Manifest& manifest = p.manifests[holder];
    const int place = p.all_hold_all || own.holder == holder ? own.place : -1;
    const int first = reduce_warp(static_cast<unsigned>(place), Min{});
    if (first < 0 || threadIdx.x >= manifest.top_k) continue;
    const int token = p.index * manifest.room + row;
    manifest.choices[token * manifest.top_k + threadIdx.x] = {place, own.weight};
    if (place >= 0) manifest.firsts[place] = place == first ? token : -1;
  }
}

// The first warp finds the row's places while all load it.
template <typename T>
__device__ void dispatch(const DispatchParams& p) {
  __shared__ Choice choices[kMaxTopK];
  let_next_kernel_start();
  const Share own = p.own_rows();
  const bool in_use = blockIdx.x < own.count;
  if (!in_use && blockIdx.x > 0) return;
  wait_for_previous_kernel();

  const T* in = static_cast<const T*>(p.in) + (own.first + int64_t{blockIdx.x}) * p.stride;
  uint4 bits[kNormVectors] = {};
  for_each_vector(in_use ? p.width : 0,
                  [&](int i, int col) { bits[i] = *reinterpret_cast<const uint4*>(in + col); });
  if (warp_index() == 0) {
    const int row = own.first + blockIdx.x;
    const Choice choice = find_place(p, in_use && threadIdx.x < p.shape.top_k);
    if (p.posts) post(p, choice, row);
    choices[threadIdx.x] =
        p.posts ? Choice{.holder = static_cast<int16_t>(p.index), .place = row} : choice;
  }
  if (!in_use) return;
  __syncthreads();

  float largest = 0;
  if (p.by_rows) {
#pragma unroll
    for (const uint4 eight : bits) largest = fmaxf(largest, Vector::unpacked<T>(eight).largest());
    largest = reduce_block(largest, Max{});
  }
#pragma unroll
  for (int i = 0; i < kNormVectors; ++i) {
    Quantized quantized{};
    int form = -1;  // The `by_rows` of that.
#pragma unroll 1
    for (int choice = 0; choice < (p.posts ? 1 : p.shape.top_k); ++choice) {
      const RoutedRows& out = p.out[choices[choice].holder];
      const int place = choices[choice].place, col = vector_col(i);
      if (place < 0) continue;
      if (out.codes.data != nullptr) {
        if (form != out.codes.by_rows) {
          form = out.codes.by_rows;
          quantized = Quantized::of(Vector::unpacked<T>(bits[i]), out.codes.by_rows, largest);
        }
        if (col < p.width) quantized.store(out.codes, place, col);
      } else if (col < p.width) {
        *reinterpret_cast<uint4*>(static_cast<T*>(out.data) + int64_t{place} * p.stride + col) =
            bits[i];
      }
    }
  }
}

template <typename T>
__device__ void combine(const CombineParams& p) {
  let_next_kernel_start();
  const Share own = p.own_rows();
  const int row = blockIdx.x / combine_blocks(p.width);
  const int col = 8 * (blockIdx.x % combine_blocks(p.width) * kCombineThreads + threadIdx.x);
  if (row >= own.count && blockIdx.x > 0) return;
  wait_for_previous_kernel();
  if (blockIdx.x == 0 && p.counts != nullptr) {
    for (int expert = threadIdx.x; expert < p.shape.experts; expert += kCombineThreads) {
      p.counts[expert] = 0;
    }
  }
  if (row >= own.count || col >= p.width) return;

  const Choice* choices = p.choices + row * p.shape.top_k;
  T* residual = static_cast<T*>(p.residual) + (own.first + int64_t{row}) * p.stride + col;
  const Vector before = p.adds ? Vector::load(residual) : Vector{};
  Vector sum[1] = {};
  sum_choices<T, 8>(sum, p.shape.top_k, [&](int, int i) {
    const Choice& choice = choices[i];
    const T* routed = static_cast<const T*>(p.routed[choice.holder]);
    return Term{routed + int64_t{max(choice.place, 0)} * p.stride + col, choice.weight,
                choice.place >= 0};
  });
  sum[0] += before;
  sum[0].store(residual);
}

}  // namespace

// An expert's rows lie in the order of the ranks that send them.
extern "C" __global__ __launch_bounds__(32 * kMaxPeers) void place_rows(
    const __grid_constant__ PlaceRowsParams p) {
  __shared__ int totals[kMaxExperts];
  __shared__ int earlier[kMaxExperts];
  Meetings meetings(p.links);
  const int size = p.links.size;
  for (int expert = threadIdx.x; expert < p.shape.experts; expert += blockDim.x) {
    const int count = load_past_l1(p.counts + expert);
    p.counts[expert] = 0;
    for (int member = 0; member < size; ++member) meetings.outbox<int>(member)[expert] = count;
  }
  if (threadIdx.x < size) meetings.outbox<int>(threadIdx.x)[kMaxExperts] = p.sizes;
  meetings.meet();
  int touched = 0;
  for (int expert = threadIdx.x; expert < p.shape.experts; expert += blockDim.x) {
    int total = 0;
    for (int member = 0; member < size; ++member) {
      if (member == p.links.index) earlier[expert] = total;
      total += __ldcg(meetings.inbox<int>(member) + expert);
    }
    totals[expert] = total;
    touched += total > 0;
  }
  touched = reduce_block(touched, Sum{});
  if (threadIdx.x == 0 && p.list.load != nullptr) count_routing(*p.list.load, touched);

  const bool is_own = warp_index() == p.links.index;
  if (p.all_hold_all && !is_own) return;
  const Share held =
      p.all_hold_all ? Share{0, p.shape.experts} : share_of(p.shape.experts, size, warp_index());
  const Layout layout(totals + held.first, held.count);
  layout.for_each_expert([&](int expert, int row, int count) {
    p.first_rows[held.first + expert] =
        (p.expert_room > 0 ? expert * p.expert_room : row) + earlier[held.first + expert];
    if (!is_own || p.firsts == nullptr) return;
    for (int gap = count; gap % kSpanAlignment != 0; ++gap) p.firsts[row + gap] = -1;
  });
  if (!is_own) return;
  if (p.list.spans != nullptr) layout.list_spans(p.list);
  if (p.held_counts == nullptr) return;
  const bool agree = __all_sync(
      kWholeWarp, __ldcg(meetings.inbox<int>(threadIdx.x % 32 % size) + kMaxExperts) == p.sizes);
  for (int i = threadIdx.x % 32; i < held.count; i += 32) {
    p.held_counts[i] = agree ? totals[held.first + i] : -1;
  }
}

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

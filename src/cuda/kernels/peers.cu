#include "backend/shares.h"
#include "cuda/kernels/norm.cuh"
#include "cuda/kernels/peers.cuh"

namespace warploom::cuda {
namespace {

template <typename T>
class RowSums {
 public:
  __device__ explicit RowSums(const SumRowsParams& params) : p_(params), meetings_(params.links) {}

  __device__ void run() {
    const int rows = *p_.norm.rows;
    const int size = p_.links.size;
    if (rows <= gridDim.x || size == 2) {
      for (int row = blockIdx.x; row < rows; row += gridDim.x) {
        send_to_all(load(p_.partial, row));
        meetings_.meet();
        finish(row, sum(row));
      }
      return;
    }
    for (int first = blockIdx.x * size; first < rows; first += gridDim.x * size) {
      const int owners = min(size, rows - first);
      for (int owner = 0; owner < owners; ++owner) send(owner, load(p_.partial, first + owner));
      meetings_.meet();
      if (p_.links.index < owners) send_to_all(sum(first + p_.links.index));
      meetings_.meet();
      for (int owner = 0; owner < owners; ++owner) finish(first + owner, received(owner));
    }
  }

 private:
  // This thread's part of a row.
  struct Bits {
    uint4 at[kNormVectors] = {};
  };

  __device__ Bits load(const uint4* row) const {
    Bits bits;
    for_each_vector(p_.norm.width, [&](int i, int col) { bits.at[i] = __ldcg(row + col / 8); });
    return bits;
  }
  __device__ void store(uint4* row, const Bits& bits) const {
    for_each_vector(p_.norm.width, [&](int i, int col) { row[col / 8] = bits.at[i]; });
  }
  __device__ uint4* row_of(const void* matrix, int row) const {
    return static_cast<uint4*>(const_cast<void*>(matrix)) + int64_t{row} * (p_.norm.in_stride / 8);
  }
  __device__ Bits load(const void* matrix, int row) const { return load(row_of(matrix, row)); }
  __device__ Bits received(int member) const { return load(meetings_.inbox<uint4>(member)); }
  __device__ void send(int member, const Bits& bits) const {
    store(meetings_.outbox<uint4>(member), bits);
  }

  // Each starts with the next member, so that all links are busy.
  __device__ void send_to_all(const Bits& bits) const {
    for (int member = p_.links.index + 1; member < p_.links.size; ++member) send(member, bits);
    for (int member = 0; member <= p_.links.index; ++member) send(member, bits);
  }

  __device__ Bits sum(int row) const {
    Vector sums[kNormVectors] = {};
    const auto add = [&](const Bits& bits) {
#pragma unroll
      for (int i = 0; i < kNormVectors; ++i) sums[i] += Vector::unpacked<T>(bits.at[i]);
    };
    Bits bits = load(p_.norm.in, row);
#pragma unroll 2
    for (int member = 0; member < p_.links.size; ++member) add(received(member));
    add(bits);
#pragma unroll
    for (int i = 0; i < kNormVectors; ++i) bits.at[i] = sums[i].packed<T>();
    return bits;
  }

  __device__ void finish(int row, const Bits& bits) const {
    store(row_of(p_.norm.in, row), bits);
    if (p_.norm.weight == nullptr) return;
    Vector values[kNormVectors];
#pragma unroll
    for (int i = 0; i < kNormVectors; ++i) values[i] = Vector::unpacked<T>(bits.at[i]);
    RowNorm<T>(p_.norm).write(row, values);
  }

  const SumRowsParams& p_;
  Meetings meetings_;
};

template <typename T>
__device__ void add_parts(const AddPartsParams& p) {
  wait_for_previous_kernel();
  const int64_t word = int64_t{blockIdx.x} * kShareThreads + threadIdx.x;
  if (word >= p.words) return;
  Vector sum{};
  for (int member = 0; member < p.members; ++member) {
    sum += Vector::load(static_cast<const T*>(p.parts[member]) + 8 * word);
  }
  T* residual = static_cast<T*>(p.residual) + 8 * word;
  sum += Vector::load(residual);
  sum.store(residual);
}

}  // namespace

// A round moves one slot's worth of one row of each member.
extern "C" __global__ __launch_bounds__(kShareThreads) void share_matrix(
    const __grid_constant__ ShareParams p) {
  Meetings meetings(p.links);
  const int size = p.links.size;
  const int all_rows = *p.rows;
  const auto bytes_of = [&](int member) -> Share {
    if (p.by_rows) return {0, p.edges[size]};
    return {p.edges[member], p.edges[member + 1] - p.edges[member]};
  };
  int pieces = 0;
  for (int member = 0; member < size; ++member) {
    pieces = max(pieces, ceil_div(bytes_of(member).count, kSlotBytes));
  }
  const int rounds = pieces * (p.by_rows ? ceil_div(all_rows, size) : all_rows);
  for (int round = blockIdx.x; round < rounds; round += gridDim.x) {
    // Calls visit(word of the matrix, its place in the slot) for this thread's part.
    const auto for_each_word = [&](int member, auto visit) {
      const Share rows = p.by_rows ? share_of(all_rows, size, member) : Share{0, all_rows};
      if (round / pieces >= rows.count) return;
      const int first = round % pieces * kSlotBytes;
      auto* words =
          reinterpret_cast<uint4*>(p.data + int64_t{rows.first + round / pieces} * p.stride_bytes +
                                   bytes_of(member).first + first);
      const int count = min(bytes_of(member).count - first, kSlotBytes) / 16;
      for (int i = threadIdx.x; i < count; i += kShareThreads) visit(words[i], i);
    };
    for_each_word(p.links.index, [&](uint4 word, int i) {
      for (int member = 0; member < size; ++member) {
        if (member != p.links.index) meetings.outbox<uint4>(member)[i] = word;
      }
    });
    meetings.meet();
    for (int member = 0; member < size; ++member) {
      if (member == p.links.index) continue;
      const uint4* slot = meetings.inbox<uint4>(member);
      for_each_word(member, [&](uint4& word, int i) { word = __ldcg(slot + i); });
    }
  }
}

extern "C" __global__ void meet_peers(const __grid_constant__ PeerLinks links) {
  Meetings(links).meet();
}

#define WL_SUM_ROWS(T)                                                                      \
  extern "C" __global__ __launch_bounds__(1024) void sum_rows_##T(                          \
      const __grid_constant__ SumRowsParams params) {                                       \
    RowSums<T>(params).run();                                                               \
  }                                                                                         \
  extern "C" __global__ void add_parts_##T(const __grid_constant__ AddPartsParams params) { \
    add_parts<T>(params);                                                                   \
  }
WL_SUM_ROWS(float16)
WL_SUM_ROWS(bfloat16)

}  // namespace warploom::cuda

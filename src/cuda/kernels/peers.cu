#include "backend/shares.h"
#include "cuda/kernels/norm.cuh"
#include "cuda/kernels/peers.cuh"

namespace warploom::cuda {
namespace {

// A block's work on one row of the residual at a time.
template <typename T>
class ResidualRows {
 public:
  // This thread's part of a row.
  struct Bits {
    uint4 at[kNormVectors] = {};
  };

  __device__ explicit ResidualRows(const NormParams& norm) : norm_(norm) {}

  __device__ Bits load(const void* matrix, int row = 0) const {
    Bits bits;
    const uint4* words = row_of(matrix, row);
    for_each_vector(norm_.width, [&](int i, int col) { bits.at[i] = __ldcg(words + col / 8); });
    return bits;
  }
  __device__ void store(const void* matrix, int row, const Bits& bits) const {
    uint4* words = row_of(matrix, row);
    for_each_vector(norm_.width, [&](int i, int col) { words[col / 8] = bits.at[i]; });
  }

  // Each row `part_of(member)`, and then the residual's. Two are in flight at a time.
  template <typename PartOf>
  __device__ Bits sum(int row, int members, PartOf part_of) const {
    Vector sums[kNormVectors] = {};
    const auto add = [&](const Bits& bits) {
#pragma unroll
      for (int i = 0; i < kNormVectors; ++i) sums[i] += Vector::unpacked<T>(bits.at[i]);
    };
#pragma unroll 1
    for (int member = 0; member <= members; member += 2) {
      const auto term = [&](int i) {
        return load(i < members ? part_of(i) : row_of(norm_.in, row));
      };
      const Bits first = term(member), second = term(member + 1);
      add(first);
      if (member < members) add(second);
    }
    Bits bits;
#pragma unroll
    for (int i = 0; i < kNormVectors; ++i) bits.at[i] = sums[i].packed<T>();
    return bits;
  }

  __device__ void finish(int row, const Bits& bits) const {
    store(norm_.in, row, bits);
    if (norm_.weight == nullptr) return;
    Vector values[kNormVectors];
#pragma unroll
    for (int i = 0; i < kNormVectors; ++i) values[i] = Vector::unpacked<T>(bits.at[i]);
    RowNorm<T>(norm_).write(row, values);
  }

  __device__ uint4* row_of(const void* matrix, int row) const {
    return static_cast<uint4*>(const_cast<void*>(matrix)) + int64_t{row} * (norm_.in_stride / 8);
  }

 private:
  const NormParams& norm_;
};

template <typename T>
__device__ void sum_rows(const SumRowsParams& p) {
  Meetings meetings(p.links);
  const ResidualRows<T> residual(p.norm);
  const int rows = *p.norm.rows;
  const int size = p.links.size, index = p.links.index;
  const auto received = [&](int member) { return meetings.inbox<uint4>(member); };
  const auto send = [&](int member, const auto& bits) {
    residual.store(meetings.outbox<uint4>(member), 0, bits);
  };
  // Each starts with the next member, so that all links are busy.
  const auto send_to_all = [&](const auto& bits) {
    for (int member = index + 1; member < size; ++member) send(member, bits);
    for (int member = 0; member <= index; ++member) send(member, bits);
  };
  if (rows <= gridDim.x || size == 2) {
    for (int row = blockIdx.x; row < rows; row += gridDim.x) {
      send_to_all(residual.load(p.partial, row));
      meetings.meet();
      residual.finish(row, residual.sum(row, size, received));
    }
    return;
  }
  for (int first = blockIdx.x * size; first < rows; first += gridDim.x * size) {
    const int owners = min(size, rows - first);
    for (int owner = 0; owner < owners; ++owner)
      send(owner, residual.load(p.partial, first + owner));
    meetings.meet();
    if (index < owners) send_to_all(residual.sum(first + index, size, received));
    meetings.meet();
    for (int owner = 0; owner < owners; ++owner)
      residual.finish(first + owner, residual.load(received(owner)));
  }
}

template <typename T>
__device__ void sum_own_rows(const SumOwnRowsParams& p) {
  Meetings meetings(p.links);
  const ResidualRows<T> residual(p.norm);
  const Share own = share_of(*p.norm.rows, p.links.size, p.links.index);
  meetings.meet();
  for (int row = own.first + blockIdx.x; row < own.end(); row += gridDim.x) {
    const auto part_of = [&](int member) {
      return residual.row_of(p.parts[member], member == p.links.index ? row : row - own.first);
    };
    residual.finish(row, residual.sum(row, p.part_count, part_of));
  }
  meetings.meet();
}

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
  if (p.adds) sum += Vector::load(residual);
  sum.store(residual);
}

}  // namespace

// A round moves one slot's worth of one row of each member.
extern "C" __global__ __launch_bounds__(kShareThreads, 2) void share_matrix(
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

extern "C" __global__ void arrive_at_peers(const __grid_constant__ PeerLinks links) {
  Meetings(links).arrive();
}

extern "C" __global__ void await_peers(const __grid_constant__ PeerLinks links) {
  Meetings(links).await();
}

#define WL_SUM_ROWS(T)                                                                      \
  extern "C" __global__ __launch_bounds__(1024) void sum_rows_##T(                          \
      const __grid_constant__ SumRowsParams params) {                                       \
    sum_rows<T>(params);                                                                    \
  }                                                                                         \
  extern "C" __global__ __launch_bounds__(1024) void sum_own_rows_##T(                      \
      const __grid_constant__ SumOwnRowsParams params) {                                    \
    sum_own_rows<T>(params);                                                                \
  }                                                                                         \
  extern "C" __global__ void add_parts_##T(const __grid_constant__ AddPartsParams params) { \
    add_parts<T>(params);                                                                   \
  }
WL_SUM_ROWS(float16)
WL_SUM_ROWS(bfloat16)

}  // namespace warploom::cuda

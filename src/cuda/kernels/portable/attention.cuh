// One pass of portable/attention.h, for any source of queries, keys and values.
#pragma once

#include <utility>

#include "cuda/kernels/mma.cuh"
#include "cuda/kernels/portable/attention.h"
#include "cuda/kernels/portable/feed.cuh"
#include "cuda/kernels/warp_rows.cuh"

namespace warploom::cuda::portable {

// A tile in shared memory is blocks of 64 columns, in rows of 128 bytes whose chunks are swizzled.
template <int kKeys>
__device__ constexpr int tile_offset(unsigned key, unsigned chunk) {
  return (chunk / 8 * kKeys + key) * 128 + (chunk ^ key) % 8 * 16;
}

// A Feed's batch for kCols of a tile that has so many `keys`. `from(key, block, chunk)` is where
// 8 values lie.
template <AttentionTiling kTiling, int kCols>
struct TileBatch {
  static constexpr int kKeys = kTiling.keys();
  static constexpr int kUnits = kKeys * kCols / 8;
  static constexpr int kCopies = ceil_div(kUnits, kTiling.threads());

  template <typename From>
  __device__ static auto of(uint32_t to, int keys, From from) {
    return [=](auto copy) {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        constexpr int kLines = kTiling.threads() / 8;
        const unsigned own = threadIdx.x / 8 % kLines;
        const unsigned key = i * kLines % kKeys + own % kKeys;
        const unsigned block = i * kLines / kKeys + own / kKeys;
        if (kUnits % kTiling.threads() != 0 && block >= kCols / 64) return;
        copy(i, to + 16 * (i * kTiling.threads() + threadIdx.x),
             from(key, block, (threadIdx.x ^ own) % 8), static_cast<int>(key) < keys);
      }
    };
  }
};

// Where a row's query lies.
struct QueryPlace {
  const void* first;   // The columns that the values have too.
  const void* others;  // If there are any.
  int cols;            // The rest are zeros.
};

// What the rows of a pass see, by position.
struct Sight {
  int rows;  // In use.
  int first_position;
  int last_position;
  int first_key;  // Where the pass begins and ends, in whole pages.
  int end_key;
  int segment_keys;  // A power of two.
  int window = INT32_MAX;
  float cap_log2 = 0;
};

// A Source has, for a row of the pass or for the tile of `keys` from `key`:
//   token_of(row)                 its position, counted from the pass's first
//   query(row)                    its QueryPlace
//   start(part, to, key, keys)    begins to copy the keys (part 0) or the values (part 1)
//   land(part, to)                ends this thread's share of that
//   store(row, first_col, rows, half)
template <typename Operand, AttentionTiling kTiling>
class Pass {
 public:
  static constexpr int kKeys = kTiling.keys();
  static constexpr int kSides = kTiling.sides();
  static constexpr int kCols = kTiling.value_cols / kSides;
  using Rows = WarpRows<kKeys, kCols>;

  // `merged` is that of all blocks.
  __device__ Pass(const Sight& sight, float scale_log2, float slack, float* merged)
      : sight_(sight),
        scale_log2_(scale_log2),
        slack_(slack),
        aside_(reinterpret_cast<float4*>(merged) + blockIdx.x * (kThreads * kCols / 8) +
               threadIdx.x) {}

  template <typename Source>
  __device__ void run(Source& source) {
    extern __shared__ __align__(128) char shared[];
    const uint32_t base = warp_uniform(shared_address(shared));
    const uint32_t traded = base + kTiling.key_bytes() + kTiling.value_bytes();
    // Where keys are values, the two tiles take turns. To swap their addresses would make the
    // result of `warp_uniform` a variable of the loop, which ptxas 13.0 then also takes for `base`.
    uint32_t turn = 0;
    const int end = min(sight_.end_key, sight_.last_position + 1);
    const auto start = [&](int part, uint32_t to, int key) {
      if (key < end) source.start(part, to, key, sight_.last_position + 1 - key);
    };

    __syncthreads();  // The last pass has read its tiles.
    start(0, base, sight_.first_key);
    if (has_rows()) load_queries(source);
    rows_.begin_segment();
    bool follows = false;
#pragma unroll 1
    for (int key = sight_.first_key; key < end;) {
      const uint32_t keys = base + turn, values = base + kTiling.key_bytes() - turn;
      source.land(0, keys);
      __syncthreads();
      kValuesAreKeys ? start(0, values, key + kKeys) : start(1, values, key);
      if (has_rows()) score(keys, traded);
      if (!kValuesAreKeys) source.land(1, values);
      __syncthreads();
      if (!kValuesAreKeys) start(0, keys, key + kKeys);
      if (has_rows()) {
        if (kSides > 1) add_sides(traded);
        weigh(source, key);
        add_values(kValuesAreKeys ? keys : values);
      }
      if (kValuesAreKeys) turn ^= kTiling.key_bytes();

      key += kKeys;
      if (!has_rows() || (key < end && (key & (sight_.segment_keys - 1)) != 0)) continue;
      rows_.template end_segment<kThreads>(std::exchange(follows, true), aside_, scale_log2_);
      if (key >= end) break;
      rows_.template set_aside<kThreads>(aside_);
      rows_.begin_segment();
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row_of(half) < sight_.rows) source.store(row_of(half), side() * kCols, rows_, half);
    }
  }

 private:
  static constexpr int kThreads = kTiling.threads();
  static constexpr bool kValuesAreKeys = kTiling.values_are_keys();
  static constexpr int kSteps = kTiling.key_cols / 16 / kSides;

  __device__ int side() const { return warp_ % kSides; }
  __device__ bool has_rows() const { return warp_ / kSides * 16 < sight_.rows; }
  __device__ int row_of(int half) const {
    return warp_ / kSides * 16 + lane_index() / 4 + 8 * half;
  }

  // A side scores the columns that it weighs, and its share of those that no side does.
  __device__ int col_of(int step) const {
    if (step < kCols / 16) return side() * kCols + 16 * step;
    return kTiling.value_cols + 16 * ((step - kCols / 16) * kSides + side());
  }

  template <typename Source>
  __device__ void load_queries(const Source& source) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const QueryPlace query = source.query(min(row_of(half), sight_.rows - 1));
      const int cols = row_of(half) < sight_.rows ? query.cols : 0;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const bool is_first = step < kCols / 16;
        const uint32_t* pairs =
            static_cast<const uint32_t*>(is_first ? query.first : query.others) +
            (col_of(step) - (is_first ? 0 : kTiling.value_cols)) / 2 + lane_index() % 4;
        queries_[step][half] = col_of(step) < cols ? pairs[0] : 0;
        queries_[step][2 + half] = col_of(step) < cols ? pairs[4] : 0;
      }
    }
  }

  __device__ static float (&four(float& first))[4] { return reinterpret_cast<float (&)[4]>(first); }

  // Where a lane's `own` address lies, so many keys and columns on. Both are multiples of 16.
  __device__ static uint32_t moved(uint32_t own, int key, unsigned col) {
    return (own ^ col % 64 * 2) + (col / 64 * kKeys + key) * 128;
  }

  __device__ void score(uint32_t keys, uint32_t traded) {
    const uint32_t own =
        keys + tile_offset<kKeys>(lane_index() / 16 * 8 + lane_index() % 8, lane_index() / 8 % 2);
#pragma unroll
    for (float& score : rows_.scores) score = 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        uint32_t pairs[4];
        load_matrices(pairs, step < kCols / 16 ? moved(own + side_bytes(), key, 16 * step)
                                               : moved(own, key, col_of(step)));
        add_tile<Operand>(four(rows_.scores[key / 2]), four(rows_.scores[key / 2 + 4]),
                          queries_[step], pairs);
      }
    }
#pragma unroll
    for (int i = 0; kSides > 1 && i < kKeys / 2; i += 4) {
      const float* scores = rows_.scores + i;
      in_shared<float4>(traded + 4 * i * kThreads + 16 * threadIdx.x) = {scores[0], scores[1],
                                                                         scores[2], scores[3]};
    }
  }

  __device__ int side_bytes() const { return side() * kCols * kKeys * 2; }

  __device__ void add_sides(uint32_t traded) {
    const uint32_t own = traded + 16 * (threadIdx.x - 32 * side());
#pragma unroll
    for (int i = 0; i < kKeys / 2; i += 4) {
#pragma unroll
      for (int from = 0; from < kSides; ++from) {
        const float4 got = in_shared<float4>(own + 4 * i * kThreads + 16 * 32 * from);
        const float terms[] = {got.x, got.y, got.z, got.w};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          rows_.scores[i + j] = from == 0 ? terms[j] : rows_.scores[i + j] + terms[j];
        }
      }
    }
  }

  template <typename Source>
  __device__ void weigh(const Source& source, int key) {
    if (sight_.cap_log2 != 0) rows_.cap(sight_.cap_log2);
    const int first_own = sight_.first_position - key;
    const auto own_key = [&](int half) { return first_own + source.token_of(row_of(half)); };
    if (first_own < kKeys - 1) rows_.hide_after(own_key);
    if (sight_.last_position - key >= sight_.window) {
      rows_.hide_before([&](int half) { return own_key(half) - sight_.window + 1; });
    }
    rows_.template weigh<Operand>(slack_, scale_log2_);
  }

  __device__ void add_values(uint32_t values) {
    const uint32_t own =
        values + side_bytes() + tile_offset<kKeys>(lane_index() % 16, lane_index() / 16);
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      const auto& weights = reinterpret_cast<const uint32_t (&)[4]>(rows_.weights[key / 4]);
#pragma unroll
      for (int col = 0; col < kCols; col += 16) {
        uint32_t pairs[4];
        load_matrices<true>(pairs, moved(own, key, col));
        add_tile<Operand>(four(rows_.values[col / 2]), four(rows_.values[col / 2 + 4]), weights,
                          pairs);
      }
    }
  }

  const Sight& sight_;
  float scale_log2_;
  float slack_;
  float4* aside_;
  int warp_ = warp_index();

  uint32_t queries_[kSteps][4];
  Rows rows_;
};

}  // namespace warploom::cuda::portable

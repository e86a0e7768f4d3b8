// The products of linear layers on AMX. A panel already is two of its right operands, side by side.
//
// Work:   32 rows by a panel at a time, or 16 if no more are left. Registers 0 to 3 hold the sums,
//         4 and 5 the rows, 6 and 7 the weights.
// Order:  AMX rounds BF16 sums in its own way, so it serves every number of rows. INT8 sums are
//         exact, so a few rows go to VNNI.
// Hazard: it reads whole registers of rows (see kSpareRows), and in BF16 writes their sums too. No
//         row affects another.
#pragma once

#include "cpu/kernels/amx.h"
#include "cpu/kernels/linear.h"

namespace warploom::cpu::WARPLOOM_ISA {

inline constexpr int kAmxDepth = amx::kRowBytes / sizeof(BFloat16);
inline constexpr int kAmxRows = 2 * amx::kRows;
inline constexpr int kAmxPanelBytes = 2 * amx::kRowBytes;  // One row of weights, or of sums.
inline constexpr int kAmxStepBytes = amx::kRows * kAmxPanelBytes;
static_assert(kMaxLinearRows % kAmxRows == 0 && kAmxRows <= kSpareRows);
static_assert(kInt8Block == amx::kRowBytes && kPanelWidth * sizeof(float) == kAmxPanelBytes);

// Spreads the fetching of what comes next over all passes through the weights.
class AmxFetcher {
 public:
  AmxFetcher(const void* upcoming, int rows)
      : next_(reinterpret_cast<uintptr_t>(upcoming)),
        lines_(divide_up(kAmxStepBytes / 64, divide_up(rows, kAmxRows))) {}

  void step() {
    for (int line = 0; line < lines_; ++line, next_ += 64) prefetch<64>(next_);
  }

 private:
  uintptr_t next_;
  int lines_;
};

template <int kFirst>
void load_pair(const void* from) {
  amx::load<kFirst>(from, kAmxPanelBytes);
  amx::load<kFirst + 1>(static_cast<const std::byte*>(from) + amx::kRowBytes, kAmxPanelBytes);
}

template <int kFirst>
void store_pair(void* to) {
  amx::store<kFirst>(to, kAmxPanelBytes);
  amx::store<kFirst + 1>(static_cast<std::byte*>(to) + amx::kRowBytes, kAmxPanelBytes);
}

inline void zero_sums() {
  amx::zero<0>();
  amx::zero<1>();
  amx::zero<2>();
  amx::zero<3>();
}

// `right` and `sums` are one panel wide, and the depth is a multiple of kAmxDepth.
inline void multiply_with_amx(int rows, const Product<BFloat16>& product) {
  const ptrdiff_t stride = product.left_stride;
  const auto stride_bytes = static_cast<ptrdiff_t>(stride * sizeof(BFloat16));
  AmxFetcher fetcher(product.upcoming, rows);
  for (int row = 0; row < rows; row += kAmxRows) {
    const bool both = rows - row > amx::kRows;
    const BFloat16* left = product.left + row * stride;
    float* upper = product.sums + row * kPanelWidth;
    float* lower = upper + amx::kRows * kPanelWidth;
    if (product.accumulate) {
      load_pair<0>(upper);
      if (both) load_pair<2>(lower);
    } else {
      zero_sums();
    }
    for (int k = 0; k < product.depth; k += kAmxDepth) {
      fetcher.step();
      load_pair<6>(product.right + k * kPanelWidth);
      amx::load<4>(left + k, stride_bytes);
      amx::multiply_bfloat16<0, 4, 6>();
      amx::multiply_bfloat16<1, 4, 7>();
      if (!both) continue;
      amx::load<5>(left + amx::kRows * stride + k, stride_bytes);
      amx::multiply_bfloat16<2, 5, 6>();
      amx::multiply_bfloat16<3, 5, 7>();
    }
    store_pair<0>(upper);
    if (both) store_pair<2>(lower);
  }
}

inline void multiply_int8_with_amx(int rows, const Int8Product<VnniDot>& product) {
  if (rows <= 4) return multiply(rows, product);
  const ptrdiff_t stride = product.left_stride;
  const int blocks = product.depth / kInt8Block;
  AmxFetcher fetcher(product.upcoming, rows);
  // Vectors scale one block's sums while AMX finds the next.
  Ints dots[kAmxRows][2];
  for (int first = 0; first < rows; first += kAmxRows) {
    const int count = min(kAmxRows, rows - first);
    const bool both = count > amx::kRows;
    const auto start_block = [&](int block) {
      const int8_t* left = product.left + first * stride + block * kInt8Block;
      fetcher.step();
      zero_sums();
      load_pair<6>(product.right + block * kAmxStepBytes);
      amx::load<4>(left, stride);
      amx::multiply_int8<0, 4, 6>();
      amx::multiply_int8<1, 4, 7>();
      if (!both) return;
      amx::load<5>(left + amx::kRows * stride, stride);
      amx::multiply_int8<2, 5, 6>();
      amx::multiply_int8<3, 5, 7>();
    };
    start_block(0);
    for (int block = 0; block < blocks; ++block) {
      store_pair<0>(dots);
      if (both) store_pair<2>(dots + amx::kRows);
      if (block + 1 < blocks) start_block(block + 1);
      const InputBlock* input = product.blocks + first * (stride / kInt8Block) + block;
      float* sums = product.sums + first * kPanelWidth;
      for (int row = 0; row < count; ++row, input += stride / kInt8Block, sums += kPanelWidth) {
        const InputBlock scaled = *input;
        add_block(dots[row][0] + scaled.correction, splat(scaled.scale), sums);
        add_block(dots[row][1] + scaled.correction, splat(scaled.scale), sums + kLanes);
      }
    }
  }
}

template <auto kSum>
void linear_with_amx(const PackedLinear& weight, const Matrix& in, const Matrix& out, Range rows,
                     Range panels) {
  amx::configure();
  sum_and_finish(kSum, weight, in, out, rows, panels);
  amx::release();
}

}  // namespace warploom::cpu::WARPLOOM_ISA

#include "checkpoint/int4_layouts.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "checkpoint/integer_matrix.h"

namespace warploom {
namespace {

using Word = uint32_t;
constexpr size_t kNibbles = 8;
constexpr size_t kTile = 16;  // The words of a cache line.
constexpr std::array<size_t, kNibbles> kAwqOutputs = {0, 2, 4, 6, 1, 3, 5, 7};  // By nibble.

size_t awq_nibble(size_t output) { return output % kNibbles / 2 + output % 2 * 4; }

uint8_t nibble_of(const StoredTensor& words, size_t word, size_t nibble) {
  const auto byte = std::to_integer<uint8_t>(words.bytes[word * sizeof(Word) + nibble / 2]);
  return byte >> (nibble % 2 * 4) & 15;
}

// A constant size lets the compiler copy a whole tile's row inline.
void copy_words(void* to, const void* from, size_t count) {
  if (count == kTile) {
    std::memcpy(to, from, kTile * sizeof(Word));
  } else {
    std::memcpy(to, from, count * sizeof(Word));
  }
}

// In each lane, nibble j of word i changes places with nibble i of word j.
template <size_t kLanes>
void transpose_nibbles(Word (&words)[kNibbles][kLanes]) {
  constexpr std::array<std::pair<size_t, Word>, 3> kSteps = {
      {{4, 0x0000ffff}, {2, 0x00ff00ff}, {1, 0x0f0f0f0f}}};
#pragma GCC unroll 3
  for (const auto& [step, mask] : kSteps) {
#pragma GCC unroll 8
    for (size_t i = 0; i < kNibbles; ++i) {
      if ((i & step) != 0) continue;
      for (size_t lane = 0; lane < kLanes; ++lane) {
        const Word swapped = ((words[i][lane] >> (4 * step)) ^ words[i + step][lane]) & mask;
        words[i + step][lane] ^= swapped;
        words[i][lane] ^= swapped << (4 * step);
      }
    }
  }
}

// In AWQ and GPTQ any row draws on every page, so those are released when the source is dropped.
class Int4Reader {
 public:
  Int4Reader(StoredInt4 stored, const Int4Form& form)
      : stored_(std::move(stored)),
        rows_(stored_.rows),
        words_(ceil_div<size_t>(stored_.cols, kNibbles)),
        row_bytes_(form.places / 2),
        groups_(form.groups()) {}
  ~Int4Reader() {
    if (!was_read_) return;
    for (const StoredTensor* part : {&stored_.codes, &stored_.scales, &stored_.zeros}) {
      part->release(part->bytes);
    }
  }
  Int4Reader(const Int4Reader&) = delete;
  Int4Reader& operator=(const Int4Reader&) = delete;

  void read(size_t first, size_t rows, uint8_t* codes, float* scales, uint8_t* zeros) const {
    was_read_ = true;
    if (words_ * sizeof(Word) < row_bytes_) std::fill_n(codes, rows * row_bytes_, 0);
    if (stored_.layout == Int4Layout::kCompressedTensors) {
      return read_by_rows(first, rows, codes, scales, zeros);
    }
    stored_.layout == Int4Layout::kAwq ? read_awq(first, rows, codes)
                                       : read_gptq(first, rows, codes);
    read_by_groups(first, rows, scales, zeros);
  }

 private:
  const std::byte* word_at(size_t index) const {
    return &stored_.codes.bytes[index * sizeof(Word)];
  }

  void read_scales(size_t first, size_t count, float* out) const {
    const DType dtype = stored_.scales.dtype.value();
    convert(&stored_.scales.bytes[first * size_of(dtype)], dtype, out, DType::kFloat32, count);
  }

  void read_by_rows(size_t first, size_t rows, uint8_t* codes, float* scales,
                    uint8_t* zeros) const {
    for (size_t row = 0; row < rows; ++row) {
      std::memcpy(codes + row * row_bytes_, word_at((first + row) * words_), words_ * sizeof(Word));
    }
    read_scales(first * groups_, rows * groups_, scales);
    const StoredTensor& stored = stored_.zeros;
    if (stored.bytes.empty()) {
      std::fill_n(zeros, rows * groups_, kInt4Middle);
      return;
    }
    const bool packed = stored.dtype_name == "I32";
    for (size_t row = first; row < first + rows; ++row) {
      for (size_t group = 0; group < groups_; ++group) {
        *zeros++ = packed ? nibble_of(stored, row / kNibbles * groups_ + group, row % kNibbles)
                          : (std::to_integer<int>(stored.bytes[row * groups_ + group]) + 8) & 15;
      }
    }
  }

  void read_by_groups(size_t first, size_t rows, float* scales, uint8_t* zeros) const {
    const bool awq = stored_.layout == Int4Layout::kAwq;
    const size_t words = ceil_div(rows_, kNibbles);
    std::vector<float> values(rows);
    for (size_t group = 0; group < groups_; ++group) {
      read_scales(group * rows_ + first, rows, values.data());
      for (size_t i = 0, row = first; i < rows; ++i, ++row) {
        const uint8_t zero = nibble_of(stored_.zeros, group * words + row / kNibbles,
                                       awq ? awq_nibble(row) : row % kNibbles);
        scales[i * groups_ + group] = values[i];
        zeros[i * groups_ + group] = (zero + stored_.zero_offset) & 15;
      }
    }
  }

  void read_gptq(size_t first, size_t rows, uint8_t* codes) const {
    Word tile[kTile][kTile] = {};
    Word line[kTile];
    for (size_t word = 0; word < words_; word += kTile) {
      const size_t across = std::min(kTile, words_ - word);
      for (size_t row = 0; row < rows; row += kTile) {
        const size_t down = std::min(kTile, rows - row);
        for (size_t i = 0; i < across; ++i) {
          copy_words(tile[i], word_at((word + i) * rows_ + first + row), down);
        }
        for (size_t j = 0; j < down; ++j) {
          for (size_t i = 0; i < kTile; ++i) line[i] = tile[i][j];
          copy_words(codes + (row + j) * row_bytes_ + word * sizeof(Word), line, across);
        }
      }
    }
  }

  // The words of eight inputs become those of eight outputs. `tile` has a cache line of each row.
  void read_awq(size_t first, size_t rows, uint8_t* codes) const {
    constexpr size_t kLanes = 4;
    const size_t stride = ceil_div(rows_, kNibbles);
    const size_t end = first + rows;
    const size_t cols = stored_.cols;
    Word tile[kTile][kNibbles][kLanes] = {};
    Word line[kTile];
    for (size_t word = 0; word < words_; word += kTile) {
      const size_t across = std::min(kTile, words_ - word);
      for (size_t eight = first / kNibbles; eight * kNibbles < end; eight += kLanes) {
        const size_t lanes = std::min(kLanes, stride - eight);
        for (size_t i = 0; i < across; ++i) {
          for (size_t j = 0; j < kNibbles; ++j) {
            const size_t col = std::min((word + i) * kNibbles + j, cols - 1);
            const std::byte* from = word_at(col * stride + eight);
            lanes == kLanes ? std::memcpy(tile[i][j], from, kLanes * sizeof(Word))
                            : std::memcpy(tile[i][j], from, lanes * sizeof(Word));
          }
          transpose_nibbles(tile[i]);
        }
        for (size_t at = 0; at < lanes * kNibbles; ++at) {
          const size_t lane = at / kNibbles;
          const size_t row = (eight + lane) * kNibbles + kAwqOutputs[at % kNibbles];
          if (row < first || row >= end) continue;
          for (size_t i = 0; i < kTile; ++i) line[i] = tile[i][at % kNibbles][lane];
          copy_words(codes + (row - first) * row_bytes_ + word * sizeof(Word), line, across);
        }
      }
    }
  }

  StoredInt4 stored_;
  size_t rows_;
  size_t words_;  // Of a row.
  size_t row_bytes_;
  size_t groups_;
  mutable std::atomic<bool> was_read_ = false;
};

}  // namespace

Int4Source int4_as_stored(StoredInt4 stored) {
  const Int4Form form{round_up(stored.cols, kInt4Unit), stored.group};
  const auto reader = std::make_shared<const Int4Reader>(std::move(stored), form);
  return {form, nullptr, [reader](auto... arguments) { reader->read(arguments...); }};
}

}  // namespace warploom

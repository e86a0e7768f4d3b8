#include "checkpoint/cut.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "checkpoint/integer_matrix.h"

namespace warploom {
namespace {

constexpr int kChunkRows = 16;

// Of so many rows, each from `first` of its `from_bytes`.
void copy_runs(const void* from, size_t from_bytes, size_t first, size_t bytes, size_t rows,
               void* to) {
  for (size_t row = 0; row < rows; ++row) {
    std::memcpy(static_cast<std::byte*>(to) + row * bytes,
                static_cast<const std::byte*>(from) + row * from_bytes + first, bytes);
  }
}

}  // namespace

MatrixSource cut_rows(const MatrixSource& whole, Share rows) {
  MatrixSource part{.rows = rows.count, .cols = whole.cols};
  part.read = [read = whole.read, rows](int first, int count, DType dtype, void* out) {
    read(rows.first + first, count, dtype, out);
  };
  if (whole.scaling == Scaling::kRows || rows.first % kScaleRunRows == 0) {
    part.scaling = whole.scaling;
    part.scale = [scale = whole.scale, rows](int row, int block) {
      return scale(rows.first + row, block);
    };
  }
  if (whole.read_mx) {
    part.read_mx = [read = whole.read_mx, rows](int first, int count, uint8_t* codes,
                                                uint8_t* exponents) {
      read(rows.first + first, count, codes, exponents);
    };
  }
  if (whole.int4.read) {
    part.int4 = whole.int4;
    part.int4.read = [read = whole.int4.read, rows](int first, auto... rest) {
      read(rows.first + first, rest...);
    };
  }
  if (whole.read_int8) {
    part.read_int8 = [read = whole.read_int8, rows](int first, auto... rest) {
      read(rows.first + first, rest...);
    };
  }
  return part;
}

MatrixSource cut_columns(const MatrixSource& whole, Share cols) {
  if (cols.count == whole.cols) return whole;
  const size_t width = whole.cols;
  if (whole.int4.read) {
    const std::vector<Int4Column> all = int4_columns(whole.int4, whole.cols);
    return int4_matrix(whole.rows, cols.count,
                       int4_of_columns(whole.int4, std::span(all).subspan(cols.first, cols.count)));
  }
  if (whole.read_int8) {
    const auto read = [read_all = whole.read_int8, width, cols](int first, int rows, int8_t* codes,
                                                                float* scales) {
      std::vector<int8_t> all(rows * width);
      read_all(first, rows, all.data(), scales);
      copy_runs(all.data(), width, cols.first, cols.count, rows, codes);
    };
    return int8_matrix(whole.rows, cols.count, read);
  }
  MatrixSource part{.rows = whole.rows, .cols = cols.count};
  part.read = [read = whole.read, width, cols](int first, int rows, DType dtype, void* out) {
    const size_t size = size_of(dtype);
    std::vector<std::byte> chunk(size * width * std::min(rows, kChunkRows));
    for (int done = 0; done < rows; done += kChunkRows) {
      const int count = std::min(rows - done, kChunkRows);
      read(first + done, count, dtype, chunk.data());
      copy_runs(chunk.data(), size * width, size * cols.first, size * cols.count, count,
                static_cast<std::byte*>(out) + size * cols.count * done);
    }
  };
  if (whole.scaling == Scaling::kRows || cols.first % kFloat8Block == 0) {
    part.scaling = whole.scaling;
    const int first_block = whole.scaling == Scaling::kBlocks ? cols.first / kFloat8Block : 0;
    part.scale = [scale = whole.scale, first_block](int row, int block) {
      return scale(row, first_block + block);
    };
  }
  if (whole.read_mx && cols.first % kMxBlock == 0 && cols.count % kMxBlock == 0) {
    part.read_mx = [read = whole.read_mx, width, cols](int first, int rows, uint8_t* codes,
                                                       uint8_t* exponents) {
      std::vector<uint8_t> all_codes(rows * width / 2);
      std::vector<uint8_t> all_exponents(rows * width / kMxBlock);
      read(first, rows, all_codes.data(), all_exponents.data());
      copy_runs(all_codes.data(), width / 2, cols.first / 2, cols.count / 2, rows, codes);
      copy_runs(all_exponents.data(), width / kMxBlock, cols.first / kMxBlock,
                cols.count / kMxBlock, rows, exponents);
    };
  }
  return part;
}

}  // namespace warploom

// Weights in INT4 and INT8 as sources, and the ways to rearrange those in INT4 without loss.
#pragma once

#include <span>
#include <vector>

#include "backend/sources.h"

namespace warploom {

inline constexpr uint8_t kInt4Middle = 8;  // The zero of symmetric weights.

// Sources that give values too.
MatrixSource int4_matrix(int rows, int cols, Int4Source codes);
MatrixSource int8_matrix(int rows, int cols, decltype(MatrixSource::read_int8) read_int8);

// What an Int4Source's `read` writes.
struct Int4Rows {
  Int4Rows(const Int4Source& source, int first_row, int rows);

  std::vector<uint8_t> codes;
  std::vector<float> scales;
  std::vector<uint8_t> zeros;
};

// Where a column's code lies in a source, and whose scale and zero it takes.
struct Int4Column {
  int place = 0;
  int group = 0;
};

std::vector<Int4Column> int4_columns(const Int4Source& source, int cols);

// A weight of these columns of `from`. It reorders only if it must. Where their groups are not all
// whole units, each is padded and split into units.
Int4Source int4_of_columns(const Int4Source& from, std::span<const Int4Column> columns);

// The least form that weights of one width in these two can both take.
Int4Form common_form(const Int4Form& a, const Int4Form& b);
// Splits groups and appends empty places. `form` is its common form with the source's.
Int4Source reformed(const Int4Source& from, const Int4Form& form);

}  // namespace warploom

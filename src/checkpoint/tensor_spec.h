#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "backend/shares.h"

namespace warploom {

// One of several tensors that are stored as one. That has a further first dimension, of `slices`,
// and within a slice `period` tensors take turns, one output each.
struct TensorPart {
  int slice = 0;
  int slices = 1;
  int phase = 0;
  int period = 1;

  bool operator==(const TensorPart&) const = default;
};

// Where a part lies in a tensor, and the size of the whole.
struct TensorCut {
  int first_row = 0;
  int first_col = 0;
  int rows = 0;
  int cols = 0;

  bool operator==(const TensorCut&) const = default;
};

// A tensor that a model needs.
struct TensorSpec {
  enum class Kind {
    kMatrix,      // Stored as [rows, cols].
    kTransposed,  // Stored as [cols, rows].
    kTaps,        // Stored as [cols, 1, rows].
    kBias,        // Stored as [cols]; rows is 1.
    kScale,       // Likewise. As noise, it lies around one.
  };
  std::string name;
  Kind kind = Kind::kMatrix;
  int rows = 0;
  int cols = 0;
  std::optional<TensorPart> part;  // With kMatrix, its period is 1.
  std::optional<TensorCut> cut;    // With it, `rows` and `cols` are the part's.
  // As floats, it stands for `factor * stored + offset`.
  float factor = 1;
  float offset = 0;

  size_t values() const { return static_cast<size_t>(rows) * cols; }
  TensorSpec whole() const {
    return cut ? TensorSpec{name, kind, cut->rows, cut->cols, part, {}, factor, offset} : *this;
  }
  TensorSpec with_rows(Share own) const { return with(own, {0, cols}); }
  TensorSpec with_cols(Share own) const { return with({0, rows}, own); }
  TensorSpec with(Share own_rows, Share own_cols) const {
    TensorCut place = cut.value_or(TensorCut{0, 0, rows, cols});
    place.first_row += own_rows.first;
    place.first_col += own_cols.first;
    return {name, kind, own_rows.count, own_cols.count, part, place, factor, offset};
  }

  bool operator==(const TensorSpec&) const = default;
};

}  // namespace warploom

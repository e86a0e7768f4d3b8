#pragma once

#include <cstddef>
#include <optional>
#include <string>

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

// Where a rank's part lies in a tensor, and the size of the whole.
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
    kBias,        // Stored as [cols]; rows is 1.
    kScale,       // Likewise. As noise, it lies around one.
  };
  std::string name;
  Kind kind = Kind::kMatrix;
  int rows = 0;
  int cols = 0;
  std::optional<TensorPart> part;  // Only of kTransposed and kBias.
  std::optional<TensorCut> cut;    // With it, `rows` and `cols` are the part's.

  size_t values() const { return static_cast<size_t>(rows) * cols; }
  TensorSpec whole() const {
    return cut ? TensorSpec{name, kind, cut->rows, cut->cols, part} : *this;
  }

  bool operator==(const TensorSpec&) const = default;
};

}  // namespace warploom

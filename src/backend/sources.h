// Weights on their way into a back end.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "backend/activation.h"
#include "backend/quantization.h"
#include "backend/shares.h"
#include "base/dtype.h"

namespace warploom {

struct GpuRows {
  const std::byte* data = nullptr;  // Null if they are on the host.
  size_t stride_bytes = 0;
  DType dtype = DType::kBFloat16;
};

// A weight's rows in INT4.
struct Int4Source {
  Int4Form form;
  // If it reorders: the column of each place, or -1 for one whose input is zero.
  std::shared_ptr<const std::vector<int32_t>> order;
  // codes: [rows, places / 2], with the even place's in the low half of a byte
  // scales, zeros: [rows, groups]
  std::function<void(int first_row, int rows, uint8_t* codes, float* scales, uint8_t* zeros)> read;
};

// A weight that has not been loaded yet. `read` writes whole rows, densely, in the dtype asked for;
// several threads may call it at once.
struct MatrixSource {
  int rows = 0;
  int cols = 0;
  std::function<void(int first_row, int rows, DType dtype, void* out)> read;
  // Set if the weight is stored in FP8. `read` then gives its codes if asked for DType::kFloat8,
  // and codes times scales if asked for another. With Scaling::kRows, `block` is 0; with kBlocks it
  // counts kFloat8Block columns, and each aligned run of kScaleRunRows rows has the same scales.
  Scaling scaling = Scaling::kNone;
  std::function<float(int row, int block)> scale;
  // Set if the weight is stored in MXFP4, which `read` gives as values. `cols` is then a multiple
  // of kMxBlock. codes: [rows, cols / 2]; exponents: [rows, cols / kMxBlock]
  std::function<void(int first_row, int rows, uint8_t* codes, uint8_t* exponents)> read_mx;
  // May be set. Where a row lies on a GPU, with those after it that are of the same tensor.
  std::function<GpuRows(int row)> on_gpu;
  // Its `read` is set if the weight is in INT4, and this if it is stored in INT8 with a scale for
  // each row. `read` above gives either as values.
  Int4Source int4;
  std::function<void(int first_row, int rows, int8_t* codes, float* scales)> read_int8;
};

// y = activation(x W^T + bias). When gated, the first half of W's rows is the gate and the second
// the up projection: y = activation(gate) * up, half as wide.
struct LinearSource {
  MatrixSource weight;      // [outputs, inputs]
  std::vector<float> bias;  // [outputs], or empty.
  Activation activation = Activation::kNone;
  bool gated = false;
  // How the back end holds it. kFloat8 and kInt8 keep the codes and scales of a weight that has
  // them. kInt4 is only for a weight that comes so, and kMxFloat4 for experts that do.
  Quantization quantization = Quantization::kNone;
  // If not gated: y is added to a Role::kHidden matrix, perhaps after rounding to its dtype. So is
  // the y of every other tensor rank, in rank order.
  bool adds = false;
  int adaptable_parts = 0;  // How many projections are fused in it, if adapters may change it.
  // In order: the rows that Backend::repack is to leave as they are. If gated, whole halves.
  std::vector<Share> kept_rows;
  std::vector<Share> kept_biases;

  bool gives_row(int row) const;
  bool gives_bias(int row) const;
  std::vector<Share> given_among(Share rows) const;
};

// What an adapter adds to a Linear before its activation: (x down^T) up^T.
struct LowRank {
  // A block of `up`, which is zero elsewhere. They follow each other in rows and in ranks.
  struct Part {
    Share rows;
    Share ranks;
  };

  MatrixSource down;  // [rank, inputs]
  MatrixSource up;    // [the rows of the Linear's source, rank]
  std::vector<Part> parts;
};

// Of floats [rows, cols], which it owns.
MatrixSource source_of(std::vector<float> values, int rows, int cols);

}  // namespace warploom

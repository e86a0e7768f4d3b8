// Weights stored in MXFP4, as gpt-oss's experts are. Two tensors of bytes take the place of one
// that is stacked and transposed, and are not transposed themselves:
//
//   NAME_blocks  [slices, outputs, inputs / kMxBlock, kMxBlock / 2]  the codes
//   NAME_scales  [slices, outputs, inputs / kMxBlock]                the exponents
#pragma once

#include "backend/backend.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/tensor_spec.h"

namespace warploom {

inline constexpr const char* kMxCodesSuffix = "_blocks";
inline constexpr const char* kMxExponentsSuffix = "_scales";

// A source that gives values too.
MatrixSource mx_matrix(int rows, int cols, decltype(MatrixSource::read_mx) read_mx);

// Throws InputError for another dtype or shape. The exponents are a seventeenth of the model, so
// they are checked only as they are read.
MatrixSource stored_mx_matrix(const TensorSpec& tensor, const StoredTensor& codes,
                              const StoredTensor& exponents);

}  // namespace warploom

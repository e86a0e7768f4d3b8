// Weights stored as one tensor of floats, whose shape has been checked.
#pragma once

#include "backend/sources.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/tensor_spec.h"

namespace warploom {

// The most of a file that one reader keeps resident.
inline constexpr size_t kChunkBytes = size_t{4} << 20;

// Throws InputError for one that the tensor may not have.
DType dtype_of(const TensorSpec& tensor, const StoredTensor& stored);

MatrixSource dense_matrix(const TensorSpec& tensor, const StoredTensor& stored);
// It touches no more of a row than the pages of its columns.
MatrixSource dense_columns(const TensorSpec& tensor, const StoredTensor& stored, Share cols);
MatrixSource transposed_matrix(const TensorSpec& tensor, const StoredTensor& stored);

}  // namespace warploom

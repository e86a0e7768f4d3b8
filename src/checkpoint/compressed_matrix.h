// A matrix as the tensors that compressed-tensors stores: see integer_weights.h.
#pragma once

#include <string>

#include "backend/sources.h"
#include "base/thread_pool.h"
#include "checkpoint/safetensors_writer.h"

namespace warploom {

// 8 bits have a scale for each row, and are symmetric.
struct CompressedScheme {
  Quantization quantization = Quantization::kNone;
  bool packed = false;  // In words. Always so in INT4, and never in FP8.
  int group = 0;
  bool symmetric = true;

  bool operator==(const CompressedScheme&) const = default;
};

// `name` is the stored weight's. Writing converts the whole matrix in memory, on `threads`, and
// throws InputError for a value that is not finite.
PlannedTensors compressed_matrix(const std::string& name, const MatrixSource& source,
                                 const CompressedScheme& scheme, DType scales_dtype,
                                 ThreadPool& threads);

}  // namespace warploom

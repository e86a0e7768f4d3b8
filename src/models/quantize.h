// Writes a model as a compressed-tensors checkpoint.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>

#include "backend/quantization.h"

namespace warploom {

struct QuantizeOptions {
  Quantization quantization = Quantization::kInt4;  // Or kFloat8 or kInt8.
  int threads = 1;
  size_t shard_bytes = 0;
  // Called as the weights are written. It may throw to give up.
  std::function<void(size_t done_bytes, size_t total_bytes)> progress = [](size_t, size_t) {};
};

// Throws InputError if `output` exists. Worth calling before a download.
void check_quantize_output(const std::filesystem::path& output);

// `output` appears only once it is complete. Throws InputError for a model that has no such form.
void quantize_model(const std::filesystem::path& folder, const std::filesystem::path& output,
                    const QuantizeOptions& options);

}  // namespace warploom

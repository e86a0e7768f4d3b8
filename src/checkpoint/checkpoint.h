#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "checkpoint/float8_weights.h"
#include "checkpoint/safetensors.h"

namespace warploom {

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

  size_t values() const { return static_cast<size_t>(rows) * cols; }
};

// Where a family's files may differ from the tensors that it asks for.
struct NamingRules {
  std::string optional_prefix;                // A model saved without its head lacks it.
  std::vector<std::string> ignored_suffixes;  // Of buffers that older writers saved.
};

// A model's weights by name: a folder of safetensors, or noise. A call that needs a tensor throws
// InputError if it is missing or has another shape or an unsupported dtype. A matrix in FP8 comes
// with its scales, which the caller need not name.
class Checkpoint {
 public:
  Checkpoint(const std::filesystem::path& folder, NamingRules naming);
  // Holds no tensor, yet serves any: those that `float8` names as if they were stored in FP8.
  static Checkpoint noise(std::map<std::string, Scaling> float8 = {});

  bool holds(const TensorSpec& tensor) const;
  bool is_float8(const TensorSpec& tensor) const;
  bool same_bytes(const TensorSpec& a, const TensorSpec& b) const;

  // Throws InputError unless the files hold exactly these tensors.
  void account_for(std::span<const TensorSpec> tensors) const;
  // The dtype of most values, leaving out FP8 and its scales. None for noise.
  std::optional<DType> main_dtype() const;

  // The source may outlive the checkpoint. What it has read does not stay resident.
  MatrixSource matrix(const TensorSpec& tensor) const;
  std::vector<float> floats(const TensorSpec& tensor) const;

 private:
  Checkpoint() = default;

  const StoredTensor* find(const std::string& name) const;
  const StoredTensor& get(const TensorSpec& tensor) const;
  std::string scales_name(const TensorSpec& tensor) const;
  WeightScales scales(const TensorSpec& tensor) const;

  bool is_noise_ = false;
  std::map<std::string, Scaling> float8_noise_;
  std::filesystem::path folder_;
  NamingRules naming_;
  StoredTensors stored_;
};

}  // namespace warploom

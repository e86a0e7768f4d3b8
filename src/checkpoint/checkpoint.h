#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "backend/backend.h"
#include "checkpoint/float8_weights.h"
#include "checkpoint/noise.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/tensor_spec.h"

namespace warploom {

// What only a config can say about the tensors of INT4 weights.
struct PackingRules {
  int group = 0;               // Needed where it does not divide the width.
  bool zeros_less_one = true;  // GPTQ stores them so, but for `gptq_v2`.
};

// Where a family's files may differ from the tensors that it asks for.
struct NamingRules {
  std::string optional_prefix;                // A model saved without its head lacks it.
  std::vector<std::string> ignored_suffixes;  // Of buffers that older writers saved.
  std::vector<std::string> ignored_prefixes;  // Of modules that the decoder does not run.
  // Where a multimodal model keeps its text model: a stored prefix, and what stands for it.
  std::vector<std::pair<std::string, std::string>> renamed_prefixes;
  PackingRules packing;

  // What the model calls a stored tensor. None if it is ignored.
  std::optional<std::string> own_name(std::string stored) const;
};

// A model's weights by name: a folder of safetensors, or noise. A call that needs a tensor throws
// InputError if it is missing or has another shape or an unsupported dtype. A quantized matrix
// comes from all of its tensors, which the caller need not name.
class Checkpoint {
 public:
  Checkpoint(const std::filesystem::path& folder, NamingRules naming);
  Checkpoint(std::filesystem::path origin, StoredTensors tensors, NamingRules naming);
  // Holds no tensor, yet serves any: in the form that `forms` gives its name, or the default.
  static Checkpoint noise(std::map<std::string, NoiseForm> forms = {});

  bool holds(const TensorSpec& tensor) const;
  bool is_float8(const TensorSpec& tensor) const;
  bool is_mxfp4(const TensorSpec& tensor) const;
  bool is_integer(const TensorSpec& tensor) const;  // INT4 or INT8.
  bool same_bytes(const TensorSpec& a, const TensorSpec& b) const;
  // With its scales. Where both are there, `to` stays as it is.
  void rename(const std::string& from, const std::string& to);

  // Throws InputError unless the files hold exactly these tensors, and perhaps empty ones.
  void account_for(std::span<const TensorSpec> tensors) const;
  // The dtype of most values, leaving out codes and their scales. None for noise.
  std::optional<DType> main_dtype() const;
  // Of a few values of every tensor, whatever files hold them.
  uint64_t digest() const;
  // For after the weights have been read. As in safetensors.h.
  void check_unchanged() const { warploom::check_unchanged(stored_); }

  // The source may outlive the checkpoint. What it has read does not stay resident.
  MatrixSource matrix(const TensorSpec& tensor) const;
  std::vector<float> floats(const TensorSpec& tensor) const;

 private:
  Checkpoint() = default;

  const StoredTensor* find(const std::string& name) const;
  const StoredTensor& get(const std::string& name) const;
  const StoredTensor& get(const TensorSpec& tensor) const;  // With its dtype and shape checked.
  StoredTensor slice_of(const TensorSpec& tensor) const;    // Likewise, but only its own bytes.
  MatrixSource whole_matrix(const TensorSpec& tensor) const;
  MatrixSource columns(const TensorSpec& tensor, Share cols) const;
  std::string scales_name(const TensorSpec& tensor) const;
  WeightScales scales(const TensorSpec& tensor) const;
  NoiseForm noise_form(const TensorSpec& tensor) const;

  bool is_noise_ = false;
  std::map<std::string, NoiseForm> noise_forms_;
  std::filesystem::path folder_;
  NamingRules naming_;
  StoredTensors stored_;
};

}  // namespace warploom

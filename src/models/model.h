#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "layers/decoder.h"
#include "models/schema.h"

namespace warploom {

struct Footprint {
  size_t parameters = 0;
  size_t bytes = 0;
};

struct IntegerSizes {
  size_t int8_parameters = 0;  // These three are of the layers' matrices.
  Footprint int4;
  Footprint converted;  // What `--quantization int4` makes of the others.
  Footprint head;       // It has bytes only if it is stored as integers.
  int int4_group = 0;   // The largest.
};

struct ModelInfo {
  std::string family;  // `model_type`
  int vocabulary = 0;
  int max_positions = 0;
  CacheSpec cache;
  int query_heads = 0;
  ExpertsShape experts;
  int extra_operations = 0;               // As in BackendOptions.
  DType stored_dtype = DType::kBFloat16;  // Of most weights; the config's, with random weights.
  size_t parameters = 0;                  // Tied weights count once.
  size_t layer_parameters = 0;            // Of those, in the layers' matrices.
  size_t float8_parameters = 0;           // And of those, stored in FP8,
  size_t mxfp4_parameters = 0;            // in MXFP4
  IntegerSizes integers;                  // or as integers.
  std::vector<TokenId> end_tokens;        // From config.json and generation_config.json.
  SamplingParams default_sampling;        // From generation_config.json.
  bool outgrows_float16 = false;
  bool has_position_table = false;     // So it cannot run past max_positions at all.
  std::vector<TokenId> target_tokens;  // Of a draft head with a vocabulary of its own.

  bool has_plain_layers() const { return extra_operations == 0; }
};

// A checkpoint folder, opened and checked against its family. No weight has been read yet.
class Model {
 public:
  // Throws InputError for anything missing, cut, left over or unsupported. With `random_weights`
  // only config.json is needed. `context_tokens` is as in ModelSpec.
  Model(const std::filesystem::path& folder, bool random_weights,
        std::optional<int> context_tokens = {});
  ~Model();
  Model(Model&&) noexcept;
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  const ModelInfo& info() const;
  ModelSchema schema() const;
  const Checkpoint& checkpoint() const;
  // Tells a model from others of its shape: by config.json, and by a sample of its weights.
  uint64_t digest() const;

  // As in layers/shard.h. A shard's sizes are its own, but for its vocabulary and experts.
  void check(const Parallelism& parallelism) const;
  Model shard(const Peers& peers) const;

  // Draft heads for this model, which is no pipeline's stage. They are whole, even if it is a
  // shard.
  Model eagle3_head(const std::filesystem::path& folder, bool random_weights) const;
  Model mtp_head(bool random_weights) const;

  // The decoder does not need the Model afterwards. `target` is as in Decoder.
  std::unique_ptr<Decoder> load(Backend& backend, Conversion conversion,
                                Decoder* target = nullptr) const;

 private:
  struct Opened;
  explicit Model(std::unique_ptr<Opened> opened);
  static Model measured(Opened part);

  std::unique_ptr<Opened> opened_;
};

}  // namespace warploom

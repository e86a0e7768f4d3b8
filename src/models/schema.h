#pragma once

#include <filesystem>
#include <set>
#include <string>

#include "checkpoint/checkpoint.h"
#include "layers/model_spec.h"

namespace warploom {

// Which tensors a loaded model has, without its files: what new weights are checked against.
class ModelSchema {
 public:
  // `twin` is the other name of an embedding that is also the head.
  ModelSchema(ModelSpec spec, std::string twin) : spec_(std::move(spec)), twin_(std::move(twin)) {}

  const ModelSpec& spec() const { return spec_; }
  std::set<std::string> names() const;
  std::set<std::string> names_in(const Checkpoint& update) const;

  // Both give tensors under the model's own names, and throw InputError for one that does not fit.
  Checkpoint open_update(const std::filesystem::path& folder) const;  // It must have all,
  Checkpoint open_update(StoredTensors tensors) const;                // and these may be any.

 private:
  void settle_twins(Checkpoint& update) const;

  ModelSpec spec_;
  std::string twin_;
};

}  // namespace warploom

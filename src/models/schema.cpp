#include "models/schema.h"

#include "base/error.h"
#include "models/model.h"

namespace warploom {

std::set<std::string> ModelSchema::names() const {
  std::set<std::string> names;
  for (const TensorSpec& tensor : tensors_of(spec_)) names.insert(tensor.name);
  return names;
}

std::set<std::string> ModelSchema::names_in(const Checkpoint& update) const {
  std::set<std::string> names;
  for (const TensorSpec& tensor : tensors_of(spec_)) {
    if (update.holds(tensor)) names.insert(tensor.name);
  }
  return names;
}

Checkpoint ModelSchema::open_update(const std::filesystem::path& folder) const {
  const Model model(folder, false);
  const ModelSchema other = model.schema();
  ModelShape shape = other.spec_.shape;
  // Where it matters, a tensor or the RoPE shows it.
  shape.max_positions = spec_.shape.max_positions;
  if (shape != spec_.shape || other.spec_.layers != spec_.layers ||
      other.spec_.rope != spec_.rope || other.spec_.sliding_rope != spec_.sliding_rope ||
      other.spec_.logit_cap != spec_.logit_cap || other.spec_.final_norm != spec_.final_norm) {
    throw InputError(
        "{} describes other layers or sizes than those that are loaded; an update changes weights "
        "only, so start a new engine for this model",
        (folder / "config.json").string());
  }
  Checkpoint update = model.checkpoint();
  settle_twins(update);
  update.account_for(tensors_of(spec_));
  return update;
}

Checkpoint ModelSchema::open_update(StoredTensors tensors) const {
  Checkpoint update(kBorrowedOrigin, std::move(tensors), spec_.naming);
  settle_twins(update);
  std::vector<TensorSpec> given = tensors_of(spec_);
  std::erase_if(given, [&](const TensorSpec& tensor) { return !update.holds(tensor); });
  update.account_for(given);
  return update;
}

void ModelSchema::settle_twins(Checkpoint& update) const {
  if (!spec_.tied) return;
  const TensorSpec& own = spec_.token_embedding;
  TensorSpec twin = own;
  twin.name = twin_;
  if (update.holds(own) && update.holds(twin) && !update.same_bytes(own, twin)) {
    throw InputError("{} and {} differ, but the loaded model ties them; give one of the two",
                     own.name, twin.name);
  }
  update.rename(twin.name, own.name);
}

}  // namespace warploom

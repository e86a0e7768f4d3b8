#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "engine/text_engine.h"
#include "transfer/transfer.h"

namespace warploom {

struct ModelSource {
  EngineOptions engine;
  std::string id;            // The folder or Hub id, as the user gave it.
  std::string name;          // What clients ask for.
  bool any_name = false;     // As in TGI and Nitro, whose clients may send any `model`.
  bool from_nitro = false;   // Nitro's route loaded it, so chats follow Nitro's conventions.
  TransferOptions transfer;  // With EngineOptions::handover.
  std::optional<WeightUpdate> update;  // To make before it serves.
};

struct ServedModel {
  explicit ServedModel(ModelSource from);  // Loads it, or throws InputError.

  // The adapter that `asked` names, or "" if it may stand for the model itself. Otherwise it throws
  // the 404 for the field "model".
  std::string adapter_for(std::string_view asked) const;
  void check_adapter_name(const std::string& name) const;  // Throws FieldError.

  const ModelSource source;
  TextEngine text;
  const std::unique_ptr<Transfer> transfer;  // Null without EngineOptions::handover.
  const int64_t created;                     // In Unix seconds.
};

}  // namespace warploom

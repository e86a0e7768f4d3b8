#pragma once

#include <memory>

#include "backend/backend.h"
#include "engine/engine.h"
#include "layers/decoder.h"
#include "scheduler/scheduler.h"

namespace warploom {

// A model on its device, with its cache, ready for steps.
struct LoadedModel {
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Decoder> decoder;
  EngineInfo info;
  SchedulerOptions scheduling;
};

// Chooses the device and whatever else the options leave open.
LoadedModel load_model(const EngineOptions& options);

}  // namespace warploom

#pragma once

#include "engine/engine.h"
#include "engine/worker.h"
#include "scheduler/scheduler.h"

namespace warploom {

// A model on its devices, with its cache, ready for steps.
struct LoadedModel {
  Worker worker;  // It owns them.
  EngineInfo info;
  SchedulerOptions scheduling;
};

LoadedModel load_model(const EngineOptions& options);

}  // namespace warploom

#pragma once

#include <string>

#include "engine/engine.h"
#include "text/hub.h"

namespace warploom {

// The options with the folders of the model `name` and of its drafter, each found as by
// resolve_model. A config that cannot run is refused before any weights come.
EngineOptions with_folders(EngineOptions options, const std::string& name,
                           const DownloadSink& progress = {}, const std::string& revision = {});

}  // namespace warploom

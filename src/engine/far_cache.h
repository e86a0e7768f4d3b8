// The cache of a rank in another process, reached by messages on Channel::kPages.
#pragma once

#include <memory>

#include "backend/cache_port.h"
#include "comm/mesh.h"

namespace warploom {

// In the engine's process, for a rank that runs `serve_cache`.
std::unique_ptr<CachePort> reach_cache(Mesh& mesh, int rank);

// In the rank's process. Returns once that port is destroyed.
void serve_cache(Mesh& mesh, int rank, CachePort& port);

}  // namespace warploom

// The cache of a rank in another process, reached by messages on Channel::kPages.
#pragma once

#include <memory>
#include <vector>

#include "backend/cache_port.h"
#include "comm/mesh.h"

namespace warploom {

using CachePorts = std::vector<std::unique_ptr<CachePort>>;

// In the engine's process, for a rank that runs `serve_cache`. One thread at a time uses them all.
CachePorts reach_cache(Mesh& mesh, int rank);

// In the rank's process. Returns once those ports are destroyed.
void serve_cache(Mesh& mesh, int rank, const CachePorts& ports);

}  // namespace warploom

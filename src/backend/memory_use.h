#pragma once

#include <cstddef>

#include "backend/backend.h"

namespace warploom {

// In bytes, of all but the cache and the states.
struct MemoryUse {
  size_t weights = 0;
  size_t scratch = 0;  // Activations, buffers, graphs, and what the device's allocator wastes.
};

class MeteredBackend : public Backend {
 public:
  virtual MemoryUse memory_use() const = 0;  // Before `start`, but with what that will take.
};

}  // namespace warploom

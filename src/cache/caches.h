#pragma once

#include <optional>

#include "backend/whole_cache.h"

namespace warploom {

// All that a model keeps of its sequences, for the one thread that copies it.
struct Caches {
  WholeCache pages;
  std::optional<WholeCache> states;  // If any layer is recurrent. Its pages are states.
};

}  // namespace warploom

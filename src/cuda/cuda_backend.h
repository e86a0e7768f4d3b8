#pragma once

#include <memory>

#include "backend/memory_use.h"

namespace warploom {

std::unique_ptr<MeteredBackend> make_cuda_backend(const BackendOptions& options);

}  // namespace warploom

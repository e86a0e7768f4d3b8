#pragma once

#include <span>

namespace warploom::cuda {

// A compressed fatbin for each file of kernels. The build generates the definition.
std::span<const void* const> kernel_images();

}  // namespace warploom::cuda

// Plans a GPU's memory without one.
#pragma once

#include <memory>
#include <string>

#include "backend/memory_use.h"
#include "cuda/kernel_sets.h"

namespace warploom {

struct GpuCard {
  std::string name;
  size_t total_bytes = 0;  // As cuMemGetInfo gives it.
  size_t free_bytes = 0;   // Once the process has its context.
  GpuShape shape;
};

GpuCard visible_card(int gpu);  // As it is now.

// One that nothing else uses.
inline GpuCard idle_card(std::string name, size_t total_bytes) {
  constexpr size_t kContextBytes = size_t{768} << 20;  // It counts only near a utilization of 1.
  return {std::move(name), total_bytes,
          total_bytes > kContextBytes ? total_bytes - kContextBytes : 0};
}

// What one rank's sizers have taken of its card.
struct CardLedger {
  GpuCard card;
  size_t taken_bytes = 0;
};

// For start-up alone: it counts what make_cuda_backend's would allocate, and refuses what that
// would refuse. It reads no matrix. Its `free_bytes` is a floor. The ledger must outlive it.
std::unique_ptr<MeteredBackend> make_cuda_sizer(const BackendOptions& options, CardLedger& ledger);

}  // namespace warploom

#include "cuda/ops/regions.h"

#include <map>
#include <mutex>
#include <optional>

#include "base/error.h"
#include "cuda/region.h"

namespace warploom {
namespace {

struct Regions {
  std::mutex mutex;
  std::map<int32_t, std::map<int, cuda::Region>> on_gpus;
  std::map<void*, cuda::Region*> owners;
};

// Never destroyed, as PyTorch frees its pools while the process ends.
Regions& regions() {
  static auto* const all = new Regions;
  return *all;
}

thread_local std::optional<int32_t> entered_region;

}  // namespace

void run_on_region(const RegionCall& call) {
  using Verb = RegionCall::Verb;
  if (call.verb == Verb::kEnter) entered_region = call.region;
  if (call.verb == Verb::kLeave) entered_region.reset();
  const std::scoped_lock lock(regions().mutex);
  for (auto& [gpu, region] : regions().on_gpus[call.region]) {
    if (call.verb == Verb::kPause) region.pause(call.keeps_contents);
    if (call.verb == Verb::kResume) region.resume();
  }
}

void* allocate_in_region(size_t bytes, int gpu) {
  if (!entered_region) throw Error("memory was asked of a region that the thread has not entered");
  const std::scoped_lock lock(regions().mutex);
  cuda::Region& region =
      regions().on_gpus[*entered_region].try_emplace(gpu, gpu, true).first->second;
  void* memory = region.allocate(bytes);
  regions().owners[memory] = &region;
  return memory;
}

void free_in_region(void* memory) {
  const std::scoped_lock lock(regions().mutex);
  if (const auto node = regions().owners.extract(memory)) {
    node.mapped()->free(static_cast<std::byte*>(memory));
  }
}

}  // namespace warploom

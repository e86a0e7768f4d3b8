#include "cuda/delta_rules.h"

#include "base/error.h"

namespace warploom::cuda {

void DeltaRules::check(const DeltaShape&) {
  throw InputError("the GPU does not run recurrent layers; pass --device cpu");
}

size_t DeltaRules::scratch_bytes(const BackendOptions&) { return 0; }

DeltaRules::DeltaRules(Stream&, const BackendOptions& options, int, Region&) {
  check(options.cache.delta);
}

CacheMemory DeltaRules::memory() const { return {}; }

void DeltaRules::launch(Stream&, const DeviceStep*, GraphShape, const DeltaCall&) const {}

}  // namespace warploom::cuda

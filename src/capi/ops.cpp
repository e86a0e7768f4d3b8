#include "capi/boundary.h"
#include "cuda/ops/regions.h"
#include "cuda/ops/run.h"

warploom_error* warploom_private_op(const warploom::OpCall* call) {
  return warploom::capi::guard([&] { warploom::run_op(*call); });
}

warploom_error* warploom_private_region(const warploom::RegionCall* call) {
  return warploom::capi::guard([&] { warploom::run_on_region(*call); });
}

// PyTorch takes null for a full GPU, frees what it has cached, and asks again.
void* warploom_private_allocate(size_t bytes, int gpu, void* /*stream*/) {
  void* memory = nullptr;
  warploom_error_free(
      warploom::capi::guard([&] { memory = warploom::allocate_in_region(bytes, gpu); }));
  return memory;
}

void warploom_private_free(void* memory, size_t /*bytes*/, int /*gpu*/, void* /*stream*/) {
  warploom_error_free(warploom::capi::guard([&] { warploom::free_in_region(memory); }));
}

#include "engine/upkeep.h"

#include <memory>
#include <mutex>
#include <set>

#include "base/error.h"
#include "base/excerpt.h"
#include "base/os.h"
#include "cuda/devices.h"

namespace warploom {
namespace {

// The host's copy takes memory only if a back end asks for it.
void leave_on_gpu(StoredTensor& tensor, int gpu) {
  struct Copy {
    HostMemory memory;
    std::once_flag fetched;
  };
  const size_t bytes = tensor.bytes.size();
  const auto copy = std::make_shared<Copy>();
  copy->memory = HostMemory(bytes, HostMemory::Pages::kSmall);
  tensor.on_gpu = tensor.bytes.data();
  tensor.bytes = {copy->memory.data(), bytes};
  tensor.fetch = [copy, gpu, from = tensor.on_gpu, bytes] {
    std::call_once(copy->fetched, [&] { copy_from_gpu(gpu, from, {copy->memory.data(), bytes}); });
  };
}

}  // namespace

StoredTensors borrow_tensors(const std::vector<WeightTensor>& tensors) {
  StoredTensors stored;
  std::set<int> gpus;
  for (const auto& [name, dtype, shape, data, gpu] : tensors) {
    const auto [entry, is_new] = stored.emplace(
        name, borrow_tensor(name, dtype, shape, static_cast<const std::byte*>(data)));
    if (!is_new) throw InputError("{} is given twice", excerpt(name));
    if (!gpu || entry->second.bytes.empty()) continue;
    if (gpus.insert(*gpu).second) wait_for_gpu(*gpu);
    leave_on_gpu(entry->second, *gpu);
  }
  return stored;
}

}  // namespace warploom

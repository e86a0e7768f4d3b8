#include "cuda/region.h"

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/math.h"

namespace warploom::cuda {
namespace {

CUmemAllocationProp memory_of(int gpu) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = gpu;
  return properties;
}

size_t granularity_of(int gpu) {
  const CUmemAllocationProp properties = memory_of(gpu);
  size_t bytes = 0;
  check(driver().cuMemGetAllocationGranularity(&bytes, &properties,
                                               CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  return bytes;
}

// Page tables take memory too, so any step of mapping can run short.
bool had_room(CUresult result, std::source_location where = std::source_location::current()) {
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return false;
  check(result, where);
  return true;
}

}  // namespace

Region::~Region() {
  try {
    while (!blocks_.empty()) free(blocks_.begin()->first);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): whatever broke the context has said so.
  }
}

std::byte* Region::allocate(size_t bytes) {
  const ContextScope context(gpu_);
  if (!can_pause_) {
    DeviceMemory fixed = allocate_device(bytes);
    std::byte* memory = fixed.get();
    blocks_[memory] = {bytes, std::move(fixed)};
    return memory;
  }
  bytes = round_up(bytes, granularity_of(gpu_));
  CUdeviceptr address = 0;
  check(driver().cuMemAddressReserve(&address, bytes, 0, 0, 0));
  auto* memory = reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
  blocks_[memory] = {bytes};
  try {
    if (!map(memory, blocks_[memory])) refuse_allocation(bytes);
  } catch (const Error&) {
    free(memory);
    throw;
  }
  return memory;
}

void Region::free(std::byte* memory) {
  const ContextScope context(gpu_);
  auto node = blocks_.extract(memory);
  Block& block = node.mapped();
  if (block.fixed) return;
  check(driver().cuCtxSynchronize());  // Unlike cuMemFree, unmapping does not wait.
  unmap(memory, block);
  check(driver().cuMemAddressFree(address_of(memory), block.bytes));
}

void Region::pause(bool keeps_contents) {
  const ContextScope context(gpu_);
  check(driver().cuCtxSynchronize());
  for (auto& [memory, block] : blocks_) {
    if (!keeps_contents) block.parked.reset();
    if (!keeps_contents || !block.is_mapped) continue;
    if (!block.parked) block.parked = allocate_pinned(block.bytes);
    check(driver().cuMemcpyDtoHAsync(block.parked.get(), address_of(memory), block.bytes, nullptr));
  }
  check(driver().cuCtxSynchronize());
  for (auto& [memory, block] : blocks_) unmap(memory, block);
}

// Each block is filled while the later ones are mapped, and zeros go beside the copies.
void Region::resume(std::span<Region* const> regions) {
  const Region& first = *regions.front();
  const ContextScope context(first.gpu_);
  std::vector<std::pair<std::byte*, Block*>> paused;
  size_t bytes = 0;
  for (Region* region : regions) {
    for (auto& [memory, block] : region->blocks_) {
      if (block.fixed || block.is_mapped) continue;
      paused.emplace_back(memory, &block);
      bytes += block.bytes;
    }
  }
  CUstream zeros = nullptr;
  const bool has_stream = had_room(driver().cuStreamCreate(&zeros, CU_STREAM_NON_BLOCKING));
  const std::unique_ptr<CUstream_st, Release> owner(zeros);
  const bool fits =
      has_stream && std::ranges::all_of(paused, [&](const auto& entry) {
        const auto [memory, block] = entry;
        if (!first.map(memory, *block)) return false;
        check(block->parked ? driver().cuMemcpyHtoDAsync(address_of(memory), block->parked.get(),
                                                         block->bytes, nullptr)
                            : driver().cuMemsetD8Async(address_of(memory), 0, block->bytes, zeros));
        return true;
      });
  check(driver().cuCtxSynchronize());
  if (fits) return;
  for (const auto& [memory, block] : paused) unmap(memory, *block);
  size_t free = 0;
  size_t total = 0;
  check(driver().cuMemGetInfo(&free, &total));
  throw UnavailableError("{:.2f} GB of GPU {}'s memory are needed, and {:.2f} GB are free",
                         static_cast<double>(bytes) / 1e9, first.gpu_,
                         static_cast<double>(free) / 1e9);
}

bool Region::map(std::byte* memory, Block& block) const {
  const CUmemAllocationProp properties = memory_of(gpu_);
  CUmemGenericAllocationHandle handle = 0;
  if (!had_room(driver().cuMemCreate(&handle, block.bytes, &properties, 0))) return false;
  const CUresult mapped = driver().cuMemMap(address_of(memory), block.bytes, 0, handle, 0);
  check(driver().cuMemRelease(handle));  // The mapping is its only owner from here.
  if (!had_room(mapped)) return false;
  block.is_mapped = true;
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  return had_room(driver().cuMemSetAccess(address_of(memory), block.bytes, &access, 1));
}

void Region::unmap(std::byte* memory, Block& block) {
  if (std::exchange(block.is_mapped, false)) {
    check(driver().cuMemUnmap(address_of(memory), block.bytes));
  }
}

}  // namespace warploom::cuda

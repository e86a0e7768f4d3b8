#include "backend/cache_port.h"

#include <cstring>

#include "base/os.h"

namespace warploom {

void copy_on_host(const StridedCopy& runs) {
  for (size_t i = 0; i < runs.count; ++i) {
    std::memcpy(static_cast<std::byte*>(runs.to) + i * runs.to_stride,
                static_cast<const std::byte*>(runs.from) + i * runs.from_stride, runs.bytes);
  }
}

StridedCopy LayerMemory::runs_of(const PageCopy& copy, size_t index) const {
  const size_t parts = format.parts;
  const size_t bytes = format.run_bytes();
  std::byte* cached = data + page_stride * copy.pages[index];
  std::byte* host = copy.host + index * parts * copy.stride;
  if (copy.way == PageCopy::Way::kToHost) return {host, copy.stride, cached, bytes, bytes, parts};
  return {cached, bytes, host, copy.stride, bytes, parts};
}

std::vector<PageFormat> formats_of(const CacheMemory& memory) {
  std::vector<PageFormat> formats;
  for (const LayerMemory& layer : memory) formats.push_back(layer.format);
  return formats;
}

std::shared_ptr<std::byte> CachePort::allocate_staging(size_t bytes) {
  const auto memory = std::make_shared<HostMemory>(bytes, HostMemory::Pages::kSmall);
  return {memory, memory->data()};
}

}  // namespace warploom

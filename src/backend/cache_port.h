// How a second thread copies pages of a back end's cache while steps run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/step.h"

namespace warploom {

// `count` runs of `bytes` each, on the host or a device.
struct StridedCopy {
  void* to;
  size_t to_stride;
  const void* from;
  size_t from_stride;
  size_t bytes;
  size_t count;
};

void copy_on_host(const StridedCopy& runs);

// One layer of a page is [parts, kv_heads, part_bytes].
struct PageFormat {
  std::string name;  // Of the order of the bytes within a part.
  int parts = 1;
  int kv_heads = 0;
  size_t part_bytes = 0;

  size_t run_bytes() const { return part_bytes * kv_heads; }  // One part of all heads.
};

// One layer of some pages, and where they are on the host: as [pages, parts], `stride` apart.
struct PageCopy {
  enum class Way : uint8_t { kToHost, kToCache };

  Way way = Way::kToHost;
  int layer = 0;
  std::span<const PageId> pages;
  std::byte* host = nullptr;
  size_t stride = 0;
};

// Where one layer of a back end's pages lies.
struct LayerMemory {
  std::byte* data = nullptr;
  size_t page_stride = 0;
  PageFormat format;

  StridedCopy runs_of(const PageCopy& copy, size_t index) const;  // For one of its pages.
};

using CacheMemory = std::vector<LayerMemory>;

std::vector<PageFormat> formats_of(const CacheMemory& memory);

// One thread at a time uses it, and it must not outlive its back end.
class CachePort {
 public:
  virtual ~CachePort() = default;

  virtual std::vector<PageFormat> formats() const = 0;  // One for each layer.
  // How many layers have done with their pages, summed over all steps so far. It may lag, but not
  // behind the steps that were waited for.
  virtual int64_t passed_layers() = 0;
  // Returns when it is done. Meanwhile no step may write those pages, or read what it writes.
  virtual void copy(const PageCopy& copy) = 0;
  // Host memory that copies reach at full speed. Only before the first step.
  virtual std::shared_ptr<std::byte> allocate_staging(size_t bytes);
};

}  // namespace warploom

#pragma once

#include <atomic>
#include <utility>

#include "backend/cache_port.h"

namespace warploom::cpu {

class HostCachePort final : public CachePort {
 public:
  HostCachePort(CacheMemory memory, const std::atomic<int64_t>& passed_layers)
      : memory_(std::move(memory)), passed_layers_(passed_layers) {}

  std::vector<PageFormat> formats() const override { return formats_of(memory_); }
  int64_t passed_layers() override { return passed_layers_; }

  void copy(const PageCopy& copy) override {
    for (size_t i = 0; i < copy.pages.size(); ++i)
      copy_on_host(memory_[copy.layer].runs_of(copy, i));
  }

 private:
  CacheMemory memory_;
  const std::atomic<int64_t>& passed_layers_;
};

}  // namespace warploom::cpu

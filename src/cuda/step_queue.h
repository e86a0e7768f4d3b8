#pragma once

#include <array>
#include <span>

#include "cuda/kernels/device_step.h"
#include "cuda/stream.h"

namespace warploom::cuda {

// Carries steps to the device, in one copy each, and their results back. At most two are unread.
class StepQueue {
 public:
  explicit StepQueue(const StepLimits& limits);

  // The same address for every step, so that graphs can hold it.
  const DeviceStep* device_step() const {
    return reinterpret_cast<const DeviceStep*>(device_.get());
  }

  // The step's kernels go on `stream` between these two calls.
  void begin(Stream& stream, const Step& step, std::span<const AttentionItem> items);
  void end(Stream& stream);

  std::span<const SampleResult> wait();

 private:
  struct Entry {
    PinnedMemory staging;
    PinnedMemory results;
    Event done;
    size_t outputs = 0;
  };

  size_t capacity_bytes_;
  DeviceMemory device_;
  std::array<Entry, 2> entries_;
  size_t submitted_ = 0;
  size_t read_ = 0;
  std::vector<DeviceRow> rows_;
};

}  // namespace warploom::cuda

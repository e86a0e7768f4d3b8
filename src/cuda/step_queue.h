#pragma once

#include <array>
#include <span>

#include "cuda/adapters.h"
#include "cuda/attention_plan.h"
#include "cuda/stream.h"

namespace warploom::cuda {

// Carries steps to the device, in one copy each, and their results back. At most two are unread.
class StepQueue {
 public:
  // In bytes, on the device.
  static std::array<size_t, 2> allocations(const StepLimits& limits, int vocabulary,
                                           int multiprocessors);

  StepQueue(const StepLimits& limits, int vocabulary);

  // The same address for every step, so that graphs can hold it. With a `second` plan, another
  // follows it, which has that plan's items.
  const DeviceStep* device_step() const {
    return reinterpret_cast<const DeviceStep*>(device_.get());
  }

  const MaskWord* device_masks() const {
    return reinterpret_cast<const MaskWord*>(device_masks_.get());
  }

  // The step's kernels go on `stream` between these two calls.
  void begin(Stream& stream, const Step& step, const AttentionPlan& attention,
             const AdapterPlan& adapters = {}, const AttentionPlan* second = nullptr);
  void end(Stream& stream);
  // Before `end`, for a step with masks. Every earlier step has been read, so one buffer serves.
  void upload_masks(Stream& stream, std::span<const MaskWord> masks);
  // Of the step that has begun.
  int outputs() const { return static_cast<int>(entries_[submitted_ % entries_.size()].outputs); }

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
  size_t mask_bytes_;  // Of one.
  int max_masks_;
  PinnedMemory staged_masks_;
  DeviceMemory device_masks_;
  int missing_masks_ = 0;  // Of the step that has begun.
  size_t submitted_ = 0;
  size_t read_ = 0;
  std::vector<DeviceRow> rows_;
  std::vector<PromptChunk> chunks_;
  std::vector<int32_t> first_chunks_;
};

}  // namespace warploom::cuda

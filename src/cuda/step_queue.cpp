#include "cuda/step_queue.h"

#include <algorithm>

#include "base/error.h"
#include "cuda/gpu.h"

namespace warploom::cuda {
namespace {

template <typename T>
size_t bytes_of(size_t count) {
  return round_up<size_t>(count * sizeof(T), 16);
}

size_t capacity_for(const StepLimits& limits, int multiprocessors) {
  const size_t slots = limits.slots;
  return bytes_of<DeviceStep>(kMaxKvShapes) + bytes_of<DeviceRow>(limits.rows) +
         bytes_of<PageId>(slots * ceil_div(limits.sequence_tokens, kPageTokens)) +
         kMaxKvShapes *
             (bytes_of<AttentionItem>(limits.rows + multiprocessors) +
              3 * bytes_of<AttentionItem>(kMaxParts + 1) + bytes_of<AttentionItem>(slots)) +
         bytes_of<ContextPage>(context_tokens(limits) / kPageTokens) +
         bytes_of<StepOutput>(limits.outputs) + bytes_of<LogitBias>(slots * kMaxLogitBiases) +
         bytes_of<SlotReset>(slots) + bytes_of<TokenId>(limits.sequence_tokens) +
         2 * bytes_of<AdapterGroup>(slots + limits.rows / kGroupRows) +
         bytes_of<StepSequence>(slots) + bytes_of<StateUse>(slots) + bytes_of<int32_t>(slots) +
         bytes_of<PromptChunk>(slots + limits.rows / kPageTokens);
}

size_t bytes_of_mask(int vocabulary) { return sizeof(MaskWord) * mask_words(vocabulary); }

void list_rows(const Step& step, std::vector<DeviceRow>& rows) {
  rows.clear();
  for (const StepSequence& sequence : step.sequences) {
    for (int i = 0; i < sequence.rows; ++i) {
      const int position = sequence.first_position + i;
      rows.push_back({step.tokens[sequence.first_row + i], sequence.slot, position,
                      step.pages[sequence.first_page + position / kPageTokens],
                      i > 0 && i == sequence.rows - 1 ? 1 : 0});
    }
  }
}

void list_chunks(std::span<const StepSequence> sequences, std::vector<PromptChunk>& chunks,
                 std::vector<int32_t>& first_chunks) {
  chunks.clear();
  first_chunks.clear();
  for (int32_t index = 0; const StepSequence& sequence : sequences) {
    first_chunks.push_back(static_cast<int32_t>(chunks.size()));
    for (int row = 0; row < sequence.prompt_rows; row += kPageTokens) {
      chunks.push_back(
          {index, sequence.first_row + row, std::min(kPageTokens, sequence.prompt_rows - row)});
    }
    ++index;
  }
}

}  // namespace

std::array<size_t, 2> StepQueue::allocations(const StepLimits& limits, int vocabulary,
                                             int multiprocessors) {
  return {capacity_for(limits, multiprocessors), bytes_of_mask(vocabulary) * limits.slots};
}

StepQueue::StepQueue(const StepLimits& limits, int vocabulary)
    : capacity_bytes_(capacity_for(limits, Gpu::use().multiprocessors())),
      device_(allocate_device(capacity_bytes_)),
      mask_bytes_(bytes_of_mask(vocabulary)),
      max_masks_(limits.slots),
      staged_masks_(allocate_pinned(mask_bytes_ * max_masks_)),
      device_masks_(allocate_device(mask_bytes_ * max_masks_)) {
  for (Entry& entry : entries_) {
    entry = {allocate_pinned(capacity_bytes_),
             allocate_pinned(bytes_of<SampleResult>(limits.outputs)), make_event()};
  }
}

void StepQueue::begin(Stream& stream, const Step& step, const AttentionPlan& attention,
                      const AdapterPlan& adapters, const AttentionPlan* second) {
  if (submitted_ - read_ == entries_.size()) throw Error("too many steps are in flight");
  if (missing_masks_ > 0) throw Error("a step was submitted while another waits for its masks");
  if (step.masks > max_masks_) throw Error("a step has more masks than there are slots");
  missing_masks_ = step.masks;
  Entry& entry = entries_[submitted_ % entries_.size()];
  entry.outputs = step.outputs.size();
  list_rows(step, rows_);
  const auto with_states = std::span(step.sequences).first(step.states.size());
  list_chunks(with_states, chunks_, first_chunks_);

  size_t used = bytes_of<DeviceStep>(second != nullptr ? 2 : 1);
  // Stages an array, and gives the address that it will have on the device.
  const auto stage = [&](const auto& values) {
    using Value = std::ranges::range_value_t<decltype(values)>;
    const size_t at = std::exchange(used, used + bytes_of<Value>(values.size()));
    if (used > capacity_bytes_) throw Error("a step is larger than its limits allow");
    std::ranges::copy(values, reinterpret_cast<Value*>(entry.staging.get() + at));
    return reinterpret_cast<const Value*>(device_.get() + at);
  };
  const auto stage_items = [&](std::span<const AttentionItem> items, int pooled = 0) {
    return AttentionItems{stage(items), static_cast<int32_t>(items.size()) - pooled};
  };
  const auto stage_groups = [&](std::span<const AdapterGroup> groups) {
    return AdapterGroups{stage(groups), static_cast<int32_t>(groups.size())};
  };
  auto* staged = reinterpret_cast<DeviceStep*>(entry.staging.get());
  staged[0] = {.row_count = static_cast<int32_t>(rows_.size()),
               .output_count = static_cast<int32_t>(step.outputs.size()),
               .decode = stage_items(attention.decode(), attention.pooled()),
               .prefill = stage_items(attention.prefill()),
               .rows = stage(rows_),
               .pages = stage(step.pages),
               .outputs = stage(step.outputs),
               .biases = stage(step.biases),
               .resets = stage(step.resets),
               .history = stage(step.history),
               .results = reinterpret_cast<SampleResult*>(entry.results.get()),
               .split = stage_items(attention.split()),
               .pooled = attention.pooled(),
               .context = stage(attention.context()),
               .context_rows = static_cast<int32_t>(attention.context().size()) * kPageTokens,
               .generated_end = attention.generated_end(),
               .adapted_rows = stage_groups(adapters.rows),
               .adapted_outputs = stage_groups(adapters.outputs),
               .recurrent = {stage(with_states), stage(step.states), stage(chunks_),
                             stage(first_chunks_), static_cast<int32_t>(with_states.size()),
                             static_cast<int32_t>(chunks_.size())}};
  if (second != nullptr) {
    staged[1] = staged[0];
    staged[1].decode = stage_items(second->decode());
    staged[1].prefill = stage_items(second->prefill());
    staged[1].split = stage_items(second->split());
  }
  // The copy also keeps every kernel of this step from starting before the last step has ended.
  stream.upload(device_.get(), entry.staging.get(), used);
}

void StepQueue::upload_masks(Stream& stream, std::span<const MaskWord> masks) {
  if (missing_masks_ == 0 || read_ != submitted_ ||
      masks.size_bytes() != missing_masks_ * mask_bytes_) {
    throw Error("masks came that the oldest step does not wait for");
  }
  missing_masks_ = 0;
  std::ranges::copy(masks, reinterpret_cast<MaskWord*>(staged_masks_.get()));
  stream.upload(device_masks_.get(), staged_masks_.get(), masks.size_bytes());
}

void StepQueue::end(Stream& stream) {
  stream.record(entries_[submitted_++ % entries_.size()].done);
}

std::span<const SampleResult> StepQueue::wait() {
  if (read_ == submitted_)
    throw Error("waited for a step that was never submitted, or lacks its masks");
  const Entry& entry = entries_[read_++ % entries_.size()];
  check(driver().cuEventSynchronize(entry.done.get()));
  return {reinterpret_cast<const SampleResult*>(entry.results.get()), entry.outputs};
}

}  // namespace warploom::cuda

#pragma once

#include <memory>
#include <span>
#include <string>

#include "cuda/sizer.h"
#include "engine/far_cache.h"
#include "engine/memory_plan.h"

namespace warploom {

// What a rank can run. The members that are not explained are as in Backend.
struct RankPlan {
  DType dtype = DType::kBFloat16;
  DType cache_dtype = DType::kBFloat16;
  StepLimits limits{};
  AdapterLimits adapters;
  CachePlan cache;  // The most that it has room for.
  int steps_in_flight = 1;
  int prompt_context_tokens = 0;
  int row_tile = 1;
  int draft_rows = 0;
  MemoryUse memory;  // It and the pages are with the drafter's.
  size_t page_bytes = 0;
  size_t state_bytes = 0;
};

struct DevicePlan {
  RankPlan plan;
  std::string device;
};

// What all of these ranks can run. Throws InputError unless their devices are alike.
DevicePlan plan_of_all(std::span<const DevicePlan> ranks);

// Makes a rank count its memory in place of loading. Such a rank runs no step.
struct Rehearsal {
  std::optional<GpuCard> card;  // In place of the machine's own.
  CardLedger ledger;
};

// A model, or one rank's shard of it, on a device.
class Rank {
 public:
  // Chooses the device and whatever else the options leave open, and loads the weights. A
  // rehearsal must outlive it.
  Rank(const EngineOptions& options, const Model& model, const Peers& peers, int local_rank,
       Rehearsal* rehearsal = nullptr);

  const RankPlan& plan() const { return plan_; }
  void start(const CachePlan& cache);
  CachePorts open_caches() const;  // Of its pages, and then of its states if it has any.
  Backend& backend() const { return *backend_; }
  const Placements& placements() const { return decoder_->placements(); }

  // As in Backend, but for the drafter too. Its weights are always kept, as no update has them.
  void submit(const Step& step);
  std::span<const SampleResult> wait();
  void release(MemoryTag tag, bool keeps_contents);
  void restore(const MemoryTags& tags);

 private:
  // Its steps come and go in the target's vocabulary.
  struct Drafting {
    std::unique_ptr<MeteredBackend> backend;
    std::unique_ptr<Decoder> decoder;
    int readable_tokens = 0;
    std::vector<TokenId> target_tokens;  // One for each that it can sample.
    Step step;
    std::vector<SampleResult> results;
    bool is_running = false;  // No step of the target's is then in flight.
  };

  void load_drafter(const EngineOptions& options, const Model& model, Device device,
                    const BackendOptions& target, Rehearsal* rehearsal);

  std::unique_ptr<MeteredBackend> backend_;
  std::unique_ptr<Decoder> decoder_;
  std::optional<Drafting> drafting_;
  RankPlan plan_;
};

}  // namespace warploom

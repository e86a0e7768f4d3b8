#include "cuda/adapters.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "cuda/adapter_image.h"
#include "cuda/gpu.h"
#include "cuda/kernels/gemm.h"
#include "cuda/matrices.h"

namespace warploom::cuda {
namespace {

// Up to so many rows, a few blocks run beside the product's. With more, they fill the GPU first.
constexpr int kMostRowsBeside = 256;
constexpr int kClustersBeside = 32;
constexpr int kBlocksBeside = 2;  // On one multiprocessor.
constexpr int kMostBytesBeside = 48 << 10;
constexpr int kFillingClusters = 80;
constexpr size_t kLedgerBytes = kFillingClusters * sizeof(ClusterLedger);
constexpr int kDriverSharedBytes = 1 << 10;  // Of each block.

// `adapters` has one for each row.
void group_rows(std::span<const uint8_t* const> adapters, std::vector<AdapterGroup>& groups) {
  struct Open {
    size_t group = 0;
    int rows = kGroupRows;
  };
  std::map<const uint8_t*, Open> open;
  for (int32_t row = 0; const uint8_t* adapter : adapters) {
    Open& last = open[adapter];
    if (last.rows == kGroupRows) {
      last = {groups.size(), 0};
      std::ranges::fill(groups.emplace_back(AdapterGroup{adapter}).rows, -1);
    }
    groups[last.group].rows[last.rows++] = row++;
  }
}

}  // namespace

void Adapters::expect(PackedLinear& weight, int parts) {
  if (options_.adapters.slots == 0 || parts == 0) return;
  weight.adapted_layer = layers_++;
  most_units_ = std::max(most_units_, change_units(weight.weight_rows));
  change_bytes_ += change_bytes(weight, parts, options_.adapters.rank);
}

size_t Adapters::table_bytes() const {
  return round_up<size_t>(layers_ * sizeof(LayerChange), kFragmentBytes);
}

// A last tile reads past the end of its rows.
size_t Adapters::region_bytes() const {
  return options_.adapters.slots * slot_bytes() +
         sizeof(uint16_t) *
             (size_t{kChangeCols} * most_units_ * options_.limits.rows + kGemmMaxCols);
}

size_t Adapters::device_bytes(const GpuKernels& kernels) const {
  return region_bytes() + (layers_ > 0 && kernels.are_portable ? kLedgerBytes : 0);
}

void Adapters::start(Stream& stream, Region& region) {
  if (layers_ == 0) return;
  slots_.resize(options_.adapters.slots);
  memory_ = region.allocate(region_bytes());
  changes_ = reinterpret_cast<uint16_t*>(memory_ + slots_.size() * slot_bytes());
  if (!Gpu::use().kernels().are_portable) return;
  ledgers_ = allocate_device(kLedgerBytes);
  stream.clear(ledgers_.get(), kLedgerBytes);
}

void Adapters::add(AdapterId id, std::span<const LinearChange> changes) {
  std::vector<std::byte> image(table_bytes());
  for (const LinearChange& change : changes) {
    const auto& weight = static_cast<const PackedLinear&>(*change.linear);
    if (weight.adapted_layer < 0) throw Error("an adapter changes a layer that has no room for it");
    const LayerChange layer = append_change(weight, change.read(), options_.dtype, image);
    std::memcpy(&image[weight.adapted_layer * sizeof layer], &layer, sizeof layer);
  }
  if (image.size() > slot_bytes()) throw Error("an adapter is larger than its slot");
  Image pinned{allocate_pinned(image.size()), image.size()};
  std::ranges::copy(image, pinned.memory.get());
  images_[id] = std::move(pinned);
}

void Adapters::drop(AdapterId id) {
  images_.erase(id);
  if (Slot* slot = slot_of(id)) *slot = {};
}

void Adapters::empty_slots() { std::ranges::fill(slots_, Slot{}); }

Adapters::Slot* Adapters::slot_of(AdapterId id) {
  const auto found = std::ranges::find(slots_, id, &Slot::id);
  return found != slots_.end() ? &*found : nullptr;
}

const uint8_t* Adapters::bring_in(Stream& stream, AdapterId id) {
  if (id == kNoAdapter) return nullptr;
  const auto memory_of = [&](const Slot* slot) {
    return memory_ + (slot - slots_.data()) * slot_bytes();
  };
  Slot* slot = slot_of(id);
  if (slot == nullptr) {
    slot = &*std::ranges::min_element(slots_, {}, &Slot::last_step);
    if (slot->last_step == steps_) throw Error("a step has more adapters than there are slots");
    const Image& image = images_.at(id);
    stream.upload(memory_of(slot), image.memory.get(), image.bytes);
    *slot = {id, steps_};
  }
  return reinterpret_cast<const uint8_t*>(memory_of(slot));
}

const AdapterPlan& Adapters::prepare(Stream& stream, const Step& step) {
  plan_.rows.clear();
  plan_.outputs.clear();
  if (step.adapters.empty()) return plan_;
  ++steps_;
  for (Slot& slot : slots_) {
    if (slot.id != kNoAdapter && std::ranges::count(step.adapters, slot.id) > 0) {
      slot.last_step = steps_;
    }
  }
  std::vector<const uint8_t*> of_rows;
  for (size_t i = 0; i < step.sequences.size(); ++i) {
    of_rows.insert(of_rows.end(), step.sequences[i].rows, bring_in(stream, step.adapters[i]));
  }
  std::vector<const uint8_t*> of_outputs;
  of_outputs.reserve(step.outputs.size());
  for (const StepOutput& output : step.outputs) of_outputs.push_back(of_rows[output.row]);
  group_rows(of_rows, plan_.rows);
  group_rows(of_outputs, plan_.outputs);
  return plan_;
}

Changes Adapters::launch(Stream& stream, const PackedLinear& weight, const Matrix& in,
                         const AdapterGroups* rows, int max_rows) const {
  const int tiles = kMaxAdaptedParts * ceil_div(options_.adapters.rank, kRankTile);
  const bool beside = max_rows <= kMostRowsBeside;
  const int clusters = beside ? std::min(max_rows, kClustersBeside) : kFillingClusters;
  stream.launch(fmt::format("low_rank_{}", name_of(options_.dtype)),
                {clusters * kLowRankBlocks, 32 * kLowRankWarps, tiles * kFragmentBytes,
                 ledgers_ ? 1 : kLowRankBlocks},
                LowRankParams{.rows = rows,
                              .x = in.data,
                              .codes = codes_of(in),
                              .changes = changes_,
                              .ledgers = reinterpret_cast<ClusterLedger*>(ledgers_.get()),
                              .x_stride = in.stride,
                              .inputs = weight.inputs,
                              .steps = low_rank_steps(weight),
                              .units = change_units(weight.weight_rows),
                              .layer = weight.adapted_layer});
  const int bytes =
      kBlocksBeside * (kDriverSharedBytes + kLowRankSharedBytes + tiles * kFragmentBytes);
  return {changes_, beside && bytes <= kMostBytesBeside ? bytes : 0};
}

}  // namespace warploom::cuda

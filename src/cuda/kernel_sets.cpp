#include "cuda/kernel_sets.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <tuple>

namespace warploom {
namespace {

constexpr int kOldestCard = 75;

struct KnownCard {
  int capability;
  int shared_kib;
  std::string_view family;  // As in `./dev build --arch`, and in the names of bundles.

  std::string wish() const { return fmt::format("sm_{}", capability); }
};

constexpr std::array<KnownCard, 7> kCards{{{kOldestCard, 64, "turing"},
                                           {80, 163, "ampere"},
                                           {86, 99, "ampere"},
                                           {89, 99, "ada"},
                                           {90, 227, "hopper"},
                                           {100, 227, "blackwell"},
                                           {120, 99, "blackwell"}}};

std::string_view family_of(int capability) {
  return (std::ranges::upper_bound(kCards, capability, {}, &KnownCard::capability) - 1)->family;
}

// Its family's own.
int level_of(int capability) {
  return capability >= 90 ? 90 : capability == 89 ? 89 : capability >= 80 ? 80 : kOldestCard;
}

std::string remedy_for(int capability) {
  return fmt::format("take the {0} or the all bundle, or build with `--arch {0}`",
                     family_of(capability));
}

}  // namespace

void check_driver_version(int version) {
  if (version / 1000 >= kCudaMajor) return;
  throw UnfitGpuError(
      "the NVIDIA driver supports CUDA {}.{}, and the kernels need {}; install release 580 or "
      "newer",
      version / 1000, version % 1000 / 10, kCudaMajor);
}

// From Ampere on, the driver takes 1 KiB of each block's, besides the most that a block may have.
int GpuKernels::blocks_with(int bytes) const {
  const int reserved = level >= 80 ? 1024 : 0;
  return (shared_bytes + reserved) / (bytes + reserved);
}

std::vector<std::string> kernel_wishes() {
  std::vector<std::string> wishes{"auto", "portable"};
  for (const KnownCard& card : kCards) wishes.push_back(card.wish());
  return wishes;
}

KernelChoice choose_kernels(std::span<const KernelSet> sets, const CardKind& card,
                            std::string_view wish) {
  const std::string subject = fmt::format("{} (sm_{})", card.name, card.capability);
  if (card.capability < kOldestCard) {
    throw UnfitGpuError("{} is older than Turing, the first that has kernels; pass --device cpu",
                        subject);
  }
  const auto* imitated = std::ranges::find(kCards, wish, &KnownCard::wish);
  const bool imitates = imitated != kCards.end();
  if (!imitates && wish != "auto" && wish != "portable") {
    throw UnfitGpuError("the kernels must be one of {}, not '{}'", fmt::join(kernel_wishes(), ", "),
                        wish);
  }
  const int level = level_of(imitates ? imitated->capability : card.capability);
  if (level > card.capability)
    throw UnfitGpuError("{} lacks the instructions of {}", subject, wish);

  const KernelSet* best = nullptr;
  const auto merit = [&](const KernelSet& set) {
    return std::tuple{!set.is_portable, set.level, set.has_code_for(card.capability)};
  };
  for (const KernelSet& set : sets) {
    const bool runs = set.is_portable ? set.level == level || (!imitates && set.level < level)
                                      : wish == "auto" && set.has_code_for(card.capability);
    if (runs && (best == nullptr || merit(set) > merit(*best))) best = &set;
  }
  if (best == nullptr && imitates) {
    throw UnfitGpuError("this build has no kernels for {}; {}", wish,
                        remedy_for(imitated->capability));
  }
  if (best == nullptr) {
    throw UnfitGpuError("this build has no kernels for {}; {}", subject,
                        remedy_for(card.capability));
  }

  KernelChoice choice{best, {best->is_portable, best->level, card.shared_bytes}};
  if (imitates)
    choice.kernels.shared_bytes = std::min(card.shared_bytes, imitated->shared_kib << 10);
  if (!best->has_code_for(card.capability)) {
    choice.warning =
        fmt::format("the driver compiles the {} kernels for {}, which is slow the first time",
                    best->name, subject);
  }
  if (!imitates && best->level < level) {
    choice.warning = fmt::format("this build has only the slower {} kernels for {}; {}", best->name,
                                 subject, remedy_for(card.capability));
  }
  return choice;
}

}  // namespace warploom

// The sets of kernels that a build may have, and the choice of one for a card. Cards are named by
// their compute capabilities: 90 is Hopper.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace warploom {

// There is a GPU, but its driver or this build cannot serve it.
class UnfitGpuError : public InputError {
 public:
  using InputError::InputError;
};

inline constexpr int kCudaMajor = 13;  // Of the compiler that makes the kernels.

// `version` is the newest CUDA that the driver supports: 12080 for 12.8. Throws UnfitGpuError.
void check_driver_version(int version);

// What the kernels that a GPU runs can do.
struct GpuKernels {
  bool are_portable = false;     // Or else they are Hopper's own.
  int level = 90;                // The capability whose instructions they use: 75, 80, 89 or 90.
  int shared_bytes = 227 << 10;  // Of one block.

  bool has_bfloat16() const { return level >= 80; }
  bool has_float8() const { return level >= 89; }  // If not, only weights are held in it.
  bool start_early() const { return level >= 90; }

  // How many blocks with so much shared memory a multiprocessor holds.
  int blocks_with(int bytes) const;
};

// All that decides how much memory the kernels take.
struct GpuShape {
  int multiprocessors = 132;  // The most that a Hopper has.
  GpuKernels kernels;
};

// CMakeLists.txt lists them.
struct KernelSet {
  std::string_view name;
  bool is_portable;
  int level;
  // The cards that it has machine code for. The driver compiles a portable set for any other from
  // its level on.
  int first_card;
  int last_card;
  std::span<const void* const> images;  // A compressed fatbin for each file.

  bool has_code_for(int card) const { return first_card <= card && card <= last_card; }
};

std::span<const KernelSet> built_kernel_sets();  // The build generates the definition.

struct CardKind {
  std::string name;
  int capability;
  int shared_bytes;  // Of one block.
};

struct KernelChoice {
  const KernelSet* set;
  GpuKernels kernels;
  std::string warning;  // Or empty.
};

// What a user may wish for: auto, portable, or a card such as sm_75 for this one to imitate.
std::vector<std::string> kernel_wishes();

// Throws UnfitGpuError if no set runs on the card, or none that meets the wish.
KernelChoice choose_kernels(std::span<const KernelSet> sets, const CardKind& card,
                            std::string_view wish);

}  // namespace warploom

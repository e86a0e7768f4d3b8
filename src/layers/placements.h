#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "layers/stack.h"

namespace warploom {

// A LoRA adapter: to each weight that it targets, it adds scale * up * down.
struct AdapterWeights {
  struct Target {
    TensorSpec down;  // [rank, inputs]
    TensorSpec up;    // [outputs, rank]
    float scale = 1;
  };

  Checkpoint checkpoint;
  std::map<std::string, Target> targets;  // By the name of the weight.
};

// How many of LowRank's parts a stack may have. Neighbours from one tensor are one, unless they are
// an MLP's halves.
int adapted_parts(const Stack& stack, bool gated);

// Where a checkpoint's tensors went in a back end, so that they can be changed there.
struct Placements {
  using Order = decltype(Int4Source::order);

  struct PlacedLinear {
    const Linear* linear = nullptr;
    std::vector<Stack> stacks;  // One for each expert, or one.
    bool gated = false;
    mutable std::vector<Order> orders;  // Of each stack, as the back end now holds it.
  };

  std::vector<PlacedLinear> linears;
  std::vector<std::pair<TensorSpec, const Expansion*>> expansions;
  std::vector<std::pair<TensorSpec, const float*>> floats;

  // An update has any of the model's tensors, each whole. `check` throws InputError for one that
  // `write` could not bring into the form in which it is held.
  void check(const Checkpoint& update) const;
  void write(const Checkpoint& update, Backend& backend) const;

  void adapt(AdapterId id, const AdapterWeights& adapter, Backend& backend) const;
};

}  // namespace warploom

#pragma once

#include <span>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "layers/model_spec.h"

namespace warploom {

// The projections whose rows make up one Linear, in order.
using Stack = std::vector<ProjectionSpec>;

// Whether a tensor that the checkpoint lacks is an error, or becomes kept rows.
enum class Absent { kRefused, kKept };

// Weights and biases, for one Linear or for each of its experts. Stored codes stay only if all
// parts of all stacks are scaled alike. Beside parts with a bias, those without get zeros.
std::vector<LinearSource> stacked_sources(const Checkpoint& checkpoint,
                                          std::span<const Stack> stacks, Absent absent);

}  // namespace warploom

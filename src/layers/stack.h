#pragma once

#include <functional>
#include <span>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "layers/model_spec.h"

namespace warploom {

// The projections whose rows make up one Linear, in order.
using Stack = std::vector<ProjectionSpec>;

// Whether a tensor that the checkpoint lacks is an error, or becomes kept rows.
enum class Absent { kRefused, kKept };

// Gives what is stacked in a weight's place.
using PreparePart = std::function<MatrixSource(const TensorSpec& weight, MatrixSource stored)>;

// Weights and biases, for one Linear or for each of its experts. Stored codes stay only if all
// parts of all stacks are scaled alike. In INT4 they take their common form, and the parts of each
// stack must have one order. Beside parts with a bias, those without get zeros.
std::vector<LinearSource> stacked_sources(const Checkpoint& checkpoint,
                                          std::span<const Stack> stacks, Absent absent,
                                          const PreparePart& prepare);

}  // namespace warploom

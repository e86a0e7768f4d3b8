// Cutting a model into the part that one rank runs.
#pragma once

#include "backend/parallel.h"
#include "layers/model_spec.h"

namespace warploom {

// Throws InputError, naming the flag, unless every rank can have a part.
void check_parallelism(const ModelSpec& model, const Parallelism& parallelism);

// A tensor rank has some heads, some of each MLP's width, some of the embedding's columns and some
// of the head's rows. KV heads are held more than once if there are fewer than ranks. MLPs are cut
// at multiples of `mlp_unit` where they are wide enough.
ModelSpec shard_of(const ModelSpec& model, const Peers& peers, int mlp_unit);

}  // namespace warploom

#pragma once

#include "checkpoint/checkpoint.h"
#include "layers/model_spec.h"
#include "models/quantization_config.h"

namespace warploom {

// Noise in place of a model's weights, stored as its configs promise. It spreads tokens over any
// experts about evenly, as training does.
Checkpoint random_weights_for(const ModelSpec& model, const PromisedQuantization& quantization);

}  // namespace warploom

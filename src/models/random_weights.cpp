#include "models/random_weights.h"

#include <limits>
#include <map>
#include <string>
#include <utility>

#include "base/error.h"

namespace warploom {
namespace {

// Random attention averages its context, so layer by layer a sequence's tokens come to point the
// same way, and choose the same experts. An embedding that outweighs all layers keeps them apart.
constexpr float kEmbeddingGain = 256;
// The best sigmoids lie so close to 1 that the usual noise would decide between them.
constexpr float kSelectionBiasGain = 1.0F / 32;

}  // namespace

Checkpoint random_weights_for(const ModelSpec& model, const PromisedQuantization& quantization) {
  std::map<std::string, NoiseForm> forms;
  for (const TensorSpec& matrix : layer_matrices(model)) {
    const bool mxfp4 = quantization.mxfp4 && matrix.part;
    if (mxfp4 && matrix.cols % kMxBlock != 0) {
      throw InputError(
          "config.json asks for MXFP4 experts of width {}; make hidden_size and intermediate_size "
          "multiples of {}",
          matrix.cols, kMxBlock);
    }
    NoiseForm& form = forms[matrix.name] = {.float8 = quantization.float8, .mxfp4 = mxfp4};
    if (quantization.int4) {
      const int group = quantization.packing.group;
      form = {.int4_group = group > 0 ? group : std::numeric_limits<int>::max(),
              .reorders = quantization.reorders};
    } else if (quantization.int8) {
      form = {.int8 = true};
    }
  }
  for (const LayerSpec& layer : model.layers) {
    if (!layer.experts) continue;
    forms[model.token_embedding.name].gain = kEmbeddingGain;
    const std::optional<TensorSpec>& bias = layer.experts->selection_bias;
    if (bias) forms[bias->name].gain = kSelectionBiasGain;
  }
  return Checkpoint::noise(std::move(forms));
}

}  // namespace warploom

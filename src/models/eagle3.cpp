#include "models/eagle3.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/error.h"
#include "models/families.h"
#include "models/llama_layout.h"
#include "models/random_weights.h"
#include "models/settings.h"

namespace warploom {
namespace {

constexpr const char* kTaps = "eagle_aux_hidden_state_layer_ids";

std::vector<int> read_taps(const HfConfig& config, int layers) {
  std::vector<int> taps = config.get_ints(kTaps);
  if (const auto nested = config.section("eagle_config"); nested && taps.empty()) {
    // SpecForge names the layers that the residuals leave.
    for (const int layer : nested->get_ints(kTaps)) taps.push_back(std::min(layer, layers) + 1);
  }
  if (taps.empty()) taps = {2, layers / 2, layers - 3};
  if (taps.size() > 8 || std::ranges::min(taps) < 0 || std::ranges::max(taps) >= layers) {
    config.refuse(kTaps, fmt::format("name up to 8 of the model's {} layers", layers));
  }
  return taps;
}

ModelSpec describe(const HfConfig& config, const ModelShape& target) {
  if (!config.has("draft_vocab_size")) {
    config.refuse("draft_vocab_size",
                  "every EAGLE-3 head has it; for a whole model, use --speculate draft");
  }
  for (const char* key : {"norm_before_fc", "fc_norm", "norm_output"}) config.require(key, false);
  const HfConfig own = config.section("transformer_layer_config").value_or(config);
  ModelSpec head = llama(own);
  ModelShape& shape = head.shape;
  if (shape.layers != 1) own.refuse("num_hidden_layers", "choose a head of one layer");
  if (shape.vocabulary != target.vocabulary) {
    own.refuse("vocab_size", fmt::format("choose a head for this model's {}", target.vocabulary));
  }
  if (config.get_int("target_hidden_size", kHiddenRange, shape.hidden) != target.hidden) {
    own.refuse("hidden_size", fmt::format("choose a head for this model's {}", target.hidden));
  }
  shape.vocabulary = config.get_int("draft_vocab_size", {1, target.vocabulary});
  head.head.rows = shape.vocabulary;
  head.tied = false;
  LayerSpec& layer = head.layers.front();
  for (ProjectionSpec& part : std::get<AttentionSpec>(layer.attention).qkv) part.weight.cols *= 2;
  const std::vector<int> taps = read_taps(config, target.layers);
  head.draft_head = {
      .token_norm = layer.attention_norm,
      .feature_norm =
          (layer_path(0) / "hidden_norm").rms_norm(shape.hidden, layer.attention_norm.epsilon),
      .taps = taps,
      .fusion = WeightPath("model.fc")
                    .projection(shape.hidden, static_cast<int>(taps.size()) * target.hidden, false),
      .norms_residual = config.get_bool("norm_before_residual", false),
      .borrows_embedding = shape.hidden == target.hidden};
  return head;
}

void add_offsets(const StoredTensor& offsets, int vocabulary, std::vector<TokenId>& tokens) {
  if (offsets.dtype_name != "I64" || offsets.bytes.size() != sizeof(int64_t) * tokens.size()) {
    throw InputError("{}: d2t must hold draft_vocab_size values of I64", offsets.path.string());
  }
  for (TokenId& token : tokens) {
    int64_t offset = 0;
    std::memcpy(&offset, &offsets.bytes[sizeof offset * token], sizeof offset);
    if (offset < -token || offset >= vocabulary - token) {
      throw InputError("{}: d2t takes token {} out of the vocabulary", offsets.path.string(),
                       token);
    }
    token += static_cast<TokenId>(offset);
  }
}

}  // namespace

Eagle3 open_eagle3(const HfConfig& config, const std::filesystem::path& folder, bool random_weights,
                   const ModelShape& target) {
  ModelSpec spec = describe(config, target);
  std::vector<TokenId> tokens(spec.shape.vocabulary);
  std::iota(tokens.begin(), tokens.end(), 0);
  if (random_weights) return {spec, random_weights_for(spec, {}), std::move(tokens)};

  constexpr std::string_view kLayer = "midlayer.";
  StoredTensors tensors;
  for (auto& [name, tensor] : open_safetensors_folder(folder)) {
    if (tensor.dtype == DType::kFloat8) {
      throw InputError("{}: {} is in FP8; choose a head in 16 bits", folder.string(), name);
    }
    tensors[name.starts_with(kLayer) ? "layers.0." + name.substr(kLayer.size()) : name] =
        std::move(tensor);
  }
  tensors.erase("t2d");
  if (const auto offsets = tensors.extract("d2t")) {
    add_offsets(offsets.mapped(), target.vocabulary, tokens);
  } else if (spec.shape.vocabulary != target.vocabulary) {
    throw InputError("{}: the weights lack d2t, which draft_vocab_size calls for", folder.string());
  }
  Checkpoint checkpoint(folder, std::move(tensors), spec.naming);
  if (checkpoint.holds(spec.token_embedding)) spec.draft_head.value().borrows_embedding = false;
  checkpoint.account_for(tensors_of(spec));
  return {std::move(spec), std::move(checkpoint), std::move(tokens)};
}

}  // namespace warploom

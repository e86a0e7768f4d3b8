#include "models/peft.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <regex>

#include "base/error.h"
#include "base/excerpt.h"
#include "checkpoint/hf_config.h"
#include "checkpoint/model_file.h"

namespace warploom {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxPatterns = 4096;
constexpr size_t kMaxPatternBytes = 256;
constexpr int kMaxPatternChoices = 3;
constexpr Range<double> kAlphas{-1e6, 1e6};
constexpr const char* kMergeRemedy = "that is not supported, so merge the adapter into its model";
constexpr std::array kUnsupported{"alora_invocation_tokens",
                                  "arrow_config",
                                  "layer_replication",
                                  "lora_bias",
                                  "modules_to_save",
                                  "target_parameters",
                                  "trainable_token_indices",
                                  "use_bdlora",
                                  "use_dora",
                                  "use_qalora"};

void check_features(const HfConfig& config) {
  if (config.get_string("peft_type") != "LORA") config.refuse("peft_type", kMergeRemedy);
  if (config.get_string("bias", "none") != "none") config.refuse("bias", kMergeRemedy);
  for (const char* key : kUnsupported) {
    if (config.is_on(key)) config.refuse(key, kMergeRemedy);
  }
  // The other named ways change the model's own weights.
  if (const char* key = "init_lora_weights"; config.is_string(key)) {
    const std::string way = config.get_string(key);
    if (way != "gaussian" && way != "eva" && way != "orthogonal") config.refuse(key, kMergeRemedy);
  }
}

constexpr std::string_view kPeftPrefix = "base_model.model.";

// Under the names that the model gives its modules, and without those that it does not run.
StoredTensors under_own_names(StoredTensors stored, const NamingRules& naming) {
  StoredTensors tensors;
  for (auto& [name, tensor] : stored) {
    if (!name.starts_with(kPeftPrefix)) {
      tensors[name] = std::move(tensor);
    } else if (const auto own = naming.own_name(name.substr(kPeftPrefix.size()))) {
      tensors[std::string(kPeftPrefix) + *own] = std::move(tensor);
    }
  }
  return tensors;
}

// std::regex backtracks, so others could take any amount of time or stack.
bool is_simple(const std::string& pattern) {
  const auto is_choice = [](char c) { return c == '*' || c == '+' || c == '?' || c == '('; };
  const auto has = [&](const char* part) { return pattern.find(part) != std::string::npos; };
  return pattern.size() <= kMaxPatternBytes &&
         std::ranges::count_if(pattern, is_choice) <= kMaxPatternChoices &&
         std::ranges::none_of(std::array{"{", ")*", ")+", "**", "*+", "+*", "++", "?*", "?+"}, has);
}

// `lora_alpha`, unless a key of `alpha_pattern` matches the end of the module's name.
class Alphas {
 public:
  explicit Alphas(const HfConfig& config)
      : config_(config), usual_(config.get_number("lora_alpha", kAlphas, 8)) {
    const std::optional<HfConfig> patterns = config.section(kKey);
    if (!patterns) return;
    const std::vector<std::string> keys = patterns->keys();
    if (keys.size() > kMaxPatterns) config.refuse(kKey, fmt::format("keep {} keys", kMaxPatterns));
    for (const std::string& key : keys) {
      if (!is_simple(key)) {
        config.refuse(kKey,
                      fmt::format("simplify '{}': a key has up to {} bytes and {} of ( * + ?, "
                                  "no {{ and no repeated group",
                                  excerpt(key), kMaxPatternBytes, kMaxPatternChoices));
      }
      try {
        patterns_.emplace_back(R"((.*\.)?()" + key + ")", patterns->get_number(key, kAlphas));
      } catch (const std::regex_error&) {
        patterns->refuse(key, "make its key a regular expression");
      }
    }
  }

  double of(const std::string& module) const {
    std::optional<double> found;
    for (const auto& [pattern, alpha] : patterns_) {
      if (!std::regex_match(module, pattern)) continue;
      if (found && found != alpha) {
        config_.refuse(kKey, fmt::format("let only one of its keys match {}", module));
      }
      found = alpha;
    }
    return found.value_or(usual_);
  }

 private:
  static constexpr const char* kKey = "alpha_pattern";

  const HfConfig& config_;
  double usual_;
  std::vector<std::pair<std::regex, double>> patterns_;
};

}  // namespace

AdapterWeights open_adapter(const fs::path& folder, const ModelSpec& model, int max_rank) {
  const fs::path path = folder / "adapter_model.safetensors";
  for (const fs::path& file : {folder / "adapter_config.json", path}) {
    if (is_listed(file)) continue;
    throw InputError("{} is missing; give a folder in which PEFT saved an adapter as safetensors",
                     file.string());
  }
  const HfConfig config(folder / "adapter_config.json");
  check_features(config);
  const Alphas alphas(config);
  const bool by_root = config.get_bool("use_rslora", false);

  StoredTensors unclaimed = under_own_names(open_safetensors_file(path), model.naming);
  AdapterWeights adapter{Checkpoint(path, unclaimed, {}), {}};
  std::vector<TensorSpec> tensors;
  for (const TensorSpec& part : adaptable_matrices(model)) {
    const TensorSpec weight = part.whole();
    const std::string module = weight.name.substr(0, weight.name.rfind('.'));
    const WeightPath stored = WeightPath(std::string(kPeftPrefix) + module);
    const auto down = unclaimed.find((stored / "lora_A" / "weight").name());
    if (down == unclaimed.end()) continue;
    const uint64_t rank = down->second.shape.empty() ? 0 : down->second.shape.front();
    if (rank < 1 || rank > static_cast<uint64_t>(max_rank)) {
      throw InputError("{}: {} has rank {}; --max-lora-rank allows 1 to {}", path.string(),
                       down->first, rank, max_rank);
    }
    const auto r = static_cast<int>(rank);
    const AdapterWeights::Target target{
        (stored / "lora_A").matrix(r, weight.cols), (stored / "lora_B").matrix(weight.rows, r),
        static_cast<float>(alphas.of(module) / (by_root ? std::sqrt(r) : r))};
    for (const TensorSpec& tensor : {target.down, target.up}) {
      unclaimed.erase(tensors.emplace_back(tensor).name);
    }
    adapter.targets[weight.name] = target;
  }
  if (!unclaimed.empty()) {
    throw InputError(
        "{}: {} is not for a projection of this model's attention or dense MLPs; check that the "
        "adapter is for this model, or merge the two",
        path.string(), excerpt(unclaimed.begin()->first));
  }
  if (tensors.empty()) throw InputError("{} holds no tensor; save it again", path.string());
  adapter.checkpoint.account_for(tensors);
  return adapter;
}

}  // namespace warploom

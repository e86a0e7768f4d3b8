#include "models/model.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "base/digest.h"
#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/hf_config.h"
#include "checkpoint/model_file.h"
#include "checkpoint/rounding.h"
#include "layers/shard.h"
#include "models/eagle3.h"
#include "models/experts_layout.h"
#include "models/families.h"
#include "models/quantization_config.h"
#include "models/random_weights.h"

namespace warploom {
namespace {

namespace fs = std::filesystem;

HfConfig open_config(const fs::path& folder) {
  if (is_listed(folder / "config.json")) return HfConfig(folder / "config.json");
  if (is_listed(folder / "adapter_config.json")) {
    throw InputError("{} holds an adapter, not a model; merge it into its base model first",
                     folder.string());
  }
  throw InputError("{} is missing; give the folder that holds a model's config.json and weights",
                   (folder / "config.json").string());
}

// As in transformers: tied weights may be stored under either name or both, and if both are stored
// and differ, both are used. Returns the tensors that the files must hold.
std::vector<TensorSpec> settle_tied_weights(ModelSpec& spec, const Checkpoint& checkpoint) {
  if (!spec.tied || !checkpoint.holds(spec.head)) return tensors_of(spec);
  if (checkpoint.holds(spec.token_embedding)) {
    spec.tied = checkpoint.same_bytes(spec.token_embedding, spec.head);
  } else {
    spec.token_embedding = spec.head;
  }
  std::vector<TensorSpec> tensors = tensors_of(spec);
  tensors.push_back(spec.head);
  return tensors;
}

DType read_dtype(const HfConfig& config, DType fallback) {
  const char* key = config.has("dtype") ? "dtype" : "torch_dtype";
  const std::string name = config.get_string(key, std::string(name_of(fallback)));
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
    if (name == name_of(dtype)) return dtype;
  }
  config.refuse(key, "set it to bfloat16, float16 or float32");
}

void add_end_tokens(const HfConfig& config, ModelInfo& info) {
  std::vector<TokenId>& tokens = info.end_tokens;
  for (const TokenId token : config.get_ints("eos_token_id")) {
    // Some configs mean "none" by an id that the model cannot produce.
    if (token >= 0 && token < info.vocabulary) tokens.push_back(token);
  }
  std::ranges::sort(tokens);
  tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
}

// The settings that vLLM takes from generation_config.json. Like it, we ignore `do_sample`.
SamplingParams read_sampling(const HfConfig& config) {
  const auto number = [&](const char* key, Range<double> range, double fallback) {
    return static_cast<float>(config.get_number(key, range, fallback));
  };
  const float temperature = number("temperature", {0, 100}, 1);
  return {
      .temperature = temperature < 1e-5F ? 0 : temperature,
      .top_k = std::max(config.get_int("top_k", {-1, std::numeric_limits<int>::max()}, 0), 0),
      // 0 keeps only the likeliest token, as does the least value that a request may have.
      .top_p = std::max(number("top_p", {0, 1}, 1), 1e-6F),
      .min_p = number("min_p", {0, 1}, 0),
      .repetition_penalty = number("repetition_penalty", {0.01, 100}, 1),
  };
}

// A back end has about four bytes for a group's scale and zero.
size_t int4_bytes(size_t rows, const Int4Form& form) {
  return rows * (form.places / 2 + 4 * form.groups());
}

IntegerSizes integer_sizes(const ModelSpec& spec, const Checkpoint& checkpoint) {
  IntegerSizes sizes;
  const auto add = [](Footprint& sum, const TensorSpec& matrix, const Int4Form& form) {
    sum.parameters += matrix.values();
    sum.bytes += int4_bytes(matrix.rows, form);
  };
  for (const TensorSpec& matrix : layer_matrices(spec)) {
    const bool integer = checkpoint.is_integer(matrix);
    const Int4Source stored = integer ? checkpoint.matrix(matrix).int4 : Int4Source{};
    if (stored.read) {
      add(sizes.int4, matrix, stored.form);
      sizes.int4_group = std::max(sizes.int4_group, stored.form.group);
      continue;
    }
    if (integer) sizes.int8_parameters += matrix.values();
    const std::optional<Int4Form> form = int4_form_for(matrix.cols, matrix.whole().cols);
    if (form && !checkpoint.is_mxfp4(matrix)) add(sizes.converted, matrix, *form);
  }
  if (!spec.samples || (spec.draft_head && spec.draft_head->borrows_head)) return sizes;
  sizes.head.parameters = spec.head.values();
  if (!spec.tied && checkpoint.is_integer(spec.head)) {
    const Int4Source stored = checkpoint.matrix(spec.head).int4;
    sizes.head.bytes = stored.read ? int4_bytes(spec.head.rows, stored.form) : spec.head.values();
  }
  return sizes;
}

void measure(const ModelSpec& spec, const Checkpoint& checkpoint, ModelInfo& info) {
  const ModelShape& shape = spec.shape;
  info.cache = cache_of(spec);
  info.extra_operations = extra_operations(spec);
  info.query_heads = shape.query_heads;
  info.vocabulary = shape.vocabulary;
  info.max_positions = shape.max_positions;
  info.experts = shape.experts;
  info.outgrows_float16 = spec.outgrows_float16;
  info.has_position_table = spec.position_embedding.has_value();
  info.parameters = info.layer_parameters = info.float8_parameters = info.mxfp4_parameters = 0;
  for (const TensorSpec& tensor : tensors_of(spec)) info.parameters += tensor.values();
  for (const TensorSpec& matrix : layer_matrices(spec)) {
    info.layer_parameters += matrix.values();
    if (checkpoint.is_float8(matrix)) info.float8_parameters += matrix.values();
    if (checkpoint.is_mxfp4(matrix)) info.mxfp4_parameters += matrix.values();
  }
  info.integers = integer_sizes(spec, checkpoint);
}

}  // namespace

struct Model::Opened {
  ModelSpec spec;
  std::shared_ptr<const Checkpoint> checkpoint;
  ModelInfo info;
  fs::path folder;
  std::string twin;  // As in ModelSchema.
};

Model::Model(const fs::path& folder, bool random_weights, std::optional<int> context_tokens) {
  const HfConfig config = open_config(folder);
  const HfConfig text = text_config(config);
  ModelSpec spec = describe(config);
  spec.context_tokens = context_tokens.value_or(0);
  const PromisedQuantization promised = read_quantization(config, folder);
  spec.naming.packing = promised.packing;
  Checkpoint checkpoint =
      random_weights ? random_weights_for(spec, promised) : Checkpoint(folder, spec.naming);
  take_stacked_experts(checkpoint, spec);
  const std::string embedding = spec.token_embedding.name;
  checkpoint.account_for(settle_tied_weights(spec, checkpoint));
  std::string twin = spec.token_embedding.name == embedding ? spec.head.name : embedding;

  const std::optional<DType> stored_dtype = checkpoint.main_dtype();
  // gpt-oss's config names no dtype.
  const DType usual_dtype = promised.mxfp4 ? DType::kBFloat16 : DType::kFloat32;
  ModelInfo info{
      .family = config.get_string("model_type"),
      .stored_dtype =
          stored_dtype ? *stored_dtype : read_dtype(config, read_dtype(text, usual_dtype)),
  };
  measure(spec, checkpoint, info);
  add_end_tokens(config, info);
  add_end_tokens(text, info);
  if (const fs::path path = folder / "generation_config.json"; is_listed(path)) {
    const HfConfig generation(path);
    add_end_tokens(generation, info);
    info.default_sampling = read_sampling(generation);
  }
  opened_ = std::make_unique<Opened>(
      Opened{std::move(spec), std::make_shared<const Checkpoint>(std::move(checkpoint)),
             std::move(info), folder, std::move(twin)});
}

Model::Model(std::unique_ptr<Opened> opened) : opened_(std::move(opened)) {}

Model::Model(Model&&) noexcept = default;

Model::~Model() = default;

const ModelInfo& Model::info() const { return opened_->info; }

ModelSchema Model::schema() const { return {opened_->spec, opened_->twin}; }

const Checkpoint& Model::checkpoint() const { return *opened_->checkpoint; }

uint64_t Model::digest() const {
  const MappedFile config(opened_->folder / "config.json");
  const uint64_t digest = digest_of(config.bytes()) ^ opened_->checkpoint->digest();
  const ModelSpec& spec = opened_->spec;
  if (!spec.rope) return digest;
  return digest_of(std::as_bytes(std::span<const float>(spec.frequencies(false))), digest);
}

void Model::check(const Parallelism& parallelism) const {
  check_parallelism(opened_->spec, parallelism);
}

Model Model::shard(const Peers& peers) const {
  const auto& [spec, checkpoint, info, folder, twin] = *opened_;
  // So that a rank's columns are whole blocks or groups. Longer groups are split.
  int mlp_unit = std::gcd(std::max(info.integers.int4_group, kMxBlock), kFloat8Block);
  if (info.float8_parameters > 0) mlp_unit = kFloat8Block;
  return measured({shard_of(spec, peers, mlp_unit), checkpoint, info, folder, twin});
}

Model Model::measured(Opened part) {
  measure(part.spec, *part.checkpoint, part.info);
  return Model(std::make_unique<Opened>(std::move(part)));
}

Model Model::eagle3_head(const fs::path& folder, bool random_weights) const {
  auto [spec, checkpoint, tokens] =
      open_eagle3(open_config(folder), folder, random_weights, opened_->spec.shape);
  return measured({std::move(spec),
                   std::make_shared<const Checkpoint>(std::move(checkpoint)),
                   {.family = "eagle3", .target_tokens = std::move(tokens)},
                   folder});
}

Model Model::mtp_head(bool random_weights) const {
  const fs::path& folder = opened_->folder;
  if (info().family != "deepseek_v3") {
    throw InputError("--speculate mtp needs a model of the type deepseek_v3, and this is a {}",
                     info().family);
  }
  const HfConfig config = open_config(folder);
  ModelSpec spec = deepseek_mtp(config);
  spec.naming.packing = opened_->spec.naming.packing;
  Checkpoint own = random_weights ? random_weights_for(spec, read_quantization(config, folder))
                                  : Checkpoint(folder, spec.naming);
  if (!random_weights && !own.holds(spec.final_norm.weight)) {
    throw InputError("{} lacks {}, so it has no layer for --speculate mtp", folder.string(),
                     spec.final_norm.weight.name);
  }
  return measured({std::move(spec),
                   std::make_shared<const Checkpoint>(std::move(own)),
                   {.family = "mtp"},
                   folder});
}

std::unique_ptr<Decoder> Model::load(Backend& backend, Conversion conversion,
                                     Decoder* target) const {
  auto decoder =
      std::make_unique<Decoder>(opened_->spec, *opened_->checkpoint, backend, conversion, target);
  opened_->checkpoint->check_unchanged();
  return decoder;
}

}  // namespace warploom

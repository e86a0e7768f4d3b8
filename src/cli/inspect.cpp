#include "cli/inspect.h"

#include <CLI/CLI.hpp>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>

#include "cli/options.h"
#include "engine/inspection.h"
#include "engine/memory_plan.h"
#include "text/json_text.h"

namespace warploom {
namespace {

using Json = nlohmann::ordered_json;

struct InspectArguments {
  ModelArguments model;
  std::string gpu;
  std::optional<double> gpu_memory_gb;
  bool json = false;
};

std::map<std::string, PlannedGpu> known_cards() {
  return {{"h100", {"an H100 of 80 GB", 85'028'896'768}},
          {"h200", {"an H200 of 141 GB", 150'000'000'000}}};
}

std::optional<PlannedGpu> card_of(const InspectArguments& arguments) {
  if (arguments.gpu.empty() && !arguments.gpu_memory_gb) return std::nullopt;
  if (arguments.model.engine.device == Device::kCpu) {
    throw InputError("--gpu and --gpu-memory-gb plan for a GPU; leave --device out");
  }
  if (!arguments.gpu_memory_gb) return known_cards().at(arguments.gpu);
  const double gb = *arguments.gpu_memory_gb;
  if (!(gb > 0 && gb <= 1e4)) {
    throw InputError("--gpu-memory-gb is {}; set it above 0 and up to 10000", gb);
  }
  return PlannedGpu{fmt::format("a GPU of {} GB", gb), static_cast<size_t>(gb * 1e9)};
}

bool is_id(const std::filesystem::path& name) {
  std::error_code missing;
  return !name.empty() && !std::filesystem::exists(name, missing);
}

// "bfloat16", "float16 with int4"
std::string format_of(const ModelInfo& model) {
  std::vector<std::string_view> forms;
  if (model.integers.int4.parameters > 0) forms.push_back(name_of(Quantization::kInt4));
  if (model.integers.int8_parameters > 0) forms.push_back(name_of(Quantization::kInt8));
  if (model.float8_parameters > 0) forms.push_back(name_of(Quantization::kFloat8));
  if (model.mxfp4_parameters > 0) forms.push_back(name_of(Quantization::kMxFloat4));
  return fmt::format("{}{}{}", name_of(model.stored_dtype), forms.empty() ? "" : " with ",
                     fmt::join(forms, " and "));
}

void print_json(const Inspection& found, bool from_config) {
  Json report{{"runs", !found.refusal}, {"from_config", from_config}};
  if (found.refusal) report["reason"] = *found.refusal;
  if (const auto& model = found.model) {
    report["family"] = model->family;
    report["parameters"] = model->parameters;
    report["format"] = format_of(*model);
  }
  if (const auto& engine = found.engine) {
    report["device"] = engine->device;
    report["dtype"] = name_of(engine->dtype);
    report["quantization"] = name_of(engine->quantization);
    report["kv_cache_dtype"] = name_of(engine->cache_dtype);
    report["kv_cache_tokens"] = engine->kv_cache_tokens;
    report["max_model_len"] = engine->max_model_len;
    report["max_num_seqs"] = engine->max_num_seqs;
    report["max_num_batched_tokens"] = engine->max_num_batched_tokens;
  }
  for (const RankMemory& rank : found.ranks) {
    report["ranks"].push_back({{"weight_bytes", rank.weights},
                               {"scratch_bytes", rank.scratch},
                               {"kv_cache_bytes", rank.cache},
                               {"state_bytes", rank.states}});
  }
  fmt::print("{}\n", to_text(report));
}

void print_text(const Inspection& found, bool from_config) {
  const auto line = [](std::string_view name, const std::string& value) {
    fmt::print("{:<10}{}\n", name, value);
  };
  if (const auto& model = found.model) {
    line("Family", fmt::format("{}, {:.0f}M parameters", model->family,
                               static_cast<double>(model->parameters) / 1e6));
    line("Format", format_of(*model) + (from_config ? ", by the config alone" : ""));
  }
  if (!found.engine) return;
  const EngineInfo& engine = *found.engine;
  line("Runs", fmt::format("on {}, in {}", engine.device, found.precision));
  for (int number = 0; const RankMemory& rank : found.ranks) {
    line(found.ranks.size() == 1 ? "Memory" : fmt::format("Rank {}", number++),
         fmt::format("weights {}, scratch {}, KV cache {}{}", size_text(rank.weights),
                     size_text(rank.scratch), size_text(rank.cache),
                     rank.states > 0 ? ", states " + size_text(rank.states) : ""));
  }
  line("KV cache", fmt::format("{} tokens", engine.kv_cache_tokens));
  line("Context", fmt::format("{} tokens of the model's {}", engine.max_model_len,
                              engine.model.max_positions));
  line("A step",
       fmt::format("{} sequences, {} tokens", engine.max_num_seqs, engine.max_num_batched_tokens));
}

void run_inspection(InspectArguments& arguments) {
  const std::optional<PlannedGpu> card = card_of(arguments);
  EngineOptions& engine = arguments.model.engine;
  if (is_id(arguments.model.model) || is_id(engine.speculative_model)) engine.random_weights = true;
  Inspection found;
  try {
    found = inspect(resolve(arguments.model), card);
  } catch (const InputError& error) {
    found.refusal = error.what();
  }
  (arguments.json ? print_json : print_text)(found, engine.random_weights);
  std::fflush(stdout);
  if (found.refusal) throw InputError("{}", *found.refusal);
}

}  // namespace

void add_inspect_command(CLI::App& app) {
  const auto arguments = std::make_shared<InspectArguments>();
  CLI::App& command = *app.add_subcommand(
      "inspect", "Tell whether a model would run, and plan its memory, without loading it");
  add_model_arguments(command, arguments->model);
  add_reserve_flags(command, arguments->model.engine);
  CLI::Option* gpu =
      command.add_option("--gpu", arguments->gpu, "Plan for such a card, which need not be here")
          ->transform(CLI::IsMember(known_cards(), CLI::ignore_case));
  command
      .add_option("--gpu-memory-gb", arguments->gpu_memory_gb,
                  "Plan for a Hopper card with so many billion bytes")
      ->excludes(gpu);
  command.add_flag("--json", arguments->json, "Print one JSON object");
  command.callback([arguments] { run_inspection(*arguments); });
}

}  // namespace warploom

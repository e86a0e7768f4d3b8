#include "cli/options.h"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>

#include "cuda/devices.h"
#include "cuda/kernel_sets.h"
#include "engine/model_folders.h"
#include "engine/option_names.h"

namespace warploom {
namespace {

template <typename Value>
void add_choice(CLI::App& command, const std::string& flag, Value& value,
                const OptionNames<Value>& names, const std::string& help) {
  command
      .add_option_function<std::string>(
          flag, [&value, names](const std::string& name) { value = names.values.at(name); }, help)
      ->check(CLI::IsMember(names.values));
}

// TGI gives it the number of drafts, or 0.
void add_speculation(CLI::App& command, EngineOptions& engine) {
  const OptionNames<Speculation> names = speculation_names();
  const auto read = [&engine, names](const std::string& value) {
    if (names.values.contains(value)) {
      engine.speculate = names.values.at(value);
    } else if (const int drafts = std::stoi(value); drafts > 0) {
      engine.speculate = Speculation::kNgram;
      engine.num_speculative_tokens = drafts;
    }
  };
  command
      .add_option_function<std::string>("--speculate", read,
                                        "Guess tokens, and check several in one step")
      ->check(CLI::IsMember(names.values) | CLI::Range(0, 99));
  command.add_option("--speculative-model", engine.speculative_model,
                     "The draft model or EAGLE-3 head: a folder or a Hugging Face id");
  command.add_option("--num-speculative-tokens", engine.num_speculative_tokens,
                     "Most guesses for a sequence in one step");
}

class ProgressBar {
 public:
  void operator()(const DownloadProgress& progress) {
    constexpr uint64_t kWidth = 25;
    const bool done = progress.done_bytes >= progress.total_bytes;
    const uint64_t percent = done ? 100 : 100 * progress.done_bytes / progress.total_bytes;
    if (!done && percent == drawn_percent_) return;
    drawn_percent_ = percent;
    fmt::print(stderr, "\r{:<32} [{:<{}}] {:3}% of {:.1f} MB{}", progress.file,
               std::string(percent * kWidth / 100, '#'), kWidth, percent,
               static_cast<double>(progress.total_bytes) / 1e6, done ? "\n" : "");
  }

  bool line_is_open() const { return drawn_percent_ != 100; }

 private:
  uint64_t drawn_percent_ = 100;
};

}  // namespace

void add_model_name(CLI::App& command, ModelArguments& arguments) {
  command.add_option("MODEL", arguments.model, "A Hugging Face id or a folder")->required();
  command.add_option("--revision", arguments.revision, "The id's branch, tag or commit");
}

void add_model_arguments(CLI::App& command, ModelArguments& arguments) {
  EngineOptions& engine = arguments.engine;
  add_model_name(command, arguments);
  add_choice(command, "--device", engine.device, device_names(),
             "Where to run; auto takes a GPU if there is one");
  command
      .add_option_function<std::string>(
          "--kernels", wish_for_kernels,
          "The GPU's kernels: the best, the portable ones, or those of another card")
      ->check(CLI::IsMember(kernel_wishes()));
  add_choice(command, "--dtype", engine.dtype, dtype_names(),
             "Type of the weights and the KV cache");
  add_choice(command, "--quantization", engine.quantization, quantization_names(),
             "Convert the weights to 8 or 4 bits while they load; int8 is for the CPU");
  add_choice(command, "--kv-cache-dtype", engine.float8_cache, float8_cache_names(),
             "Type of the KV cache; auto is that of --dtype");
  command.add_option("--threads", engine.threads, "CPU threads that run the model, for each rank");
  command.add_option("--max-model-len", engine.max_model_len,
                     "Most tokens in a prompt and its reply");
  command.add_option("--max-num-seqs", engine.max_num_seqs, "Most sequences that run at once");
  command.add_option("--max-num-batched-tokens", engine.max_num_batched_tokens,
                     "Most tokens in one step");
  command.add_option("--kv-cache-tokens", engine.kv_cache_tokens, "Size of the KV cache");
  command
      .add_option("--gpu-memory-utilization", engine.gpu_memory_utilization,
                  "Share of the GPU's memory to use")
      ->capture_default_str();
  command.add_flag("--enable-prefix-caching,!--no-enable-prefix-caching",
                   engine.enable_prefix_caching, "Reuse the KV cache of a prefix seen before");
  command.add_option("--host-cache-gb", engine.host_cache_gb,
                     "Host memory for prefixes that the KV cache has no room for");
  add_speculation(command, engine);
  Parallelism& parallelism = engine.parallelism;
  command.add_option("--tensor-parallel-size", parallelism.tensor, "Ranks that share each layer");
  command.add_option("--pipeline-parallel-size", parallelism.pipeline,
                     "Stages that each run some of the layers");
  command.add_option("--data-parallel-size", parallelism.data,
                     "Replicas that each take some of the requests");
  command.add_flag("--enable-expert-parallel", parallelism.experts,
                   "Give each rank some whole experts, and not a part of every one");
  command
      .add_option("--overlap-min-tokens", engine.overlap_min_tokens,
                  "From about so many tokens in a step, GPUs trade rows as they multiply; 0: never")
      ->capture_default_str();
  command.add_option("--devices", engine.devices, "The GPU of each rank, with commas")
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_flag("--random-weights", engine.random_weights,
                   "Fill the weights with noise; needs only config.json");
}

void add_reserve_flags(CLI::App& command, EngineOptions& engine) {
  command.add_flag("--enable-sleep-mode", engine.enable_sleep_mode,
                   "Let admin routes give the device's memory back for a while");
  command.add_flag("--enable-lora", engine.enable_lora, "Set GPU memory aside for adapters");
  command.add_option("--max-loras", engine.max_loras, "Most adapters in one step, and on the GPU");
  command.add_option("--max-lora-rank", engine.max_lora_rank, "Highest rank of an adapter");
}

// A child of some other MPI program inherits its environment, so one rank ignores that.
bool ran_as_follower(ModelArguments& arguments) {
  EngineOptions& engine = arguments.engine;
  const auto [tensor, pipeline, data, experts] = engine.parallelism;
  if (std::max({tensor, pipeline, data}) > 1) engine.launch = mpi_launch();
  if (engine.launch.process == 0) return false;
  follow_engine(engine, [&] { return resolve(arguments); });
  return true;
}

EngineOptions resolve(const ModelArguments& arguments) {
  ProgressBar bar;
  try {
    return with_folders(arguments.engine, arguments.model, std::ref(bar), arguments.revision);
  } catch (...) {
    if (bar.line_is_open()) fmt::print(stderr, "\n");
    throw;
  }
}

}  // namespace warploom

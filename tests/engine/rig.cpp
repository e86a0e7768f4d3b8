#include "engine/rig.h"

#include <algorithm>
#include <fstream>
#include <random>
#include <utility>

#include "base/error.h"
#include "cuda/devices.h"

namespace warploom {

ModelFolder::ModelFolder(const Shape& shape)
    : path_(std::filesystem::temp_directory_path() /
            fmt::format("warploom-engine-test-{:x}", std::random_device()())) {
  std::filesystem::create_directory(path_);
  std::ofstream(path_ / "config.json") << fmt::format(
      R"({{"model_type": "{}", "num_local_experts": {}, "hidden_act": "silu",
          "num_hidden_layers": 2, "hidden_size": {}, "intermediate_size": {},
          "num_attention_heads": {}, "num_key_value_heads": {}, "head_dim": {}, "vocab_size": {},
          "max_position_embeddings": {}, "sliding_window": {}, "rms_norm_eps": 1e-5,
          "rope_theta": 10000.0, "tie_word_embeddings": false, "eos_token_id": 2,
          "torch_dtype": "bfloat16", "quantization_config": {}}})",
      shape.experts > 0 ? "mixtral" : "mistral", shape.experts, shape.hidden, shape.intermediate,
      shape.query_heads, shape.kv_heads, shape.head_dim, shape.vocabulary, shape.max_positions,
      shape.window > 0 ? std::to_string(shape.window) : "null",
      shape.float8_blocks ? R"({"quant_method": "fp8", "weight_block_size": [128, 128]})" : "null");
}

ModelFolder::~ModelFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

EngineOptions ModelFolder::options(Device device) const {
  return {.folder = path_,
          .random_weights = true,
          .device = device,
          .max_model_len = 1024,
          .max_num_seqs = 64,
          .kv_cache_tokens = 16384,
          .threads = 2};
}

void spread(EngineOptions& options, const Parallelism& parallelism) {
  options.parallelism = parallelism;
  options.threads = 1;
  if (options.device == Device::kCuda) options.devices.assign(parallelism.ranks(), 0);
}

void skip_unless_present(Device device) {
  if (device != Device::kCuda) return;
  if (const auto reason = cuda_unavailable()) GTEST_SKIP() << *reason;
}

std::vector<TokenId> random_tokens(int length, uint64_t seed, int vocabulary) {
  std::vector<TokenId> tokens(length);
  for (int i = 0; i < length; ++i) {
    tokens[i] = static_cast<TokenId>(mix_bits(mix_bits(seed) + i) % vocabulary);
  }
  return tokens;
}

EventSink Replies::sink() {
  const std::scoped_lock lock(state_->mutex);
  state_->replies.emplace_back();
  return [state = state_, index = state_->replies.size() - 1](const Event& event) {
    const std::scoped_lock sink_lock(state->mutex);
    state->replies[index].append(event);
    if (event.finish) state->changed.notify_all();
  };
}

std::vector<Reply> Replies::wait_for_all() const {
  const auto finished = [](const Reply& reply) { return reply.finish.has_value(); };
  std::unique_lock lock(state_->mutex);
  if (!state_->changed.wait_for(lock, kDeadline,
                                [&] { return std::ranges::all_of(state_->replies, finished); })) {
    // Printed too, as the engine's destructor may hang on the same step.
    ADD_FAILURE() << "no answer in " << kDeadline.count() << " s";
    throw Error("the engine did not answer");
  }
  return state_->replies;
}

std::vector<Reply> run_together(Engine& engine, const std::vector<Request>& requests) {
  Replies replies;
  std::vector<Engine::Submission> submissions;
  submissions.reserve(requests.size());
  for (const Request& request : requests) submissions.push_back({request, replies.sink()});
  engine.submit(std::move(submissions));
  return replies.wait_for_all();
}

Reply run_alone(Engine& engine, const Request& request) {
  return run_together(engine, {request}).front();
}

}  // namespace warploom

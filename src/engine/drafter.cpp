#include "engine/drafter.h"

#include <cstdlib>

#include "base/error.h"

namespace warploom {
namespace {

// The sizes of one family pad the same vocabulary differently.
constexpr int kMostPadding = 512;

Model open_whole(const EngineOptions& options, const Model& target) {
  if (options.speculate == Speculation::kMtp) return target.mtp_head(options.random_weights);
  if (options.speculate == Speculation::kEagle3) {
    return target.eagle3_head(options.speculative_model, options.random_weights);
  }
  Model model(options.speculative_model, options.random_weights, options.max_model_len);
  const ModelInfo& own = model.info();
  if (own.cache.recurrent_layers > 0) {
    throw InputError("the draft model has recurrent layers; choose one with attention alone");
  }
  if (std::abs(own.vocabulary - target.info().vocabulary) > kMostPadding) {
    throw InputError(
        "the draft model has {} tokens and the model {}; choose one with the same tokenizer",
        own.vocabulary, target.info().vocabulary);
  }
  if (own.has_position_table &&
      own.max_positions < options.max_model_len.value_or(target.info().max_positions)) {
    throw InputError("the draft model ends at {0} positions; set --max-model-len to {0}",
                     own.max_positions);
  }
  return model;
}

}  // namespace

Drafter drafter_of(const EngineOptions& options) {
  if (options.speculate == Speculation::kDraft) return Drafter::kModel;
  if (options.speculate == Speculation::kEagle3) return Drafter::kNarrowHead;
  return options.speculate == Speculation::kMtp ? Drafter::kHead : Drafter::kNgram;
}

void check_speculation(const EngineOptions& options) {
  if (options.num_speculative_tokens && options.speculate == Speculation::kNone) {
    throw InputError("--num-speculative-tokens needs --speculate");
  }
  const bool needs_folder =
      options.speculate == Speculation::kDraft || options.speculate == Speculation::kEagle3;
  if (needs_folder == options.speculative_model.empty()) {
    throw InputError("--speculative-model and --speculate draft or eagle3 need each other");
  }
  if (drafter_of(options) == Drafter::kNgram) return;
  const auto refuse = [](std::string_view flag) {
    throw InputError("a model cannot draft with {}; drop that, or use --speculate ngram", flag);
  };
  const Parallelism& parallelism = options.parallelism;
  if (parallelism.pipeline > 1) refuse("--pipeline-parallel-size");
  if (parallelism.experts && (parallelism.data > 1 || options.speculate != Speculation::kMtp)) {
    refuse("--enable-expert-parallel");
  }
  // Neither copies the drafter's part of a page.
  if (options.host_cache_gb) refuse("--host-cache-gb");
  if (options.handover != Handover::kNone) refuse("--role");
}

std::optional<Model> open_drafter(const EngineOptions& options, const Model& target,
                                  const Peers& peers) {
  if (drafter_of(options) == Drafter::kNgram) return std::nullopt;
  const Model whole = open_whole(options, target);
  whole.check(options.parallelism);
  return whole.shard(peers);
}

BackendOptions plan_drafter(const ModelInfo& drafter, BackendOptions target) {
  const int head_multiple = target.cache.head_multiple;
  target.cache = drafter.cache;
  target.cache.head_multiple = head_multiple;
  target.extra_operations = drafter.extra_operations;
  target.query_heads = drafter.query_heads;
  target.vocabulary = drafter.vocabulary;
  target.experts = drafter.experts;
  target.adapters = {};
  target.limits.outputs = target.limits.slots;
  return target;
}

}  // namespace warploom

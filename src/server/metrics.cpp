#include "server/metrics.h"

#include <fmt/format.h>

#include <algorithm>

#include "backend/step.h"

namespace warploom {
namespace {

std::string label(std::string_view name, std::string_view value) {
  std::string escaped;
  for (const char c : value) {
    if (c == '\\' || c == '"' || c == '\n') escaped += '\\';
    escaped += c == '\n' ? 'n' : c;
  }
  return fmt::format("{}=\"{}\"", name, escaped);
}

std::string joined(const std::string& labels, const std::string& more) {
  return labels.empty() ? more : labels + "," + more;
}

std::string heading(std::string_view name, std::string_view type, std::string_view help) {
  return fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name, help, type);
}

template <typename Number>
std::string sample(std::string_view name, const std::string& labels, Number value) {
  return fmt::format("{}{} {}\n", name, labels.empty() ? "" : "{" + labels + "}", value);
}

// Most figures have a name at vLLM, at TGI, or both. TGI's have no labels.
class Exposition {
 public:
  using Names = std::initializer_list<std::string_view>;

  explicit Exposition(std::string_view model_name)
      : labels_(joined(label("engine", "0"), label("model_name", model_name))) {}

  template <typename Number>
  void add(std::string_view type, Names names, Number value, std::string_view help) {
    for (const auto name : names) {
      text_ += heading(name, type, help) + sample(name, labels_of(name), value);
    }
  }

  void add(Names names, const Histogram& histogram, std::string_view help) {
    for (const auto name : names) text_ += histogram.text(name, help, labels_of(name));
  }

  void add_counters(std::string_view name, std::string_view key,
                    const std::map<std::string_view, int64_t>& counts, std::string_view help) {
    text_ += heading(name, "counter", help);
    for (const auto& [value, count] : counts) {
      text_ += sample(name, joined(labels_of(name), label(key, value)), count);
    }
  }

  void add_info(std::string_view name, const std::string& labels, std::string_view help) {
    text_ += heading(name, "gauge", help) + sample(name, joined(label("engine", "0"), labels), 1);
  }

  std::string take() { return std::move(text_); }

 private:
  std::string labels_of(std::string_view name) const {
    return name.starts_with("tgi_") ? "" : labels_;
  }

  std::string labels_;
  std::string text_;
};

void add_engine(Exposition& out, const EngineStats& stats) {
  out.add("gauge", {"vllm:num_requests_running", "tgi_batch_current_size"}, stats.running,
          "Sequences that are running.");
  out.add("gauge", {"vllm:num_requests_waiting", "tgi_queue_size"}, stats.waiting,
          "Sequences that wait to run.");
  out.add("gauge", {"vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"},
          static_cast<double>(stats.pages_in_use) / std::max(stats.total_pages, 1),
          "Share of the KV cache that sequences hold, from 0 to 1.");
  out.add("gauge", {"tgi_batch_current_max_tokens"}, int64_t{stats.pages_in_use} * kPageTokens,
          "Tokens that fit in the pages that sequences hold.");
  out.add_info(
      "vllm:cache_config_info",
      fmt::format(R"(block_size="{}",num_gpu_blocks="{}")", kPageTokens, stats.total_pages),
      "The KV cache's pages.");
  out.add("counter", {"vllm:prompt_tokens_total"}, stats.prompt_tokens, "Prompt tokens.");
  out.add("counter", {"vllm:generation_tokens_total"}, stats.generated_tokens, "Generated tokens.");
  out.add("counter", {"vllm:num_preemptions_total"}, stats.preemptions,
          "Times that a sequence gave up its pages.");
  out.add("counter", {"vllm:prefix_cache_queries_total"}, stats.queried_tokens,
          "Prompt tokens looked up in the prefix cache.");
  out.add("counter", {"vllm:prefix_cache_hits_total"}, stats.cached_tokens,
          "Prompt tokens found in the prefix cache.");
  out.add("counter", {"vllm:external_prefix_cache_hits_total"}, stats.host_cached_tokens,
          "Tokens brought back from the host cache.");
  out.add("counter", {"vllm:spec_decode_num_drafts_total"}, stats.drafts,
          "Times that a step checked a sequence's drafts.");
  out.add("counter", {"vllm:spec_decode_num_draft_tokens_total"}, stats.draft_tokens,
          "Tokens that were drafted.");
  out.add("counter", {"vllm:spec_decode_num_accepted_tokens_total"}, stats.accepted_draft_tokens,
          "Drafted tokens that were right.");
  out.add("counter", {"warploom:expert_routings_total"}, stats.experts.routings,
          "Times that a layer routed a step's tokens to experts.");
  out.add("counter", {"warploom:experts_touched_total"}, stats.experts.touched,
          "Experts that got a token, summed over those routings.");
}

void add_transfer(Exposition& out, const TransferStats& stats) {
  if (stats.handover == Handover::kGives) {
    out.add("counter", {"warploom:kv_pages_sent_total"}, stats.pages,
            "Pages sent to decode servers.");
    out.add("counter", {"warploom:kv_offers_expired_total"}, stats.misses,
            "Prompts whose pages no decode server claimed.");
  } else if (stats.handover == Handover::kTakes) {
    out.add("counter", {"warploom:kv_pages_received_total"}, stats.pages,
            "Pages received from prefill servers.");
    out.add("counter", {"warploom:kv_transfers_failed_total"}, stats.misses,
            "Prompts of which some pages did not come.");
  }
}

std::string_view failure_kind(int status) {
  if (status == 429) return "overloaded";
  if (status == kClientLeftStatus) return "dropped";
  return status < 500 ? "validation" : "generation";
}

}  // namespace

Histogram Histogram::of_seconds() {
  return {0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25,
          0.5,   0.75,   1,     2.5,    5,    10,    20,   40,   80,   160,   640, 2560};
}

Histogram Histogram::of_tokens() {
  return {1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5};
}

void Histogram::observe(double value, int64_t times) {
  counts_[std::ranges::lower_bound(bounds_, value) - bounds_.begin()] += times;
  sum_ += value * static_cast<double>(times);
}

std::string Histogram::text(std::string_view name, std::string_view help,
                            const std::string& labels) const {
  std::string text = heading(name, "histogram", help);
  const std::string base(name);
  int64_t count = 0;
  for (size_t i = 0; i < counts_.size(); ++i) {
    std::string bound = i < bounds_.size() ? fmt::format("{}", bounds_[i]) : "+Inf";
    // Queries match this label as text, and Python's exporter writes 1 as "1.0".
    if (bound.find_first_of(".+") == std::string::npos) bound += ".0";
    count += counts_[i];
    text += sample(base + "_bucket", joined(labels, label("le", bound)), count);
  }
  return text + sample(base + "_sum", labels, sum_) + sample(base + "_count", labels, count);
}

void Metrics::add_tokens(const ReplyRecord& reply, int64_t tokens, double now) {
  if (!reply.first_token) return first_token_.observe(now);
  between_tokens_.observe((now - reply.latest_token) / static_cast<double>(tokens), tokens);
}

void Metrics::add_reply(const ReplyRecord& reply, FinishReason finish, double now) {
  ++replies_[name_of(finish)];
  if (finish == FinishReason::kCancelled) return;
  const double scheduled = reply.scheduled.value_or(now);
  const double first_token = reply.first_token.value_or(now);
  whole_.observe(now);
  validation_.observe(reply.submitted);
  queue_.observe(scheduled - reply.submitted);
  prefill_.observe(first_token - scheduled);
  decode_.observe(now - first_token);
  inference_.observe(now - scheduled);
  if (reply.generated_tokens > 1) {
    mean_between_tokens_.observe((now - first_token) /
                                 static_cast<double>(reply.generated_tokens - 1));
  }
  prompt_tokens_.observe(static_cast<double>(reply.prompt_tokens));
  generated_tokens_.observe(static_cast<double>(reply.generated_tokens));
  max_tokens_.observe(static_cast<double>(reply.max_tokens));
}

void Metrics::add_call(int status) {
  ++calls_;
  ++(status == 200 ? good_calls_ : failed_calls_[failure_kind(status)]);
}

std::string Metrics::text(std::string_view model_name, const EngineStats& stats,
                          const TransferStats& transfer) const {
  Exposition out(model_name);
  add_engine(out, stats);
  add_transfer(out, transfer);
  out.add_counters("vllm:request_success_total", "finished_reason", replies_, "Ended replies.");
  out.add("counter", {"tgi_request_count"}, calls_, "Calls to generate that have ended.");
  out.add("counter", {"tgi_request_success"}, good_calls_, "Calls that were answered in full.");
  out.add_counters("tgi_request_failure", "err", failed_calls_, "Calls that were not.");
  out.add({"vllm:time_to_first_token_seconds"}, first_token_, "From arrival to the first token.");
  out.add({"vllm:inter_token_latency_seconds", "vllm:time_per_output_token_seconds"},
          between_tokens_, "From one token to the next.");
  out.add(
      {"vllm:request_time_per_output_token_seconds", "tgi_request_mean_time_per_token_duration"},
      mean_between_tokens_, "A reply's mean time from one token to the next.");
  out.add({"vllm:e2e_request_latency_seconds", "tgi_request_duration"}, whole_,
          "From arrival to the end.");
  out.add({"tgi_request_validation_duration"}, validation_, "From arrival to the queue.");
  out.add({"vllm:request_queue_time_seconds", "tgi_request_queue_duration"}, queue_,
          "In the queue.");
  out.add({"vllm:request_prefill_time_seconds"}, prefill_, "From the queue to the first token.");
  out.add({"vllm:request_decode_time_seconds"}, decode_, "From the first token to the end.");
  out.add({"vllm:request_inference_time_seconds", "tgi_request_inference_duration"}, inference_,
          "From the queue to the end.");
  out.add({"vllm:request_prompt_tokens", "tgi_request_input_length"}, prompt_tokens_,
          "Tokens in a prompt.");
  out.add({"vllm:request_generation_tokens", "tgi_request_generated_tokens"}, generated_tokens_,
          "Tokens in a reply.");
  out.add({"vllm:request_params_max_tokens", "tgi_request_max_new_tokens"}, max_tokens_,
          "Tokens that a reply was allowed.");
  return out.take();
}

std::string_view name_of(FinishReason finish) {
  if (finish == FinishReason::kStop) return "stop";
  return finish == FinishReason::kLength ? "length" : "abort";
}

}  // namespace warploom

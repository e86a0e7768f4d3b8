// Warploom's C++17 API: header-only, over warploom.h, whose comments hold here too. Failures throw
// warploom::Error.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <variant>
#include <vector>

#include "warploom/warploom.h"

namespace warploom {
inline namespace v0 {  // Keeps these symbols apart from the engine's own.

using RequestId = uint64_t;
using Tokens = std::vector<int32_t>;
using Timeout = std::optional<std::chrono::milliseconds>;  // Absent: no limit.

class Error : public std::runtime_error {
 public:
  explicit Error(const warploom_error* error)
      : std::runtime_error(warploom_error_message(error)),
        code_(warploom_error_code(error)),
        field_(warploom_error_field(error)) {}

  int32_t code() const { return code_; }  // A WARPLOOM_ERROR_.
  const std::string& field() const { return field_; }

 private:
  int32_t code_;
  std::string field_;
};

struct Options {
  std::string device = "auto";
  std::string dtype = "auto";
  int32_t threads = 0;  // Here and below, zero leaves the choice to the engine.
  int32_t max_model_len = 0;
  int32_t max_num_seqs = 0;
  int32_t max_num_batched_tokens = 0;
  int64_t kv_cache_tokens = 0;
  double gpu_memory_utilization = 0;
  bool enable_prefix_caching = true;
  bool random_weights = false;
  // An exception fails the opening.
  std::function<void(std::string_view file, uint64_t done_bytes, uint64_t total_bytes)> download{};
  std::function<void(RequestId)> notify{};  // An exception is ignored.
  std::string quantization = "none";
  std::string kv_cache_dtype = "auto";
  int32_t tensor_parallel_size = 0;
  int32_t pipeline_parallel_size = 0;
  int32_t data_parallel_size = 0;
  bool enable_expert_parallel = false;
  std::string speculate = "none";
  int32_t num_speculative_tokens = 0;
  double host_cache_gb = 0;
  double idle_sleep = 0;
  bool enable_sleep_mode = false;
  bool enable_lora = false;
  int32_t max_loras = 0;
  int32_t max_lora_rank = 0;
  std::string speculative_model;
};

struct ChatJson {
  std::string json;  // {"messages": [...]}, as in warploom_request::chat_json.
};

enum class Format {
  kText = WARPLOOM_FORMAT_TEXT,
  kJsonObject = WARPLOOM_FORMAT_JSON_OBJECT,
  kJsonSchema = WARPLOOM_FORMAT_JSON_SCHEMA,
  kRegex = WARPLOOM_FORMAT_REGEX,
  kGrammar = WARPLOOM_FORMAT_GRAMMAR,
};

enum class FinishReason {
  kNone = WARPLOOM_FINISH_NONE,
  kStop = WARPLOOM_FINISH_STOP,
  kLength = WARPLOOM_FINISH_LENGTH,
  kToolCalls = WARPLOOM_FINISH_TOOL_CALLS,
  kCancelled = WARPLOOM_FINISH_CANCELLED,
  kDeadline = WARPLOOM_FINISH_DEADLINE,
  kError = WARPLOOM_FINISH_ERROR,
};

// As warploom_mask_fn. An exception fails its request alone.
using Mask = std::function<void(const int32_t* generated, size_t generated_count, uint32_t* mask,
                                size_t mask_words)>;

// What is absent has the model's default.
struct Request {
  std::variant<std::string, ChatJson, Tokens> prompt{};
  std::optional<int32_t> max_tokens{};
  int32_t min_tokens = 0;
  std::optional<float> temperature{};
  std::optional<int32_t> top_k{};
  std::optional<float> top_p{};
  std::optional<float> min_p{};
  std::optional<float> repetition_penalty{};
  std::optional<float> presence_penalty{};
  std::optional<float> frequency_penalty{};
  std::optional<int32_t> logprobs{};
  bool prompt_logprobs = false;
  bool ignore_eos = false;
  bool keep_stop = false;
  bool keep_special_tokens = false;
  bool stream = true;
  std::optional<uint64_t> seed{};
  std::vector<std::string> stop_strings{};
  Tokens stop_tokens{};
  Tokens allowed_tokens{};
  std::vector<warploom_logit_bias> logit_bias{};
  Format format = Format::kText;
  std::string format_text{};
  Mask mask{};  // Copied, and kept until the final event is taken.
  std::string cache_salt{};
  int64_t priority = 0;
  std::chrono::milliseconds deadline{0};
  void* user_data = nullptr;
  std::string adapter{};
};

// As warploom_update.
struct Update {
  std::string folder{};
  std::vector<warploom_tensor> tensors{};
  std::string version{};
  bool more_follow = false;
  bool cancel = false;
};

// Owns a warploom_event, whose other fields `->` reaches.
class Event {
 public:
  explicit Event(warploom_event* event) : event_(event, warploom_event_free) {}

  const warploom_event* operator->() const { return event_.get(); }
  RequestId request_id() const { return event_->request_id; }
  FinishReason finish_reason() const { return static_cast<FinishReason>(event_->finish_reason); }
  bool is_final() const { return finish_reason() != FinishReason::kNone; }
  Tokens tokens() const { return {event_->tokens, event_->tokens + event_->token_count}; }
  // These two live as long as the event or a copy of it.
  std::string_view text() const { return {event_->text, event_->text_size}; }
  std::string_view reasoning() const { return {event_->reasoning, event_->reasoning_size}; }

  void throw_if_failed() const {
    if (event_->error != nullptr) throw Error(event_->error);
  }

 private:
  std::shared_ptr<const warploom_event> event_;
};

// An engine. Any thread may call any method. Destruction cancels what is unfinished.
class Executor {
 public:
  explicit Executor(const std::string& model, Options options = {})
      : state_(std::make_unique<State>()) {
    const Options& kept = state_->options = std::move(options);
    warploom_engine_options raw{};
    raw.struct_size = sizeof raw;
    raw.device = kept.device.c_str();
    raw.dtype = kept.dtype.c_str();
    // The defaults stay null, so that a library that lacks these fields accepts the struct.
    if (kept.quantization != "none") raw.quantization = kept.quantization.c_str();
    if (kept.kv_cache_dtype != "auto") raw.kv_cache_dtype = kept.kv_cache_dtype.c_str();
    raw.threads = kept.threads;
    raw.max_model_len = kept.max_model_len;
    raw.max_num_seqs = kept.max_num_seqs;
    raw.max_num_batched_tokens = kept.max_num_batched_tokens;
    raw.kv_cache_tokens = kept.kv_cache_tokens;
    raw.gpu_memory_utilization = kept.gpu_memory_utilization;
    raw.disable_prefix_caching = !kept.enable_prefix_caching;
    raw.random_weights = kept.random_weights;
    raw.tensor_parallel_size = kept.tensor_parallel_size;
    raw.pipeline_parallel_size = kept.pipeline_parallel_size;
    raw.data_parallel_size = kept.data_parallel_size;
    raw.enable_expert_parallel = kept.enable_expert_parallel;
    if (kept.speculate != "none") raw.speculate = kept.speculate.c_str();
    raw.num_speculative_tokens = kept.num_speculative_tokens;
    raw.host_cache_gb = kept.host_cache_gb;
    raw.idle_sleep = kept.idle_sleep;
    raw.enable_sleep_mode = kept.enable_sleep_mode;
    raw.enable_lora = kept.enable_lora;
    raw.max_loras = kept.max_loras;
    raw.max_lora_rank = kept.max_lora_rank;
    if (!kept.speculative_model.empty()) raw.speculative_model = kept.speculative_model.c_str();
    if (kept.download)
      raw.download = call<decltype(kept.download), const char*, uint64_t, uint64_t>;
    raw.download_user_data = &state_->options.download;
    if (kept.notify) {
      raw.notify = [](void* notify, uint64_t id) { call<decltype(Options::notify)>(notify, id); };
    }
    raw.notify_user_data = &state_->options.notify;
    check(warploom_engine_open(model.c_str(), &raw, &state_->engine));
  }

  RequestId submit(const Request& request) { return submit_all(&request, 1).front(); }
  std::vector<RequestId> submit_batch(const std::vector<Request>& requests) {
    return submit_all(requests.data(), requests.size());
  }

  // Submits, and waits for the whole reply. Not while another thread waits for any request.
  Event generate(Request request) {
    request.stream = false;
    Event reply = wait(submit(request)).value();
    reply.throw_if_failed();
    return reply;
  }

  // Empty after the timeout.
  std::optional<Event> wait(RequestId id, Timeout timeout = {}) {
    const int64_t limit = !timeout ? WARPLOOM_FOREVER : timeout->count() > 0 ? timeout->count() : 0;
    warploom_event* taken = nullptr;
    check(warploom_wait(handle(), id, limit, &taken));
    if (taken == nullptr) return std::nullopt;
    Event event(taken);
    if (event.is_final()) take_mask(event.request_id());
    return event;
  }
  std::optional<Event> wait_any(Timeout timeout = {}) {
    return wait(WARPLOOM_ANY_REQUEST, timeout);
  }

  size_t ready_count(RequestId id = WARPLOOM_ANY_REQUEST) const {
    return warploom_ready_count(handle(), id);
  }
  void cancel(RequestId id) { warploom_cancel(handle(), id); }

  // Upkeep, as in warploom.h. Tags are made of its WARPLOOM_MEMORY values.
  void sleep(int32_t level = 1, int32_t tags = WARPLOOM_MEMORY_ALL, bool cancel = true) {
    check(warploom_engine_sleep(handle(), level, tags, cancel));
  }
  void wake(int32_t tags = WARPLOOM_MEMORY_ALL) { check(warploom_engine_wake(handle(), tags)); }
  int32_t sleeping() const {
    int32_t tags = 0;
    check(warploom_engine_get_sleeping(handle(), &tags));
    return tags;
  }
  void update_weights(const Update& update = {}) {
    warploom_update raw{};
    raw.struct_size = sizeof raw;
    if (!update.folder.empty()) raw.folder = update.folder.c_str();
    if (!update.tensors.empty()) raw.tensors = update.tensors.data();
    raw.tensor_count = update.tensors.size();
    if (!update.version.empty()) raw.version = update.version.c_str();
    raw.more_follow = update.more_follow;
    raw.cancel = update.cancel;
    check(warploom_engine_update_weights(handle(), &raw));
  }
  void reset_prefix_cache() { check(warploom_engine_reset_prefix_cache(handle())); }
  void load_adapter(const std::string& name, const std::string& folder) {
    check(warploom_engine_load_adapter(handle(), name.c_str(), folder.c_str()));
  }
  void unload_adapter(const std::string& name) {
    check(warploom_engine_unload_adapter(handle(), name.c_str()));
  }
  void shutdown() { warploom_engine_shutdown(handle()); }

  warploom_engine_info info() const { return get(warploom_engine_get_info); }
  warploom_stats stats() const { return get(warploom_engine_get_stats); }

  Tokens tokenize(std::string_view text, bool add_special_tokens = true) const {
    int32_t* tokens = nullptr;
    size_t count = 0;
    check(
        warploom_tokenize(handle(), text.data(), text.size(), add_special_tokens, &tokens, &count));
    const Memory owner(tokens, warploom_free);
    return {tokens, tokens + count};
  }

  std::string detokenize(const Tokens& tokens, bool keep_special_tokens = false) const {
    char* text = nullptr;
    size_t size = 0;
    check(warploom_detokenize(handle(), tokens.data(), tokens.size(), keep_special_tokens, &text,
                              &size));
    const Memory owner(text, warploom_free);
    return {text, size};
  }

  warploom_engine* handle() const { return state_->engine; }  // For the C API.

 private:
  using Memory = std::unique_ptr<void, void (*)(void*)>;

  // Callbacks point into this, so it stays where it is when the executor moves.
  struct State {
    ~State() { warploom_engine_close(engine); }

    Options options;
    std::mutex mutex;
    std::unordered_map<RequestId, std::unique_ptr<Mask>> masks;
    warploom_engine* engine = nullptr;
  };

  static void check(warploom_error* error) {
    const std::unique_ptr<warploom_error, void (*)(warploom_error*)> owner(error,
                                                                           warploom_error_free);
    if (error != nullptr) throw Error(error);
  }

  template <typename Function, typename... Args>
  static bool call(void* function, Args... args) noexcept {
    try {
      (*static_cast<Function*>(function))(args...);
      return true;
    } catch (...) {
      return false;
    }
  }

  template <typename Struct>
  Struct get(warploom_error* (*read)(warploom_engine*, Struct*)) const {
    Struct result{};
    result.struct_size = sizeof result;
    check(read(handle(), &result));
    return result;
  }

  // The result points into `request` and `stops`.
  warploom_request to_c(const Request& request, std::vector<const char*>& stops) const {
    warploom_request raw;
    check(warploom_request_init(handle(), &raw, sizeof raw));
    if (const auto* text = std::get_if<std::string>(&request.prompt)) {
      raw.text = text->c_str();
      raw.text_size = text->size();
    } else if (const auto* tokens = std::get_if<Tokens>(&request.prompt)) {
      raw.tokens = tokens->data();
      raw.token_count = tokens->size();
    } else {
      raw.chat_json = std::get<ChatJson>(request.prompt).json.c_str();
    }
    raw.max_tokens = request.max_tokens.value_or(raw.max_tokens);
    raw.min_tokens = request.min_tokens;
    raw.temperature = request.temperature.value_or(raw.temperature);
    raw.top_k = request.top_k.value_or(raw.top_k);
    raw.top_p = request.top_p.value_or(raw.top_p);
    raw.min_p = request.min_p.value_or(raw.min_p);
    raw.repetition_penalty = request.repetition_penalty.value_or(raw.repetition_penalty);
    raw.presence_penalty = request.presence_penalty.value_or(raw.presence_penalty);
    raw.frequency_penalty = request.frequency_penalty.value_or(raw.frequency_penalty);
    raw.logprobs = request.logprobs.value_or(raw.logprobs);
    raw.prompt_logprobs = request.prompt_logprobs;
    raw.ignore_eos = request.ignore_eos;
    raw.keep_stop = request.keep_stop;
    raw.keep_special_tokens = request.keep_special_tokens;
    raw.stream = request.stream;
    raw.has_seed = request.seed.has_value();
    raw.seed = request.seed.value_or(0);
    for (const std::string& stop : request.stop_strings) stops.push_back(stop.c_str());
    raw.stop_strings = stops.data();
    raw.stop_string_count = stops.size();
    raw.stop_tokens = request.stop_tokens.data();
    raw.stop_token_count = request.stop_tokens.size();
    raw.allowed_tokens = request.allowed_tokens.data();
    raw.allowed_token_count = request.allowed_tokens.size();
    raw.logit_bias = request.logit_bias.data();
    raw.logit_bias_count = request.logit_bias.size();
    raw.format = static_cast<int32_t>(request.format);
    raw.format_text = request.format_text.c_str();
    raw.cache_salt = request.cache_salt.c_str();
    raw.adapter = request.adapter.c_str();
    raw.priority = request.priority;
    raw.deadline_ms = request.deadline.count();
    raw.user_data = request.user_data;
    return raw;
  }

  std::vector<RequestId> submit_all(const Request* requests, size_t count) {
    std::vector<std::vector<const char*>> stops(count);
    std::vector<warploom_request> raw;
    std::vector<std::pair<size_t, std::unique_ptr<Mask>>> masks;
    for (size_t i = 0; i < count; ++i) {
      raw.push_back(to_c(requests[i], stops[i]));
      if (!requests[i].mask) continue;
      masks.emplace_back(i, std::make_unique<Mask>(requests[i].mask));
      raw[i].mask = call<Mask, const int32_t*, size_t, uint32_t*, size_t>;
      raw[i].mask_user_data = masks.back().second.get();
    }
    std::vector<RequestId> ids(count);
    // Another thread may take a final event before the id comes back, and must find its mask.
    std::unique_lock<std::mutex> lock(state_->mutex, std::defer_lock);
    if (!masks.empty()) lock.lock();
    check(warploom_submit_batch(handle(), raw.data(), count, ids.data()));
    for (auto& [index, mask] : masks) state_->masks[ids[index]] = std::move(mask);
    return ids;
  }

  std::unique_ptr<Mask> take_mask(RequestId id) {
    const std::lock_guard<std::mutex> lock(state_->mutex);
    auto node = state_->masks.extract(id);
    return node ? std::move(node.mapped()) : nullptr;
  }

  std::unique_ptr<State> state_;
};

}  // namespace v0
}  // namespace warploom

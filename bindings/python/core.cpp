// warploom._core: the C API with Python's types and exceptions. No thread of the engine ever takes
// the GIL, so Python can neither hold up a step nor deadlock with one.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <warploom/warploom.h>

#include <memory>
#include <mutex>
#include <span>
#include <stdexcept>

#include "errors.h"
#include "ops.h"
#include "upkeep.h"

namespace nb = nanobind;

namespace {

using Tokens = std::vector<int32_t>;
using Score = std::tuple<int32_t, float, int32_t, std::vector<std::pair<int32_t, float>>>;
using LogLines = std::vector<std::pair<int32_t, std::string>>;
using Progress = nb::typed<nb::callable, bool(std::string, uint64_t, uint64_t)>;

// Lines wait here until Python takes them.
struct Log {
  static constexpr size_t kMaxLines = 1000;
  std::mutex mutex;
  LogLines lines;

  static void append(void* user_data, int32_t level, const char* line) {
    Log& log = *static_cast<Log*>(user_data);
    const std::scoped_lock lock(log.mutex);
    if (log.lines.size() < kMaxLines) log.lines.emplace_back(level, line);
  }
};

// The C structs, owning what their pointers will refer to. Python sets the plain fields in place.
struct Options : warploom_engine_options {
  Options() : warploom_engine_options{.struct_size = sizeof(warploom_engine_options)} {}
  std::string device_name;
  std::string dtype_name;
  std::string quantization_name = "none";
  std::string kv_cache_dtype_name;
  std::string speculate_name = "none";
  std::string speculative_model_name;
};

struct Request : warploom_request {
  std::optional<std::string> prompt, chat, constraint, salt, adapter_name;
  std::optional<Tokens> prompt_ids;
  std::vector<std::string> stop;
  Tokens stop_ids, allowed_ids;
  std::map<int32_t, float> biases;
  uintptr_t tag = 0;

  // Valid until this changes.
  warploom_request view() {
    warploom_request request = *this;
    if (prompt) request.text = prompt->data(), request.text_size = prompt->size();
    if (prompt_ids) request.tokens = prompt_ids->data(), request.token_count = prompt_ids->size();
    request.chat_json = c_string(chat, "messages");
    request.format_text = c_string(constraint, "structured_outputs");
    request.cache_salt = c_string(salt, "cache_salt");
    request.adapter = c_string(adapter_name, "adapter");
    stop_view_.clear();
    for (const std::string& each : stop) stop_view_.push_back(c_string(each, "stop"));
    request.stop_strings = stop_view_.data(), request.stop_string_count = stop_view_.size();
    request.stop_tokens = stop_ids.data(), request.stop_token_count = stop_ids.size();
    request.allowed_tokens = allowed_ids.data(), request.allowed_token_count = allowed_ids.size();
    bias_view_.clear();
    for (const auto& [token, bias] : biases) bias_view_.push_back({token, bias});
    request.logit_bias = bias_view_.data(), request.logit_bias_count = bias_view_.size();
    request.user_data = reinterpret_cast<void*>(tag);
    return request;
  }

 private:
  std::vector<const char*> stop_view_;
  std::vector<warploom_logit_bias> bias_view_;
};

struct Event {
  Owned<warploom_event, warploom_event_free> owned;
  const warploom_event* operator->() const { return owned.get(); }
};

std::vector<Score> scores(const warploom_token_score* first, size_t count) {
  std::vector<Score> result;
  for (const warploom_token_score& score : std::span(first, first ? count : 0)) {
    std::vector<std::pair<int32_t, float>> top;
    for (const auto& each : std::span(score.top, score.top_count)) {
      top.emplace_back(each.token, each.logprob);
    }
    result.emplace_back(score.token, score.logprob, score.rank, std::move(top));
  }
  return result;
}

// Once it has said no, Python may be exiting, and is not called again.
struct Download {
  nb::handle progress;
  bool wanted = true;

  static bool report(void* user_data, const char* file, uint64_t done, uint64_t total) {
    Download& download = *static_cast<Download*>(user_data);
    if (!download.wanted) return false;
    const nb::gil_scoped_acquire gil;
    try {
      download.wanted = download.progress(file, done, total).is(Py_True);
    } catch (nb::python_error& error) {
      error.discard_as_unraisable(download.progress);
    }
    return download.wanted;
  }
};

class Engine : public Upkeep {
 public:
  Engine(const std::string& model, const Options& given, const Progress& progress) {
    Download download{progress};
    warploom_engine_options options = given;
    options.device = c_string(given.device_name, "device");
    options.dtype = c_string(given.dtype_name, "dtype");
    options.quantization = c_string(given.quantization_name, "quantization");
    options.kv_cache_dtype = c_string(given.kv_cache_dtype_name, "kv_cache_dtype");
    options.speculate = c_string(given.speculate_name, "speculate");
    options.speculative_model = c_string(given.speculative_model_name, "speculative_model");
    options.download = Download::report;
    options.download_user_data = &download;
    warploom_engine* opened = nullptr;
    const nb::gil_scoped_release released;
    check(warploom_engine_open(c_string(model, "model"), &options, &opened));
    engine.reset(opened);
  }

  Request request() const {
    Request request{};
    check(warploom_request_init(engine.get(), &request, sizeof(warploom_request)));
    return request;
  }

  std::vector<uint64_t> submit(std::vector<Request> requests) const {
    std::vector<warploom_request> views;
    for (Request& each : requests) views.push_back(each.view());
    std::vector<uint64_t> ids(views.size());
    check(warploom_submit_batch(engine.get(), views.data(), views.size(), ids.data()));
    return ids;
  }

  std::optional<Event> wait() const {
    warploom_event* event = nullptr;
    const Owned<warploom_error, warploom_error_free> error{
        warploom_wait(engine.get(), WARPLOOM_ANY_REQUEST, WARPLOOM_FOREVER, &event)};
    if (warploom_error_code(error.get()) == WARPLOOM_ERROR_SHUT_DOWN) return std::nullopt;
    if (error) throw_error(error.get());
    return Event{decltype(Event::owned){event}};
  }

  void cancel(const std::vector<uint64_t>& ids) const {
    for (const uint64_t id : ids) warploom_cancel(engine.get(), id);
  }

  void shutdown() const { warploom_engine_shutdown(engine.get()); }

  warploom_stats stats() const {
    warploom_stats stats{.struct_size = sizeof(warploom_stats)};
    check(warploom_engine_get_stats(engine.get(), &stats));
    return stats;
  }

  bool has_tokenizer() const {
    warploom_engine_info info{.struct_size = sizeof(warploom_engine_info)};
    check(warploom_engine_get_info(engine.get(), &info));
    return info.has_tokenizer;
  }

  Tokens tokenize(const std::string& text, bool add_special) const {
    int32_t* tokens = nullptr;
    size_t count = 0;
    check(warploom_tokenize(engine.get(), text.data(), text.size(), add_special, &tokens, &count));
    const Owned<int32_t, warploom_free> owned{tokens};
    return {tokens, tokens + count};
  }

  std::string detokenize(const Tokens& ids, bool keep_special) const {
    char* text = nullptr;
    size_t size = 0;
    check(warploom_detokenize(engine.get(), ids.data(), ids.size(), keep_special, &text, &size));
    const Owned<char, warploom_free> owned{text};
    return {text, size};
  }
};

// Fields have the names that Python's users know, because errors quote them.
void bind_inputs(nb::module_& module) {
  nb::class_<Options>(module, "Options")
      .def(nb::init<>())
      .def_rw("device", &Options::device_name)
      .def_rw("dtype", &Options::dtype_name)
      .def_rw("quantization", &Options::quantization_name)
      .def_rw("kv_cache_dtype", &Options::kv_cache_dtype_name)
      .def_rw("threads", &Options::threads)
      .def_rw("max_model_len", &Options::max_model_len)
      .def_rw("max_num_seqs", &Options::max_num_seqs)
      .def_rw("max_num_batched_tokens", &Options::max_num_batched_tokens)
      .def_rw("kv_cache_tokens", &Options::kv_cache_tokens)
      .def_rw("gpu_memory_utilization", &Options::gpu_memory_utilization)
      .def_rw("disable_prefix_caching", &Options::disable_prefix_caching)
      .def_rw("tensor_parallel_size", &Options::tensor_parallel_size)
      .def_rw("pipeline_parallel_size", &Options::pipeline_parallel_size)
      .def_rw("data_parallel_size", &Options::data_parallel_size)
      .def_rw("enable_expert_parallel", &Options::enable_expert_parallel)
      .def_rw("speculate", &Options::speculate_name)
      .def_rw("num_speculative_tokens", &Options::num_speculative_tokens)
      .def_rw("speculative_model", &Options::speculative_model_name)
      .def_rw("enable_lora", &Options::enable_lora)
      .def_rw("max_loras", &Options::max_loras)
      .def_rw("max_lora_rank", &Options::max_lora_rank)
      .def_rw("host_cache_gb", &Options::host_cache_gb)
      .def_rw("idle_sleep", &Options::idle_sleep)
      .def_rw("enable_sleep_mode", &Options::enable_sleep_mode)
      .def_rw("random_weights", &Options::random_weights);

  nb::class_<Request>(module, "Request")
      .def_rw("prompt", &Request::prompt)
      .def_rw("chat_json", &Request::chat)
      .def_rw("prompt_token_ids", &Request::prompt_ids)
      .def_rw("max_tokens", &Request::max_tokens)
      .def_rw("min_tokens", &Request::min_tokens)
      .def_rw("temperature", &Request::temperature)
      .def_rw("top_k", &Request::top_k)
      .def_rw("top_p", &Request::top_p)
      .def_rw("min_p", &Request::min_p)
      .def_rw("repetition_penalty", &Request::repetition_penalty)
      .def_rw("presence_penalty", &Request::presence_penalty)
      .def_rw("frequency_penalty", &Request::frequency_penalty)
      .def_rw("logprobs", &Request::logprobs)
      .def_rw("prompt_logprobs", &Request::prompt_logprobs)
      .def_rw("ignore_eos", &Request::ignore_eos)
      .def_rw("include_stop_str_in_output", &Request::keep_stop)
      .def_rw("keep_special_tokens", &Request::keep_special_tokens)
      .def_rw("stream", &Request::stream)
      .def_rw("has_seed", &Request::has_seed)
      .def_rw("seed", &Request::seed)
      .def_rw("stop", &Request::stop)
      .def_rw("stop_token_ids", &Request::stop_ids)
      .def_rw("allowed_token_ids", &Request::allowed_ids)
      .def_rw("logit_bias", &Request::biases)
      .def_rw("format", &Request::format)
      .def_rw("structured_outputs", &Request::constraint)
      .def_rw("cache_salt", &Request::salt)
      .def_rw("adapter", &Request::adapter_name)
      .def_rw("priority", &Request::priority)
      .def_rw("deadline_ms", &Request::deadline_ms)
      .def_rw("tag", &Request::tag);

  module.attr("FORMAT_JSON_OBJECT") = int{WARPLOOM_FORMAT_JSON_OBJECT};
  module.attr("FORMAT_JSON_SCHEMA") = int{WARPLOOM_FORMAT_JSON_SCHEMA};
  module.attr("FORMAT_REGEX") = int{WARPLOOM_FORMAT_REGEX};
  module.attr("FORMAT_GRAMMAR") = int{WARPLOOM_FORMAT_GRAMMAR};
}

std::optional<std::string_view> finish_reason(const Event& event) {
  switch (event->finish_reason) {
    case WARPLOOM_FINISH_NONE:
      return std::nullopt;
    case WARPLOOM_FINISH_STOP:
      return "stop";
    case WARPLOOM_FINISH_LENGTH:
      return "length";
    case WARPLOOM_FINISH_TOOL_CALLS:
      return "tool_calls";
    case WARPLOOM_FINISH_CANCELLED:
      return "abort";
    case WARPLOOM_FINISH_DEADLINE:
      return "timeout";
    default:
      return "error";
  }
}

auto tool_calls(const Event& event) {
  std::vector<std::tuple<int32_t, std::string, std::string, std::string>> calls;
  for (const auto& call : std::span(event->tool_calls, event->tool_call_count)) {
    calls.emplace_back(call.index, call.id, call.name, call.arguments);
  }
  return calls;
}

void bind_outputs(nb::module_& module) {
  using E = const Event&;
  nb::class_<Event>(module, "Event")
      .def("check", [](E e) { e->error ? throw_error(e->error) : void(); })
      .def_prop_ro("tag", [](E e) { return reinterpret_cast<uintptr_t>(e->user_data); })
      .def_prop_ro("request_id", [](E e) { return e->request_id; })
      .def_prop_ro("finish_reason", finish_reason)
      .def_prop_ro("stop_token", [](E e) { return e->stop_token; })
      .def_prop_ro("stop_string", [](E e) { return e->stop_string; })
      .def_prop_ro("tokens", [](E e) { return Tokens(e->tokens, e->tokens + e->token_count); })
      .def_prop_ro("scores", [](E e) { return scores(e->scores, e->token_count); })
      .def_prop_ro("text", [](E e) { return nb::str(e->text, e->text_size); })
      .def_prop_ro("reasoning", [](E e) { return nb::str(e->reasoning, e->reasoning_size); })
      .def_prop_ro("tool_calls", tool_calls)
      .def_prop_ro(
          "prompt_tokens",
          [](E e) { return Tokens(e->prompt_tokens, e->prompt_tokens + e->prompt_token_count); })
      .def_prop_ro("prompt_scores",
                   [](E e) { return scores(e->prompt_scores, e->prompt_score_count); })
      .def_prop_ro("weight_version", [](E e) { return e->weight_version; })
      .def_prop_ro("cached_tokens", [](E e) { return e->total_cached_tokens; });

  nb::class_<warploom_stats>(module, "Stats", "As of the latest step.")
      .def_ro("waiting_requests", &warploom_stats::waiting_requests)
      .def_ro("running_requests", &warploom_stats::running_requests)
      .def_ro("page_tokens", &warploom_stats::page_tokens)
      .def_ro("pages_in_use", &warploom_stats::pages_in_use)
      .def_ro("total_pages", &warploom_stats::total_pages)
      .def_ro("steps", &warploom_stats::steps)
      .def_ro("preemptions", &warploom_stats::preemptions)
      .def_ro("prompt_tokens", &warploom_stats::prompt_tokens)
      .def_ro("queried_tokens", &warploom_stats::queried_tokens)
      .def_ro("cached_tokens", &warploom_stats::cached_tokens)
      .def_ro("generated_tokens", &warploom_stats::generated_tokens);
}

}  // namespace

NB_MODULE(_core, module) {
  nb::set_leak_warnings(false);  // Daemon threads may still hold objects at exit.
  bind_inputs(module);
  bind_outputs(module);
  bind_ops(module);
  bind_upkeep(module);

  const nb::call_guard<nb::gil_scoped_release> without_gil;
  nb::class_<Engine, Upkeep>(module, "Engine")
      .def(nb::init<const std::string&, const Options&, const Progress&>())
      .def("request", &Engine::request, "One with the model's defaults.")
      .def("submit", &Engine::submit, without_gil, "Queues all of them, or none.")
      .def("wait", &Engine::wait, without_gil, "Any request's next event; None after the last.")
      .def("cancel", &Engine::cancel, without_gil)
      .def("shutdown", &Engine::shutdown, without_gil)
      .def("stats", &Engine::stats, without_gil)
      .def("tokenize", &Engine::tokenize, without_gil)
      .def("detokenize", &Engine::detokenize, without_gil)
      .def_prop_ro("has_tokenizer", &Engine::has_tokenizer);

  // Never freed: an engine may outlive the module.
  Log* log = new Log;
  warploom_set_log_callback(Log::append, log, WARPLOOM_LOG_INFO);
  module.def("take_log", [log] {
    const std::scoped_lock lock(log->mutex);
    return std::exchange(log->lines, {});
  });
  module.def("version", warploom_version);
}

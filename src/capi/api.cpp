// The functions of warploom.h that take an engine.
#include <cstdlib>
#include <new>
#include <numeric>
#include <string_view>

#include "backend/step.h"
#include "capi/boundary.h"
#include "capi/handle.h"
#include "engine/model_folders.h"
#include "engine/option_names.h"

using namespace warploom;        // NOLINT(google-build-using-namespace)
using namespace warploom::capi;  // NOLINT(google-build-using-namespace)

namespace {

// Null leaves `value` at its default.
template <typename Value>
void read_choice(const char* field, const char* name, const OptionNames<Value>& names,
                 Value& value) {
  if (name == nullptr) return;
  const auto found = names.values.find(name);
  if (found == names.values.end()) {
    throw FieldError(field, "{} is '{}'; it must be {}", field, name, names.usual);
  }
  value = found->second;
}

template <typename T>
std::optional<T> unless_zero(T value) {
  return value != 0 ? std::optional(value) : std::nullopt;
}

EngineOptions read_options(const char* model, const warploom_engine_options& given) {
  EngineOptions options{.random_weights = given.random_weights,
                        .max_model_len = unless_zero(given.max_model_len),
                        .max_num_seqs = unless_zero(given.max_num_seqs),
                        .max_num_batched_tokens = unless_zero(given.max_num_batched_tokens),
                        .kv_cache_tokens = unless_zero(given.kv_cache_tokens),
                        .threads = unless_zero(given.threads),
                        .enable_prefix_caching = !given.disable_prefix_caching,
                        .num_speculative_tokens = unless_zero(given.num_speculative_tokens),
                        .host_cache_gb = unless_zero(given.host_cache_gb),
                        .enable_sleep_mode = given.enable_sleep_mode,
                        .idle_sleep = unless_zero(given.idle_sleep),
                        .enable_lora = given.enable_lora,
                        .max_loras = unless_zero(given.max_loras),
                        .max_lora_rank = unless_zero(given.max_lora_rank),
                        .parallelism = {unless_zero(given.tensor_parallel_size).value_or(1),
                                        unless_zero(given.pipeline_parallel_size).value_or(1),
                                        unless_zero(given.data_parallel_size).value_or(1),
                                        given.enable_expert_parallel}};
  read_choice("device", given.device, device_names(), options.device);
  read_choice("dtype", given.dtype, dtype_names(), options.dtype);
  read_choice("quantization", given.quantization, quantization_names(), options.quantization);
  read_choice("kv_cache_dtype", given.kv_cache_dtype, float8_cache_names(), options.float8_cache);
  read_choice("speculate", given.speculate, speculation_names(), options.speculate);
  if (given.gpu_memory_utilization != 0) {
    options.gpu_memory_utilization = given.gpu_memory_utilization;
  }
  const auto report = [&](const DownloadProgress& now) {
    if (given.download != nullptr && !given.download(given.download_user_data, now.file.c_str(),
                                                     now.done_bytes, now.total_bytes)) {
      throw InputError("the download callback stopped the download of {}", model);
    }
  };
  if (given.speculative_model != nullptr) options.speculative_model = given.speculative_model;
  return with_folders(std::move(options), model, report);
}

TextEngine& model_of(warploom_engine* engine) { return non_null(engine, "engine")->model(); }

const Tokenizer& tokenizer_of(warploom_engine* engine) {
  if (const Tokenizer* tokenizer = model_of(engine).tokenizer()) return *tokenizer;
  throw InputError("the model has no tokenizer.json; add the file to its folder");
}

SpecialTokens special(bool with) { return with ? SpecialTokens::kWith : SpecialTokens::kWithout; }

// For warploom_free, with a zero after the items.
template <typename Items, typename Item>
void hand_over(const Items& items, Item** out, size_t* count) {
  *out = static_cast<Item*>(std::calloc(items.size() + 1, sizeof(Item)));
  if (*out == nullptr) throw std::bad_alloc();
  std::ranges::copy(items, *out);
  *count = items.size();
}

std::vector<Order> read_orders(const TextEngine& model, const warploom_request* requests,
                               size_t count) {
  std::vector<Order> orders;
  for (size_t i = 0; i < count; ++i) {
    // The caller's version of the struct sets the stride. The first item has checked it.
    const size_t stride = non_null(requests, "requests")->struct_size;
    const auto* request = reinterpret_cast<const warploom_request*>(
        reinterpret_cast<const std::byte*>(requests) + i * stride);
    try {
      if (request->struct_size != stride) {
        throw FieldError("struct_size", "its struct_size differs from the first request's");
      }
      orders.push_back(read_order(model, request));
    } catch (const FieldError& error) {
      if (count == 1) throw;
      throw FieldError(error.field(), "requests[{}]: {}", i, error.what());
    }
  }
  return orders;
}

}  // namespace

warploom_error* warploom_engine_open(const char* model, const warploom_engine_options* options,
                                     warploom_engine** engine) {
  return guard([&] {
    *non_null(engine, "engine") = nullptr;
    warploom_engine_options given{};
    if (options != nullptr) given = read_struct(options, given, "options");
    Dispatcher::Notify notify;
    if (given.notify != nullptr) notify = std::bind_front(given.notify, given.notify_user_data);
    *engine = new warploom_engine(read_options(non_null(model, "model"), given), std::move(notify));
  });
}

void warploom_engine_shutdown(warploom_engine* engine) {
  if (engine != nullptr) warploom_error_free(guard([&] { engine->shutdown(); }));
}

void warploom_engine_close(warploom_engine* engine) {
  warploom_engine_shutdown(engine);  // While callbacks can still use all of it.
  delete engine;
}

warploom_error* warploom_engine_get_info(warploom_engine* engine, warploom_engine_info* info) {
  return guard([&] {
    const TextEngine& model = model_of(engine);
    const EngineInfo& known = model.info();
    write_struct({.family = known.model.family.c_str(),
                  .device = known.device.c_str(),
                  .dtype = engine->dtype.c_str(),
                  .vocabulary_size = known.model.vocabulary,
                  .max_model_len = known.max_model_len,
                  .max_num_seqs = known.max_num_seqs,
                  .max_num_batched_tokens = known.max_num_batched_tokens,
                  .kv_cache_tokens = known.kv_cache_tokens,
                  .has_tokenizer = model.tokenizer() != nullptr,
                  .has_chat_template = model.can_chat(),
                  .end_tokens = known.end_tokens.data(),
                  .end_token_count = known.end_tokens.size(),
                  .quantization = engine->quantization.c_str(),
                  .kv_cache_dtype = engine->cache_dtype.c_str()},
                 info, non_null(info, "info")->struct_size, "info");
  });
}

warploom_error* warploom_engine_get_stats(warploom_engine* engine, warploom_stats* stats) {
  return guard([&] {
    const Engine& core = model_of(engine).engine();
    if (const auto failure = core.failure()) throw Error("the engine has stopped: {}", *failure);
    const EngineStats now = core.stats();
    write_struct({.waiting_requests = now.waiting,
                  .running_requests = now.running,
                  .page_tokens = kPageTokens,
                  .pages_in_use = now.pages_in_use,
                  .total_pages = now.total_pages,
                  .steps = now.steps,
                  .preemptions = now.preemptions,
                  .prompt_tokens = now.prompt_tokens,
                  .queried_tokens = now.queried_tokens,
                  .cached_tokens = now.cached_tokens,
                  .generated_tokens = now.generated_tokens},
                 stats, non_null(stats, "stats")->struct_size, "stats");
  });
}

warploom_error* warploom_tokenize(warploom_engine* engine, const char* text, size_t text_size,
                                  bool add_special_tokens, int32_t** tokens, size_t* token_count) {
  return guard([&] {
    *non_null(tokens, "tokens") = nullptr;
    *non_null(token_count, "token_count") = 0;
    const std::string_view given(text_size > 0 ? non_null(text, "text") : "", text_size);
    hand_over(tokenizer_of(engine).encode(given, special(add_special_tokens)), tokens, token_count);
  });
}

warploom_error* warploom_detokenize(warploom_engine* engine, const int32_t* tokens,
                                    size_t token_count, bool keep_special_tokens, char** text,
                                    size_t* text_size) {
  return guard([&] {
    *non_null(text, "text") = nullptr;
    *non_null(text_size, "text_size") = 0;
    const std::span<const TokenId> given = array_of(tokens, token_count, "tokens");
    hand_over(model_of(engine).decode(given, special(keep_special_tokens)), text, text_size);
  });
}

void warploom_free(void* memory) { std::free(memory); }

warploom_error* warploom_request_init(warploom_engine* engine, warploom_request* request,
                                      size_t struct_size) {
  return guard(
      [&] { write_struct(default_request(model_of(engine)), request, struct_size, "request"); });
}

warploom_error* warploom_submit(warploom_engine* engine, const warploom_request* request,
                                uint64_t* id) {
  return warploom_submit_batch(engine, request, 1, id);
}

warploom_error* warploom_submit_batch(warploom_engine* engine, const warploom_request* requests,
                                      size_t count, uint64_t* ids) {
  return guard([&] {
    if (count > 0) non_null(ids, "ids");
    std::vector<Order> orders = read_orders(model_of(engine), requests, count);
    std::iota(ids, ids + count, engine->submit(std::move(orders)));
  });
}

void warploom_cancel(warploom_engine* engine, uint64_t id) {
  if (engine != nullptr) warploom_error_free(guard([&] { engine->cancel(id); }));
}

warploom_error* warploom_wait(warploom_engine* engine, uint64_t id, int64_t timeout_ms,
                              warploom_event** event) {
  return guard([&] {
    *non_null(event, "event") = nullptr;
    *event = non_null(engine, "engine")->events().take(id, timeout_ms).release();
  });
}

void warploom_event_free(warploom_event* event) { delete static_cast<OwnedEvent*>(event); }

size_t warploom_ready_count(warploom_engine* engine, uint64_t id) {
  return engine != nullptr ? engine->events().count(id) : 0;
}

/* Warploom's C API.
 *
 * Errors     A call that can fail returns a warploom_error, which the caller frees, or NULL when it
 *            succeeds. The library never prints, exits, aborts or handles a signal.
 * Structs    A struct that may grow starts with `struct_size`, which the caller sets to its sizeof.
 *            Fields are only ever appended. Those that an older program lacks keep their defaults;
 *            those that an older library lacks must be zero.
 * Constants  Later versions may add error codes, finish reasons and log levels.
 * Memory     Whatever a call is given is copied before it returns, except `user_data`. Every
 *            function that frees or closes accepts NULL.
 * Text       It is UTF-8. Text that has a `_size`, in bytes, may hold NUL. All other text, and all
 *            that the library returns, ends with NUL.
 * Threads    Any thread may call any function at any time, except warploom_engine_close. Engines
 *            are independent of each other. Callbacks must not throw or unwind.
 */
#ifndef WARPLOOM_WARPLOOM_H
#define WARPLOOM_WARPLOOM_H

/* NOLINTBEGIN: this is C. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if !defined(_WIN32)
#define WARPLOOM_API __attribute__((visibility("default")))
#elif defined(WARPLOOM_EXPORTS)
#define WARPLOOM_API __declspec(dllexport)
#else
#define WARPLOOM_API __declspec(dllimport)
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* The library's, such as "0.1.0". */
WARPLOOM_API const char* warploom_version(void);

/* Errors */

typedef struct warploom_error warploom_error;

enum {
  WARPLOOM_OK = 0,
  WARPLOOM_ERROR_INVALID_ARGUMENT = 1, /* A bad model, option or request. Nothing else suffers. */
  WARPLOOM_ERROR_UNKNOWN_REQUEST = 2,  /* Never submitted, or its final event has been taken. */
  WARPLOOM_ERROR_SHUT_DOWN = 3,
  WARPLOOM_ERROR_OUT_OF_MEMORY = 4,
  WARPLOOM_ERROR_INTERNAL = 5,   /* The machine or the engine failed. */
  WARPLOOM_ERROR_UNAVAILABLE = 6 /* For now: it is asleep, or lacks weights or memory. */
};

WARPLOOM_API int32_t warploom_error_code(const warploom_error* error); /* WARPLOOM_OK for NULL. */
/* These two live as long as the error. The field at fault is "" if there is none. */
WARPLOOM_API const char* warploom_error_message(const warploom_error* error);
WARPLOOM_API const char* warploom_error_field(const warploom_error* error);
WARPLOOM_API void warploom_error_free(warploom_error* error);

/* Logs */

enum { WARPLOOM_LOG_INFO = 1, WARPLOOM_LOG_WARNING = 2, WARPLOOM_LOG_ERROR = 3 };

/* Called on any thread, one call at a time. It must not call the library. */
typedef void (*warploom_log_fn)(void* user_data, int32_t level, const char* line);

/* For the whole process. Without a callback, as at the start, lines are dropped. When this returns,
 * the previous callback is not running and will not be called again. */
WARPLOOM_API void warploom_set_log_callback(warploom_log_fn callback, void* user_data,
                                            int32_t least_level);

/* Engines */

typedef struct warploom_engine warploom_engine;

/* Called on the thread that opens the engine, for each file that is fetched. A file's last call has
 * done_bytes == total_bytes. Returning false fails the opening once that file has arrived. */
typedef bool (*warploom_download_fn)(void* user_data, const char* file, uint64_t done_bytes,
                                     uint64_t total_bytes);

/* Says that an event of that request has become ready. It runs on a thread of the engine, which it
 * holds up, so it should only wake someone. It must not wait with a timeout, shut down or close.
 * It may come before the submitting call returns, and never comes after a shutdown has returned. */
typedef void (*warploom_notify_fn)(void* user_data, uint64_t request_id);

/* Zero or NULL leaves a choice to the engine. The names are those of the command's flags. */
typedef struct warploom_engine_options {
  size_t struct_size;
  const char* device; /* "auto", "cpu" or "cuda". */
  const char* dtype;  /* "auto", "bfloat16", "float16" ("half") or "float32" ("float"). */
  int32_t threads;
  int32_t max_model_len;
  int32_t max_num_seqs;
  int32_t max_num_batched_tokens;
  int64_t kv_cache_tokens;
  double gpu_memory_utilization;
  bool disable_prefix_caching;
  bool random_weights; /* Needs only config.json. */
  warploom_download_fn download;
  void* download_user_data;
  warploom_notify_fn notify;
  void* notify_user_data;
  const char* quantization;   /* "none", "fp8", "int8" or "int4". Stored ones need none. */
  const char* kv_cache_dtype; /* "auto" or "fp8" ("fp8_e4m3", "fp8_e4m3fn"). */
  /* Ranks are threads of this process, on the first GPUs that are visible or on the CPU. */
  bool enable_expert_parallel;
  int32_t tensor_parallel_size;
  int32_t pipeline_parallel_size;
  int32_t data_parallel_size;
  const char* speculate; /* "none", "ngram", "draft", "eagle3" or "mtp". */
  int32_t num_speculative_tokens;
  double host_cache_gb;
  double idle_sleep; /* Seconds. */
  bool enable_sleep_mode;
  bool enable_lora; /* A GPU loads adapters only with this, or one of the next two. */
  int32_t max_loras;
  int32_t max_lora_rank;
  const char* speculative_model; /* A folder or a Hugging Face id. */
} warploom_engine_options;

/* Loads `model`, a folder or a Hugging Face id. `options` may be NULL. */
WARPLOOM_API warploom_error* warploom_engine_open(const char* model,
                                                  const warploom_engine_options* options,
                                                  warploom_engine** engine);

/* Refuses further requests, cancels the unfinished, and returns when their final events are ready.
 * They can still be taken; after them, waiting for any request fails with
 * WARPLOOM_ERROR_SHUT_DOWN. This is how to release threads that wait. It may be called again. */
WARPLOOM_API void warploom_engine_shutdown(warploom_engine* engine);

/* Shuts down and frees. No other call on this engine may be running, or follow. */
WARPLOOM_API void warploom_engine_close(warploom_engine* engine);

/* What the options came to. The pointers live as long as the engine. */
typedef struct warploom_engine_info {
  size_t struct_size;
  const char* family; /* The config's `model_type`. */
  const char* device;
  const char* dtype;
  int32_t vocabulary_size;
  int32_t max_model_len;
  int32_t max_num_seqs;
  int32_t max_num_batched_tokens;
  int64_t kv_cache_tokens;
  bool has_tokenizer; /* Without one, only token ids go in and come out. */
  bool has_chat_template;
  const int32_t* end_tokens;
  size_t end_token_count;
  const char* quantization;   /* Asked for, or stored. */
  const char* kv_cache_dtype; /* The same as `dtype`, or "float8_e4m3fn". */
} warploom_engine_info;

WARPLOOM_API warploom_error* warploom_engine_get_info(warploom_engine* engine,
                                                      warploom_engine_info* info);

/* As of the latest step. Those from `steps` on count up from the opening. */
typedef struct warploom_stats {
  size_t struct_size;
  int64_t waiting_requests;
  int64_t running_requests;
  int64_t page_tokens;  /* The KV cache is made of pages of so many tokens. */
  int64_t pages_in_use; /* By requests. Those kept only for prefix reuse do not count. */
  int64_t total_pages;
  int64_t steps;
  int64_t preemptions;
  int64_t prompt_tokens;
  int64_t queried_tokens; /* Of the prompts', looked up in the prefix cache. */
  int64_t cached_tokens;  /* Of those, found. */
  int64_t generated_tokens;
} warploom_stats;

/* Fails with WARPLOOM_ERROR_INTERNAL if the engine has failed, so it is also the health check. */
WARPLOOM_API warploom_error* warploom_engine_get_stats(warploom_engine* engine,
                                                       warploom_stats* stats);

/* Upkeep. Each call takes its turn among the requests and returns when it is done, so no callback
 * may make one. After WARPLOOM_ERROR_INVALID_ARGUMENT nothing has changed. With `cancel`, earlier
 * requests are cancelled; otherwise they finish first. */

enum { WARPLOOM_MEMORY_WEIGHTS = 1, WARPLOOM_MEMORY_KV_CACHE = 2, WARPLOOM_MEMORY_ALL = 3 };

/* Needs enable_sleep_mode. Level 1 keeps the weights in host memory, and level 2 drops them. */
WARPLOOM_API warploom_error* warploom_engine_sleep(warploom_engine* engine, int32_t level,
                                                   int32_t tags, bool cancel);
WARPLOOM_API warploom_error* warploom_engine_wake(warploom_engine* engine, int32_t tags);
WARPLOOM_API warploom_error* warploom_engine_get_sleeping(warploom_engine* engine, int32_t* tags);

/* Dense and row-major. */
typedef struct warploom_tensor {
  const char* name;  /* As in a checkpoint. */
  const char* dtype; /* As in safetensors: "BF16", "F16", "F32", "F8_E4M3" or "U8". */
  const uint64_t* shape;
  size_t dimensions;
  const void* data;
  int32_t gpu; /* That holds `data`, or -1. */
} warploom_tensor;

/* With neither a folder nor tensors, the folder that was loaded last is read again. */
typedef struct warploom_update {
  size_t struct_size;
  const char* folder;             /* A whole checkpoint, */
  const warploom_tensor* tensors; /* or any of its tensors. They are only read during the call. */
  size_t tensor_count;
  const char* version; /* By default, the number of updates so far. */
  bool more_follow;    /* Requests are refused until an update without this. */
  bool cancel;
} warploom_update;

WARPLOOM_API warploom_error* warploom_engine_update_weights(warploom_engine* engine,
                                                            const warploom_update* update);
WARPLOOM_API warploom_error* warploom_engine_reset_prefix_cache(warploom_engine* engine);

/* A LoRA adapter as PEFT saves it. Requests that came before its unloading keep it. */
WARPLOOM_API warploom_error* warploom_engine_load_adapter(warploom_engine* engine, const char* name,
                                                          const char* folder);
WARPLOOM_API warploom_error* warploom_engine_unload_adapter(warploom_engine* engine,
                                                            const char* name);

/* Text. Free the results with warploom_free. */

WARPLOOM_API warploom_error* warploom_tokenize(warploom_engine* engine, const char* text,
                                               size_t text_size, bool add_special_tokens,
                                               int32_t** tokens, size_t* token_count);
WARPLOOM_API warploom_error* warploom_detokenize(warploom_engine* engine, const int32_t* tokens,
                                                 size_t token_count, bool keep_special_tokens,
                                                 char** text, size_t* text_size);
WARPLOOM_API void warploom_free(void* memory);

/* Requests */

/* Chooses the tokens that may come next, after those `generated` so far. Token t is bit t % 32 of
 * mask[t / 32]. All come set: clear the forbidden ones. The reply may end here if an end token
 * stays set, whatever `ignore_eos` says. Returning false fails this request alone.
 * It runs on the engine's threads beside the forward pass, one call at a time for a request, and
 * must not wait, shut down or close. It is not called once the final event is ready. */
typedef bool (*warploom_mask_fn)(void* user_data, const int32_t* generated, size_t generated_count,
                                 uint32_t* mask, size_t mask_words);

typedef struct warploom_logit_bias {
  int32_t token;
  float bias;
} warploom_logit_bias;

enum {
  WARPLOOM_FORMAT_TEXT = 0,
  WARPLOOM_FORMAT_JSON_OBJECT = 1, /* Any JSON object. Takes no `format_text`. */
  WARPLOOM_FORMAT_JSON_SCHEMA = 2,
  WARPLOOM_FORMAT_REGEX = 3,
  WARPLOOM_FORMAT_GRAMMAR = 4 /* GBNF or Lark. */
};

/* Start from warploom_request_init. */
typedef struct warploom_request {
  size_t struct_size;

  /* The prompt: exactly one of `text`, `chat_json` and `tokens`. */
  const char* text; /* The tokenizer adds its special tokens. */
  size_t text_size;
  /* An object with `messages`, as in OpenAI's chat completions. It may also have `tools`,
   * `tool_choice`, `parallel_tool_calls`, `reasoning_effort`, `chat_template_kwargs`,
   * `documents`, `add_generation_prompt`, `continue_final_message` and `add_special_tokens`. */
  const char* chat_json;
  const int32_t* tokens;
  size_t token_count;

  int32_t max_tokens; /* -1, the default: until the context is full. 0 only scores the prompt. */
  int32_t min_tokens;

  /* The defaults of these are the model's. */
  float temperature; /* 0 is greedy. */
  int32_t top_k;     /* 0 keeps all. */
  float top_p;
  float min_p;
  float repetition_penalty;
  float presence_penalty;
  float frequency_penalty;

  /* -1, the default: none. 0: each token's own. Up to 20: also so many of the likeliest. */
  int32_t logprobs;
  bool prompt_logprobs; /* Scores the prompt too, with as many of the likeliest. */
  bool ignore_eos;      /* Of the model's end tokens; `stop_tokens` still stop. */
  bool keep_stop;       /* The text includes the stop string or token. */
  bool keep_special_tokens;
  bool stream;   /* True by default. If false, the final event is the only one, and has it all. */
  bool has_seed; /* If false, every submission draws its own. */
  uint64_t seed;

  const char* const* stop_strings;
  size_t stop_string_count;
  const int32_t* stop_tokens;
  size_t stop_token_count;
  const int32_t* allowed_tokens; /* None allows all. */
  size_t allowed_token_count;
  const warploom_logit_bias* logit_bias;
  size_t logit_bias_count;

  int32_t format;          /* A WARPLOOM_FORMAT_. */
  const char* format_text; /* The schema, regex or grammar. */
  warploom_mask_fn mask;   /* Not together with a format, or with tools that need a grammar. */
  void* mask_user_data;    /* Must live until the final event is ready. */

  const char* cache_salt; /* Requests share cached prefixes only if theirs are equal. */
  int64_t priority;       /* Lower starts first. It never displaces a request that has started. */
  int64_t deadline_ms;    /* From submission, time in the queue included. 0: none. */
  void* user_data;        /* Comes back in each event. */
  const char* adapter;    /* The name of one that is loaded, or NULL. */
} warploom_request;

/* Fills the first `struct_size` bytes with the defaults: pass sizeof *request. */
WARPLOOM_API warploom_error* warploom_request_init(warploom_engine* engine,
                                                   warploom_request* request, size_t struct_size);

/* Queues a request, which then gets exactly one final event. An engine's ids count up from 1. */
WARPLOOM_API warploom_error* warploom_submit(warploom_engine* engine,
                                             const warploom_request* request, uint64_t* id);

/* Queues all of them, by priority, or fails, and then none has an event. `requests` is an array
 * whose items have the same `struct_size`, and `ids` has room for `count`. */
WARPLOOM_API warploom_error* warploom_submit_batch(warploom_engine* engine,
                                                   const warploom_request* requests, size_t count,
                                                   uint64_t* ids);

/* The final event follows soon, and must still be taken. Harmless for any other id. */
WARPLOOM_API void warploom_cancel(warploom_engine* engine, uint64_t id);

/* Events */

enum {
  WARPLOOM_FINISH_NONE = 0, /* More events follow. */
  WARPLOOM_FINISH_STOP = 1,
  WARPLOOM_FINISH_LENGTH = 2,
  WARPLOOM_FINISH_TOOL_CALLS = 3,
  WARPLOOM_FINISH_CANCELLED = 4,
  WARPLOOM_FINISH_DEADLINE = 5,
  WARPLOOM_FINISH_ERROR = 6
};

typedef struct warploom_token_logprob {
  int32_t token;
  float logprob;
} warploom_token_logprob;

/* Of the model's own distribution, before penalties, masks and temperature. */
typedef struct warploom_token_score {
  int32_t token;
  float logprob;
  int32_t rank;                      /* 1 for the likeliest. */
  const warploom_token_logprob* top; /* The likeliest first. */
  size_t top_count;
} warploom_token_score;

/* A part of a call. Calls are numbered from 0, and the parts of one add up to it. */
typedef struct warploom_tool_call {
  int32_t index;
  const char* id;        /* In a call's first part; "" in the others. */
  const char* name;      /* Likewise. */
  const char* arguments; /* A fragment of a JSON object. */
} warploom_tool_call;

/* What a reply has grown by. The library allocates it, and it may outlive its engine. Text is
 * whole characters, and no string is NULL. */
typedef struct warploom_event {
  size_t struct_size;
  uint64_t request_id;
  void* user_data;
  int32_t finish_reason;   /* A WARPLOOM_FINISH_: NONE in all but the request's final event. */
  int32_t stop_token;      /* The one that ended the reply and is the last of `tokens`, or -1. */
  const char* stop_string; /* The one that ended the reply, or "". */
  const warploom_error* error; /* With WARPLOOM_FINISH_ERROR, and freed with the event; or NULL. */

  const int32_t* tokens;
  size_t token_count;
  const warploom_token_score* scores; /* With `logprobs`, one for each token; or NULL. */
  const char* text;
  size_t text_size;
  const char* reasoning; /* Of a chat. */
  size_t reasoning_size;
  const warploom_tool_call* tool_calls;
  size_t tool_call_count;

  /* In the first event only. The scores, with `prompt_logprobs`, start at the second token. */
  const int32_t* prompt_tokens;
  size_t prompt_token_count;
  const warploom_token_score* prompt_scores;
  size_t prompt_score_count;

  /* The request's totals so far. */
  int64_t total_prompt_tokens;
  int64_t total_cached_tokens;
  int64_t total_generated_tokens;
  int64_t total_reasoning_tokens;

  const char* weight_version; /* Of all the request's tokens. May be "" if it has none. */
} warploom_event;

#define WARPLOOM_ANY_REQUEST UINT64_C(0)
#define WARPLOOM_FOREVER INT64_C(-1)

/* Takes the oldest ready event of request `id`, or of WARPLOOM_ANY_REQUEST. A timeout is no error:
 * it sets *event to NULL. A `timeout_ms` of 0 never blocks, and a negative one has no limit.
 * Waiting for an unknown or drained id fails, also if another thread drains it meanwhile. Waiting
 * for any request includes those not yet submitted, so it blocks while the engine is idle. */
WARPLOOM_API warploom_error* warploom_wait(warploom_engine* engine, uint64_t id, int64_t timeout_ms,
                                           warploom_event** event);
WARPLOOM_API void warploom_event_free(warploom_event* event);

/* How many events of `id`, or of WARPLOOM_ANY_REQUEST, can be taken now. 0 for an unknown id. */
WARPLOOM_API size_t warploom_ready_count(warploom_engine* engine, uint64_t id);

#ifdef __cplusplus
}
#endif
/* NOLINTEND */

#endif

// The shared library as a program sees it, through its two public headers alone.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <filesystem>
#include <fstream>
#include <map>
#include <random>
#include <thread>

#include "warploom/warploom.hpp"

namespace warploom {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr int32_t kEnd = 2;

struct TinyModel {
  explicit TinyModel(const std::string& chat_template = "qwen") {
    fs::create_directory(folder);
    fs::copy(TEXT_DATA "/markers/tokenizer.json", folder);
    fs::copy(TEXT_DATA "/chat/" + chat_template + ".jinja", folder / "chat_template.jinja");
    std::ofstream(folder / "config.json") << R"({
        "model_type": "mistral", "architectures": ["MistralForCausalLM"], "hidden_act": "silu",
        "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 320,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 16384, "sliding_window": null, "rope_theta": 10000.0,
        "tie_word_embeddings": false, "eos_token_id": 2, "torch_dtype": "float32"})";
  }
  ~TinyModel() { fs::remove_all(folder); }

  fs::path folder =
      fs::temp_directory_path() / ("warploom-capi-" + std::to_string(std::random_device()()));
};

const fs::path& tiny_model() {
  static const TinyModel model;
  return model.folder;
}

Executor open(Options options = {}, const fs::path& model = tiny_model()) {
  options.device = "cpu";
  options.threads = 1;
  options.kv_cache_tokens = 32768;
  options.random_weights = true;
  return Executor(model, std::move(options));
}

Request greedy(int32_t max_tokens = 8) {
  return {.prompt = "hello there", .max_tokens = max_tokens, .temperature = 0, .ignore_eos = true};
}

Request endless() { return greedy(16000); }

Mask only(int32_t token) {
  return [token](const int32_t*, size_t, uint32_t* mask, size_t words) {
    std::fill_n(mask, words, 0);
    mask[token / 32] = 1U << (token % 32);
  };
}

Event last_event(Executor& executor, RequestId id) {
  while (true) {
    if (Event event = executor.wait(id).value(); event.is_final()) return event;
  }
}

// The code and the field of what `call` throws.
using Fault = std::pair<int32_t, std::string>;
Fault fault_of(const std::function<void()>& call) {
  try {
    call();
    return {WARPLOOM_OK, ""};
  } catch (const Error& error) {
    return {error.code(), error.field()};
  }
}

Fault fault_of(warploom_error* error) {
  Fault fault(warploom_error_code(error), warploom_error_field(error));
  warploom_error_free(error);
  return fault;
}

Fault invalid(const char* field) { return {WARPLOOM_ERROR_INVALID_ARGUMENT, field}; }

TEST(Library, StreamedTextAndTokenPromptsAgreeAcrossEngines) {
  Executor first = open();
  Executor second = open();
  Request request = greedy();
  const Event whole = first.generate(request);
  EXPECT_EQ(whole.finish_reason(), FinishReason::kLength);
  EXPECT_EQ(whole->total_generated_tokens, 8);
  const Tokens prompt = second.tokenize("hello there");
  EXPECT_EQ(second.detokenize(prompt), "hello there");
  EXPECT_EQ(Tokens(whole->prompt_tokens, whole->prompt_tokens + whole->prompt_token_count), prompt);

  request.prompt = prompt;
  const RequestId id = second.submit(request);
  Tokens tokens;
  std::string text;
  for (bool done = false; !done;) {
    const Event event = second.wait(id).value();
    for (const int32_t token : event.tokens()) tokens.push_back(token);
    text += event.text();
    done = event.is_final();
  }
  EXPECT_EQ(tokens, whole.tokens());
  EXPECT_EQ(text, whole.text());
  EXPECT_EQ(fault_of([&] { second.wait(id); }).first, WARPLOOM_ERROR_UNKNOWN_REQUEST);
  EXPECT_EQ(fault_of([&] { second.wait(99); }).first, WARPLOOM_ERROR_UNKNOWN_REQUEST);
  EXPECT_FALSE(second.wait_any(1ms));
}

TEST(Library, ScoresAPromptAsItScoredTheReply) {
  Executor executor = open();
  const Event reply = executor.generate(
      {.prompt = Tokens{7}, .max_tokens = 4, .temperature = 0, .logprobs = 2, .ignore_eos = true});
  Tokens all = reply.tokens();
  all.insert(all.begin(), 7);
  const Event scored = executor.generate({.prompt = all, .max_tokens = 0, .prompt_logprobs = true});
  ASSERT_EQ(scored->prompt_score_count, 4);
  for (size_t i = 0; i < 4; ++i) {
    const warploom_token_score& score = reply->scores[i];
    ASSERT_EQ(score.top_count, 2);
    EXPECT_EQ(score.rank, 1);
    EXPECT_EQ(score.top[0].token, reply->tokens[i]);
    EXPECT_EQ(scored->prompt_scores[i].logprob, score.logprob);
  }
}

TEST(Library, ChatsWithToolsAndFormats) {
  Executor executor = open();
  const std::string messages = R"({"messages": [{"role": "user", "content": "hi"}],
                                   "reasoning_effort": "none")";
  const Event choice = executor.generate({.prompt = ChatJson{messages + "}"},
                                          .max_tokens = 50,
                                          .temperature = 0,
                                          .format = Format::kRegex,
                                          .format_text = "yes"});
  EXPECT_EQ(choice.text(), "yes");
  const Event call = executor.generate({.prompt = ChatJson{messages + R"(, "tool_choice": "ping",
      "tools": [{"type": "function", "function": {"name": "ping"}}]})"},
                                        .max_tokens = 300,
                                        .temperature = 0});
  EXPECT_EQ(call.finish_reason(), FinishReason::kToolCalls);
  ASSERT_EQ(call->tool_call_count, 1);
  EXPECT_STREQ(call->tool_calls[0].name, "ping");
  EXPECT_EQ(fault_of([&] { executor.submit({ChatJson{messages + R"(, "seed": 1})"}}); }),
            invalid("chat_json"));
  const ChatJson image{R"({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]})"};
  EXPECT_EQ(fault_of([&] { executor.submit({image}); }), invalid("messages[0].content[0].type"));
}

TEST(Library, ReadsTheChannelsOfHarmony) {
  const TinyModel model("harmony");
  Executor executor = open({}, model.folder);
  const Tokens script = executor.tokenize(
      "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>"
      "Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.ping<|message|>{}<|call|>",
      /*add_special_tokens=*/false);
  Request request{.prompt = ChatJson{R"({"messages": [{"role": "user", "content": "hi"}],
      "tools": [{"type": "function", "function": {"name": "ping"}}]})"},
                  .max_tokens = 200};
  request.mask = [&](const int32_t*, size_t count, uint32_t* mask, size_t words) {
    only(script.at(count))(nullptr, 0, mask, words);
  };
  for (const bool stream : {false, true}) {
    request.stream = stream;
    const RequestId id = executor.submit(request);
    std::string reasoning;
    std::string text;
    std::string call;
    FinishReason finish = FinishReason::kNone;
    while (finish == FinishReason::kNone) {
      const Event event = executor.wait(id).value();
      reasoning += event.reasoning();
      text += event.text();
      for (size_t i = 0; i < event->tool_call_count; ++i) {
        call.append(event->tool_calls[i].name).append(event->tool_calls[i].arguments);
      }
      finish = event.finish_reason();
    }
    EXPECT_EQ(reasoning, "Hm.");
    EXPECT_EQ(text, "Wait.");
    EXPECT_EQ(call, "ping{}");
    EXPECT_EQ(finish, FinishReason::kToolCalls);
  }
}

TEST(Library, AMaskChoosesTokensAndFailsAlone) {
  Executor executor = open();
  Request request = greedy();
  request.mask = [](const int32_t* generated, size_t count, uint32_t* mask, size_t words) {
    only(count == 0 ? 40 : count == 3 ? kEnd : generated[count - 1] + 1)(nullptr, 0, mask, words);
  };
  const Event masked = executor.generate(request);
  EXPECT_EQ(masked.tokens(), (Tokens{40, 41, 42, kEnd}));
  EXPECT_EQ(masked->stop_token, kEnd);

  request.mask = [](auto...) { throw std::runtime_error("no"); };
  const auto ids = executor.submit_batch({request, greedy()});
  EXPECT_EQ(fault_of([&] { last_event(executor, ids[0]).throw_if_failed(); }), invalid(""));
  EXPECT_EQ(last_event(executor, ids[1]).finish_reason(), FinishReason::kLength);

  request = endless();
  request.mask = only(executor.tokenize("a", false).at(0));
  request.stop_strings = {"aaa"};
  EXPECT_STREQ(executor.generate(request)->stop_string, "aaa");
}

TEST(Library, AMaskSeesEachPositionOnceAndMayCancel) {
  std::vector<size_t> positions;
  Executor executor = open();
  const RequestId other = executor.submit(endless());
  Request request = greedy(3);
  request.min_tokens = 1;
  request.mask = [&](const int32_t* generated, size_t count, uint32_t* mask, size_t words) {
    positions.push_back(count);
    executor.cancel(other);
    only(40)(generated, count, mask, words);
  };
  EXPECT_EQ(executor.generate(request).tokens(), (Tokens{40, 40, 40}));
  EXPECT_EQ(positions, (std::vector<size_t>{0, 1, 2}));
  EXPECT_EQ(last_event(executor, other).finish_reason(), FinishReason::kCancelled);
}

TEST(Library, EveryRequestEndsOnceWhenThreadsSubmitAndCancel) {
  std::atomic<size_t> notices = 0;
  Executor executor = open({.notify = [&](RequestId) { ++notices; }});
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int t = 0; t < 4; ++t) {
    threads.emplace_back([&] {
      for (int i = 0; i < 25; ++i) {
        const RequestId id = executor.submit(i % 2 == 0 ? greedy(2) : endless());
        if (i % 3 == 0) executor.cancel(id);
      }
    });
  }
  threads.clear();
  executor.shutdown();
  EXPECT_EQ(executor.ready_count(), notices);
  std::map<RequestId, int> finals;
  while (executor.ready_count() > 0) {
    const Event event = executor.wait_any(0ms).value();
    EXPECT_EQ(finals[event.request_id()], 0);
    finals[event.request_id()] += event.is_final() ? 1 : 0;
  }
  EXPECT_EQ(std::ranges::count_if(finals, [](const auto& one) { return one.second == 1; }), 100);
  EXPECT_EQ(fault_of([&] { executor.submit(greedy()); }).first, WARPLOOM_ERROR_SHUT_DOWN);
}

TEST(Library, ShutdownReleasesAWaiter) {
  Executor executor = open();
  const std::jthread waiter(
      [&] { EXPECT_EQ(fault_of([&] { executor.wait_any(); }).first, WARPLOOM_ERROR_SHUT_DOWN); });
  executor.shutdown();
}

TEST(Library, TheQueueHonoursDeadlinesAndPriorities) {
  Executor executor = open({.max_num_seqs = 1});
  Request request = endless();
  request.priority = -9;
  request.stream = false;
  const RequestId blocker = executor.submit(request);
  request = {.prompt = "x", .max_tokens = 1, .stream = false, .priority = 5};
  const RequestId later = executor.submit(request);
  request.priority = 1;
  const RequestId sooner = executor.submit(request);
  request.deadline = 1ms;
  EXPECT_EQ(executor.generate(request).finish_reason(), FinishReason::kDeadline);

  executor.cancel(blocker);
  EXPECT_EQ(executor.wait(blocker)->finish_reason(), FinishReason::kCancelled);
  EXPECT_EQ(executor.wait_any()->request_id(), sooner);
  EXPECT_EQ(executor.wait_any()->request_id(), later);
}

TEST(Library, CountsStepsAndCacheHits) {
  Executor executor = open();
  const Request request{.prompt = Tokens(100, 9), .max_tokens = 1};
  executor.generate(request);
  const int64_t cached = executor.generate(request)->total_cached_tokens;
  const warploom_stats stats = executor.stats();
  EXPECT_GE(cached, stats.page_tokens);
  EXPECT_EQ(stats.cached_tokens, cached);
  EXPECT_EQ(stats.prompt_tokens, 200);
  EXPECT_EQ(stats.generated_tokens, 2);
  EXPECT_EQ(stats.total_pages * stats.page_tokens, executor.info().kv_cache_tokens);
}

TEST(Library, ABadBatchHasNoEvents) {
  Executor executor = open();
  Request bad = greedy();
  bad.temperature = -1;
  EXPECT_EQ(fault_of([&] { executor.submit_batch({greedy(), bad}); }), invalid("temperature"));
  bad = {.prompt = "x", .min_tokens = 1, .allowed_tokens = {kEnd}};  // Found out while starting.
  EXPECT_EQ(fault_of([&] { executor.submit_batch({greedy(), bad}); }).first,
            WARPLOOM_ERROR_INVALID_ARGUMENT);
  executor.shutdown();
  EXPECT_EQ(executor.ready_count(), 0);
}

TEST(Library, TakesOlderAndNewerStructs) {
  Executor executor = open();
  warploom_engine* engine = executor.handle();
  const int32_t token = 9;
  struct Newer {
    warploom_request request;
    int64_t unknown = 1;
  } batch[2];
  for (Newer& one : batch) {
    ASSERT_EQ(warploom_request_init(engine, &one.request, sizeof one), nullptr);
    one.request.tokens = &token;
    one.request.token_count = 1;
    one.request.max_tokens = 1;
  }
  uint64_t ids[2];
  EXPECT_EQ(warploom_submit_batch(engine, &batch[0].request, 2, ids), nullptr);
  batch[1].unknown = 1;
  EXPECT_EQ(fault_of(warploom_submit(engine, &batch[1].request, ids)), invalid("struct_size"));

  warploom_request& older = batch[0].request;
  older.struct_size = offsetof(warploom_request, temperature);
  older.temperature = -1;  // Beyond its end.
  ASSERT_EQ(warploom_submit(engine, &older, ids), nullptr);
  EXPECT_EQ(last_event(executor, ids[0])->total_generated_tokens, 1);
  older.struct_size = 0;
  EXPECT_EQ(fault_of(warploom_submit(engine, &older, ids)), invalid("struct_size"));

  warploom_stats stats{.struct_size = offsetof(warploom_stats, pages_in_use), .pages_in_use = -7};
  ASSERT_EQ(warploom_engine_get_stats(engine, &stats), nullptr);
  EXPECT_GT(stats.page_tokens, 0);
  EXPECT_EQ(stats.pages_in_use, -7);
}

TEST(Library, QuantizesOnRequestButNotForAnOlderProgram) {
  Executor executor = open({.quantization = "int8", .kv_cache_dtype = "fp8"});
  EXPECT_STREQ(executor.info().quantization, "int8");
  EXPECT_STREQ(executor.info().kv_cache_dtype, "float8_e4m3fn");
  EXPECT_EQ(executor.generate(greedy())->total_generated_tokens, 8);

  const warploom_engine_options older{
      .struct_size = offsetof(warploom_engine_options, quantization),
      .device = "cpu",
      .random_weights = true,
      .quantization = "beyond its end"};
  warploom_engine* engine = nullptr;
  ASSERT_EQ(warploom_engine_open(tiny_model().c_str(), &older, &engine), nullptr);
  warploom_engine_info info{.struct_size = sizeof info};
  ASSERT_EQ(warploom_engine_get_info(engine, &info), nullptr);
  EXPECT_STREQ(info.quantization, "none");
  EXPECT_STREQ(info.kv_cache_dtype, "float32");
  warploom_engine_close(engine);
}

TEST(Library, RunsReplicas) {
  Executor replicas = open({.data_parallel_size = 2});
  Executor one = open();
  EXPECT_EQ(replicas.info().kv_cache_tokens, 2 * one.info().kv_cache_tokens);
  EXPECT_STREQ(replicas.generate(greedy())->text, one.generate(greedy())->text);
}

TEST(Library, ReportsBadInputAsValues) {
  EXPECT_EQ(fault_of([] { Executor("/no/such/folder"); }), invalid(""));
  EXPECT_EQ(fault_of([] { open({.dtype = "int3"}); }), invalid("dtype"));
  EXPECT_EQ(fault_of([] { open({.quantization = "awq"}); }), invalid("quantization"));
  EXPECT_EQ(fault_of([] { open({.kv_cache_dtype = "fp8_e5m2"}); }), invalid("kv_cache_dtype"));
  EXPECT_EQ(fault_of(warploom_engine_open(nullptr, nullptr, nullptr)), invalid("engine"));
  Executor executor = open();
  uint64_t id = 0;
  EXPECT_EQ(fault_of(warploom_submit(executor.handle(), nullptr, &id)), invalid("requests"));
  EXPECT_EQ(fault_of([&] { executor.submit({Tokens{}}); }), invalid("prompt"));
  EXPECT_EQ(fault_of([&] { executor.submit({"\xff"}); }).first, WARPLOOM_ERROR_INVALID_ARGUMENT);
  EXPECT_EQ(fault_of([&] { executor.detokenize({-1}); }), invalid("tokens"));
}

TEST(Library, LogsOnlyToTheCallback) {
  std::string lines;
  testing::internal::CaptureStderr();
  warploom_set_log_callback(
      [](void* all, int32_t, const char* line) { *static_cast<std::string*>(all) += line; }, &lines,
      WARPLOOM_LOG_INFO);
  open().generate(greedy());
  warploom_set_log_callback(nullptr, nullptr, 0);
  open().generate(greedy());
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
  EXPECT_NE(lines, "");
}

TEST(Library, ItSleepsAndWakesByTag) {
  Executor executor = open({.enable_sleep_mode = true});
  const Tokens before = executor.generate(greedy()).tokens();
  const RequestId running = executor.submit(endless());
  executor.sleep();
  EXPECT_EQ(last_event(executor, running).finish_reason(), FinishReason::kCancelled);
  executor.wake(WARPLOOM_MEMORY_WEIGHTS);
  EXPECT_EQ(executor.sleeping(), WARPLOOM_MEMORY_KV_CACHE);
  EXPECT_EQ(fault_of([&] { executor.generate(greedy()); }), Fault(WARPLOOM_ERROR_UNAVAILABLE, ""));
  EXPECT_EQ(fault_of([&] { executor.wake(4); }), invalid("tags"));
  executor.wake();
  EXPECT_EQ(executor.generate(greedy()).tokens(), before);
}

TEST(Library, ATensorReplacesItsWeight) {
  Executor executor = open();
  const std::vector<float> zeros(64);
  const uint64_t size = zeros.size();
  warploom_tensor norm{"model.norm.weight", "F32", &size, 1, zeros.data(), -1};
  executor.update_weights({.tensors = {norm}, .version = "flat"});
  const Event reply = executor.generate(greedy());
  EXPECT_EQ(reply.tokens(), Tokens(8, 0));  // All logits tie.
  EXPECT_STREQ(reply->weight_version, "flat");

  norm.shape = nullptr;
  EXPECT_EQ(fault_of([&] { executor.update_weights({.tensors = {norm}}); }), invalid("shape"));
  Request adapted = greedy();
  adapted.adapter = "absent";
  EXPECT_EQ(fault_of([&] { executor.generate(adapted); }), invalid("adapter"));
}

}  // namespace
}  // namespace warploom

// Speed as a user gets it: wall time through the scheduler and the sampler, with greedy requests
// whose random prompts share no prefix.
#include "cli/bench.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <cmath>
#include <future>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/math.h"
#include "cli/bench_serve.h"
#include "cli/options.h"
#include "engine/engine.h"
#include "text/json_text.h"

namespace warploom {
namespace {

using Clock = std::chrono::steady_clock;
using Report = nlohmann::ordered_json;

constexpr int kRepeats = 3;
constexpr int kDecodeSteps = 64;
constexpr int kWarmUpTokens = 8;
constexpr int kMaxCount = 1 << 20;  // Of requests, or of tokens in one.

struct BenchArguments {
  ModelArguments model;
  bool json = false;
  std::string phase;
  int requests = 0;
  double cache_fills = 0;  // Stands in for `requests`.
  int input_tokens = 0;
  int output_tokens = 0;
};

struct Moment {
  Clock::time_point time;
  ExpertLoad experts;
};

Moment now(const Engine& engine) { return {Clock::now(), engine.stats().experts}; }

// A stretch of the engine's work.
struct Measured {
  double seconds = 0;
  std::optional<double> experts_touched;  // By a layer in a step, on average.
};

Measured between(const Moment& from, const Moment& to) {
  Measured measured{std::chrono::duration<double>(to.time - from.time).count()};
  if (const int64_t routings = to.experts.routings - from.experts.routings; routings > 0) {
    measured.experts_touched = static_cast<double>(to.experts.touched - from.experts.touched) /
                               static_cast<double>(routings);
  }
  return measured;
}

// Requests that are submitted together, and so are admitted in order.
class Workload {
 public:
  struct Times {
    Measured all;          // From the submission until every request has finished.
    Measured last_decode;  // From the last request's first token to its last.
  };

  Workload(Engine& engine, int prompt_tokens) : engine_(engine), prompt_tokens_(prompt_tokens) {}

  // The last request generates `last_max_tokens`, and each of the others `max_tokens`.
  Times run(int requests, int max_tokens, int last_max_tokens) {
    const auto progress = std::make_shared<Progress>(engine_, requests);
    std::vector<Engine::Submission> submissions;
    submissions.reserve(requests);
    for (int i = 1; i <= requests; ++i) {
      const bool is_last = i == requests;
      submissions.push_back(
          {next_request(is_last ? last_max_tokens : max_tokens),
           [progress, is_last](const Event& event) { progress->note(event, is_last); }});
    }
    std::future<Moment> finished = progress->finished.get_future();
    const Moment start = now(engine_);
    engine_.submit(std::move(submissions));
    const Moment end = finished.get();
    if (const auto failure = engine_.failure()) throw Error("{}", *failure);
    return {.all = between(start, end),
            .last_decode = between(progress->first_token, progress->last_token)};
  }

 private:
  // The engine's thread owns it until `finished` is set.
  struct Progress {
    Progress(const Engine& source, int requests) : engine(source), unfinished(requests) {}

    void note(const Event& event, bool of_last_request) {
      if (of_last_request) {
        last_token = now(engine);
        if (first_token.time == Clock::time_point()) first_token = last_token;
      }
      if (event.finish && --unfinished == 0) finished.set_value(now(engine));
    }

    const Engine& engine;
    int unfinished;
    Moment first_token;
    Moment last_token;
    std::promise<Moment> finished;
  };

  Request next_request(int max_tokens) {
    Request request{.prompt = std::vector<TokenId>(prompt_tokens_),
                    .max_tokens = max_tokens,
                    .sampling = {.temperature = 0},
                    .ignore_eos = true};
    for (TokenId& token : request.prompt) {
      token = static_cast<TokenId>(mix_bits(drawn_++) % engine_.info().model.vocabulary);
    }
    return request;
  }

  Engine& engine_;
  int prompt_tokens_;
  uint64_t drawn_ = 0;
};

// The median of kRepeats calls, after one that warms up.
template <typename Measure>
Measured median(const Measure& measure) {
  measure();
  std::vector<Measured> runs(kRepeats);
  std::ranges::generate(runs, measure);
  std::ranges::sort(runs, {}, &Measured::seconds);
  return runs[kRepeats / 2];
}

void check_context(const EngineInfo& info, std::string_view flag, int prompt, int generated) {
  if (prompt + generated <= info.max_model_len) return;
  throw InputError(
      "{0} is {1} and {2} more tokens are generated, but the context is {3} tokens; lower {0}",
      flag, prompt, generated, info.max_model_len);
}

void check_decodes_together(const EngineInfo& info, int batch, int sequence_tokens) {
  const int64_t cache_tokens = int64_t{batch} * round_up(sequence_tokens, kPageTokens);
  if (cache_tokens <= info.kv_cache_tokens) return;
  throw InputError(
      "--batch {} needs a KV cache of {} tokens at this length, but it holds {}; lower --batch or "
      "--length, or raise --kv-cache-tokens",
      batch, cache_tokens, info.kv_cache_tokens);
}

// Times the last sequence's decode steps. The others began earlier, and are given enough tokens to
// stay in all of those steps.
Measured decode_step(Engine& engine, int batch, int length) {
  const EngineInfo& info = engine.info();
  if (batch > std::min(info.max_num_seqs, info.max_num_batched_tokens)) {
    throw InputError(
        "--batch is {}, but --max-num-seqs is {} and --max-num-batched-tokens is {}; raise both to "
        "the batch",
        batch, info.max_num_seqs, info.max_num_batched_tokens);
  }
  const int timed_tokens = 1 + kDecodeSteps;
  check_context(info, "--length", length, timed_tokens);

  // The steps from the first sequence's first token to the last one's. Each sequence that already
  // decodes takes a row of every step from the prompts, and a cut at a page's end some more.
  const int cut = info.model.cache.recurrent_layers > 0 ? kPageTokens - 1 : 0;
  int head_start = 0;
  int64_t prefilled = 0;
  while (prefilled < int64_t{batch} * length) {
    const int64_t decoding = prefilled / length;
    if (decoding > 0) ++head_start;
    prefilled += std::max<int64_t>(info.max_num_batched_tokens - decoding - cut, 1);
  }
  const int max_tokens = head_start + timed_tokens;
  check_context(info, "--length", length, max_tokens);
  check_decodes_together(info, batch, length + max_tokens - 1);

  Workload workload(engine, length);
  Measured step = median([&] { return workload.run(batch, max_tokens, timed_tokens).last_decode; });
  step.seconds /= kDecodeSteps;
  return step;
}

Measured prefill(Engine& engine, int batch, int length) {
  check_context(engine.info(), "--length", length, 1);
  Workload workload(engine, length);
  return median([&] { return workload.run(batch, 1, 1).all; });
}

// `results` holds tokens_s and step_ms.
void print(const BenchArguments& arguments, const EngineInfo& info, std::string_view workload,
           std::optional<double> experts_touched, Report results) {
  if (!arguments.json) {
    const std::string experts =
        experts_touched ? fmt::format(", {:.1f} experts a layer", *experts_touched) : "";
    fmt::print("{}: {:.1f} tokens/s, {:.2f} ms a step{} ({}, {})\n", workload,
               results["tokens_s"].get<double>(), results["step_ms"].get<double>(), experts,
               info.device, name_of(info.dtype));
    return;
  }
  if (experts_touched) results["experts_touched"] = *experts_touched;
  results["model"] = arguments.model.model;
  results["device"] = info.device;
  results["dtype"] = name_of(info.dtype);
  results["quantization"] = name_of(info.quantization);
  results["kv_cache_dtype"] = name_of(info.cache_dtype);
  results["max_num_seqs"] = info.max_num_seqs;
  results["max_num_batched_tokens"] = info.max_num_batched_tokens;
  results["kv_cache_tokens"] = info.kv_cache_tokens;
  fmt::print("{}\n", to_text(results));
}

void bench_step(const BenchArguments& arguments) {
  const int batch = arguments.requests;
  const int length = arguments.input_tokens;
  EngineOptions options = resolve(arguments.model);
  options.least_num_seqs = batch;
  Engine engine(options);

  const bool decode = arguments.phase == "decode";
  const auto [seconds, experts_touched] =
      decode ? decode_step(engine, batch, length) : prefill(engine, batch, length);
  const double tokens = static_cast<double>(batch) * (decode ? 1 : length);
  print(arguments, engine.info(),
        fmt::format("{}, batch {}, length {}", arguments.phase, batch, length), experts_touched,
        {{"tokens_s", tokens / seconds},
         {"step_ms", seconds * 1e3},
         {"phase", arguments.phase},
         {"batch", batch},
         {"length", length}});
}

int requests_to_fill(const EngineInfo& info, double fills, int request_tokens) {
  const double requests =
      std::ceil(fills * static_cast<double>(info.kv_cache_tokens) / request_tokens);
  if (requests >= 1 && requests <= kMaxCount) return static_cast<int>(requests);
  throw InputError("--cache-fills is {}, which takes {} requests; make that from 1 to {}", fills,
                   requests, kMaxCount);
}

void bench_throughput(const BenchArguments& arguments) {
  const int input = arguments.input_tokens;
  const int output = arguments.output_tokens;
  Engine engine(resolve(arguments.model));
  const EngineInfo& info = engine.info();
  check_context(info, "--input", input, output);
  const int requests = arguments.requests > 0
                           ? arguments.requests
                           : requests_to_fill(info, arguments.cache_fills, input + output);

  Workload workload(engine, input);
  const int warm_up_requests = std::min(requests, ceil_div(2 * info.max_num_batched_tokens, input));
  const int warm_up_tokens = std::min(output, kWarmUpTokens);
  workload.run(warm_up_requests, warm_up_tokens, warm_up_tokens);

  const EngineStats before = engine.stats();
  const auto [seconds, experts_touched] = workload.run(requests, output, output).all;
  const EngineStats after = engine.stats();
  print(arguments, info,
        fmt::format("output of {} requests, {} in, {} out", requests, input, output),
        experts_touched,
        {{"tokens_s", static_cast<double>(requests) * output / seconds},
         {"total_tokens_s", static_cast<double>(requests) * (input + output) / seconds},
         {"step_ms", seconds * 1e3 / static_cast<double>(after.steps - before.steps)},
         {"seconds", seconds},
         {"preemptions", after.preemptions - before.preemptions},
         {"input", input},
         {"output", output},
         {"requests", requests}});
}

void add_count(CLI::App& command, const std::string& flag, int& value, const std::string& help) {
  command.add_option(flag, value, help)->required()->check(CLI::Range(1, kMaxCount));
}

void add_common_arguments(CLI::App& command, BenchArguments& arguments) {
  add_model_arguments(command, arguments.model);
  command.add_flag("--json", arguments.json, "Print the result as one JSON object");
}

void add_bench_serve_command(CLI::App& bench) {
  const auto options = std::make_shared<ServeBenchOptions>();
  CLI::App& serve = *bench.add_subcommand("serve", "Load an OpenAI-compatible server over HTTP");
  serve.add_option("URL", options->url, "The server, such as http://127.0.0.1:8000")->required();
  add_count(serve, "--input", options->input_tokens, "Tokens in each prompt");
  add_count(serve, "--output", options->output_tokens, "Tokens that each request generates");
  add_count(serve, "--requests", options->requests, "Requests");
  serve.add_option("--concurrency", options->concurrency, "Requests in flight at once")
      ->capture_default_str()
      ->check(CLI::Range(1, kMaxCount));
  serve.add_option("--model", options->model, "The model's name (default: the first listed)");
  serve.add_option("--api-key", options->api_key, "The key that the server asks for");
  serve.add_option("--timeout", options->timeout_seconds, "Seconds that one request may take")
      ->capture_default_str()
      ->check(CLI::Range(1, kMaxCount));
  serve.add_option("--seed", options->seed, "Chooses the prompts (default: random)");
  serve.add_flag("--json", options->json, "Print the result as one JSON object");
  serve.callback([options] { bench_serve(*options); });
}

}  // namespace

void add_bench_command(CLI::App& app) {
  const auto arguments = std::make_shared<BenchArguments>();
  CLI::App& bench = *app.add_subcommand("bench", "Measure the engine's speed");
  bench.require_subcommand(1);

  CLI::App& step = *bench.add_subcommand("step", "Time one batch's prefill, or its decode steps");
  step.add_option("--phase", arguments->phase, "What to time")
      ->required()
      ->check(CLI::IsMember({"decode", "prefill"}));
  add_count(step, "--batch", arguments->requests, "Sequences");
  add_count(step, "--length", arguments->input_tokens, "Tokens in each prompt");
  add_common_arguments(step, *arguments);
  step.callback([arguments] {
    if (!ran_as_follower(arguments->model)) bench_step(*arguments);
  });

  CLI::App& throughput = *bench.add_subcommand(
      "throughput", "Count output tokens a second over many requests, all submitted at once");
  add_count(throughput, "--input", arguments->input_tokens, "Tokens in each prompt");
  add_count(throughput, "--output", arguments->output_tokens, "Tokens that each request generates");
  CLI::App& amount = *throughput.add_option_group("Amount")->require_option(1);
  amount.add_option("--requests", arguments->requests, "Requests")->check(CLI::Range(1, kMaxCount));
  amount.add_option("--cache-fills", arguments->cache_fills,
                    "As many requests as fill the KV cache so many times");
  add_common_arguments(throughput, *arguments);
  throughput.callback([arguments] {
    if (!ran_as_follower(arguments->model)) bench_throughput(*arguments);
  });

  add_bench_serve_command(bench);
}

}  // namespace warploom

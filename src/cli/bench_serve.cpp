// Speed as a server's clients get it: streamed completions, timed as their events arrive.
#include "cli/bench_serve.h"

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cstdio>
#include <iterator>
#include <memory>
#include <nlohmann/json.hpp>
#include <random>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/excerpt.h"
#include "base/log.h"
#include "base/math.h"
#include "cli/http_client.h"
#include "text/json_text.h"

namespace warploom {
namespace {

using Clock = std::chrono::steady_clock;
using Json = nlohmann::ordered_json;

// Every vocabulary has 256 ids, of which the first few are often special.
constexpr int kFirstId = 3;
constexpr int kIds = 256 - kFirstId;
constexpr int kCountingTokens = 3;

double milliseconds(Clock::duration time) {
  return std::chrono::duration<double, std::milli>(time).count();
}

std::string_view skip_spaces(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(" \t\n"), text.size()));
}

// The rest of `json` from the value of the first `quoted_key` at any depth; empty if that is absent
// or null. Far cheaper than parsing, and generated text cannot match, since its quotes are escaped.
std::string_view value_of(std::string_view json, std::string_view quoted_key) {
  for (size_t at = 0; (at = json.find(quoted_key, at)) != json.npos;) {
    at += quoted_key.size();
    const std::string_view rest = skip_spaces(json.substr(at));
    if (!rest.starts_with(':')) continue;
    const std::string_view value = skip_spaces(rest.substr(1));
    return value.starts_with("null") ? std::string_view() : value;
  }
  return {};
}

// Reads one answer's server-sent events.
class Stream {
 public:
  void read(std::string_view piece) {
    const Clock::time_point now = Clock::now();
    for (size_t end = 0; (end = piece.find('\n')) != piece.npos; piece.remove_prefix(end + 1)) {
      line_ += piece.substr(0, end);
      read_line(now);
    }
    line_ += piece;
  }

  // Returns why the request failed, or nothing.
  std::string finish(const std::string& http_failure) {
    if (http_failure.empty()) read("\n\n");  // The last event may lack its blank line.
    if (!error_.empty()) return "the server sent an error event: " + error_;
    if (!http_failure.empty()) return http_failure;
    if (arrivals_ms_.empty()) return "the answer holds no streamed completion";
    return finished_ ? "" : "the stream was cut before its finish_reason or [DONE]";
  }

  // Of the events that carried tokens, since the request began.
  const std::vector<double>& arrivals_ms() const { return arrivals_ms_; }
  // The server's own count, or 0.
  int usage_tokens() const { return usage_tokens_; }

 private:
  void read_line(Clock::time_point now) {
    if (line_.ends_with('\r')) line_.pop_back();
    if (line_.starts_with("data:")) {
      data_ += std::string_view(line_).substr(5);
    } else if (line_.starts_with("error:") || line_ == "event: error") {
      is_error_ = true;
      if (line_.starts_with("error:")) data_ += std::string_view(line_).substr(6);
    } else if (line_.empty() && !data_.empty()) {
      read_event(skip_spaces(data_), now);
      data_.clear();
    }
    line_.clear();
  }

  void read_event(std::string_view data, Clock::time_point now) {
    if (!error_.empty()) return;
    const std::string_view text = value_of(data, R"("text")");
    const std::string_view reason = value_of(data, R"("finish_reason")");
    if (is_error_ || !value_of(data, R"("error")").empty() ||
        value_of(data, R"("object")").starts_with(R"("error")") ||
        reason.starts_with(R"("error")") || reason.starts_with(R"("abort")")) {
      error_ = excerpt(data);
      return;
    }
    const bool has_reason = !reason.empty() && !reason.starts_with(R"("")");
    finished_ = finished_ || has_reason || data.starts_with("[DONE]");
    // A token may have no text, but many servers also close with an empty event that is no token.
    const bool only_closes = has_reason && text.starts_with(R"("")") && !arrivals_ms_.empty();
    if (!text.empty() && !only_closes) arrivals_ms_.push_back(milliseconds(now - start_));
    if (const auto count = value_of(data, R"("completion_tokens")"); !count.empty()) {
      std::from_chars(count.data(), count.data() + count.size(), usage_tokens_);
    }
  }

  Clock::time_point start_ = Clock::now();
  std::string line_;
  std::string data_;
  std::string error_;
  std::vector<double> arrivals_ms_;
  int usage_tokens_ = 0;
  bool is_error_ = false;
  bool finished_ = false;
};

// Only requests that succeeded add tokens and times.
struct Totals {
  double seconds = 0;
  int64_t tokens = 0;
  std::vector<double> first_token_ms;
  std::vector<double> between_tokens_ms;
  int without_usage = 0;
  int of_other_length = 0;
  int failed = 0;
  std::string first_failure;
};

// Keeps --concurrency requests in flight until all have been sent.
class Load {
 public:
  Load(const ServeBenchOptions& options, HttpClient& client, std::string root,
       const std::string& model, uint32_t seed)
      : options_(options),
        client_(client),
        root_(std::move(root)),
        quoted_model_(to_text(model)),
        seed_(mix_bits(seed)) {}

  Totals run() {
    const Clock::time_point start = Clock::now();
    while (sent_ < std::min(options_.concurrency, options_.requests)) send();
    client_.run();
    totals_.seconds = milliseconds(Clock::now() - start) / 1e3;
    return std::move(totals_);
  }

 private:
  // The first tokens count the requests, so that prompts differ as early as they can.
  std::string body(int request) const {
    std::string json = fmt::format(
        R"({{"model":{},"max_tokens":{},"temperature":0,"ignore_eos":true,"stream":true,)"
        R"("stream_options":{{"include_usage":true}},"prompt":[)",
        quoted_model_, options_.output_tokens);
    uint64_t count = (seed_ >> 1) + request;
    const uint64_t key = mix_bits(seed_ + request);
    for (int i = 0; i < options_.input_tokens; ++i, count /= kIds) {
      const uint64_t drawn = i < kCountingTokens ? count : mix_bits(key + i);
      fmt::format_to(std::back_inserter(json), "{},", kFirstId + drawn % kIds);
    }
    json.back() = ']';
    return json + '}';
  }

  void send() {
    std::string json = body(sent_++);
    const auto stream = std::make_shared<Stream>();
    client_.start({.path = root_ + "/completions",
                   .json = std::move(json),
                   .on_body = [stream](std::string_view piece) { stream->read(piece); },
                   .on_end =
                       [this, stream](const std::string& failure) {
                         count(*stream, stream->finish(failure));
                         if (sent_ < options_.requests) send();
                       }});
  }

  void count(const Stream& stream, const std::string& failure) {
    if (!failure.empty()) {
      if (totals_.failed++ == 0) totals_.first_failure = failure;
      return;
    }
    const std::vector<double>& arrivals = stream.arrivals_ms();
    totals_.first_token_ms.push_back(arrivals.front());
    for (size_t i = 1; i < arrivals.size(); ++i) {
      totals_.between_tokens_ms.push_back(arrivals[i] - arrivals[i - 1]);
    }
    const int usage = stream.usage_tokens();
    totals_.tokens += usage > 0 ? usage : std::ssize(arrivals);
    totals_.without_usage += usage <= 0;
    totals_.of_other_length += usage > 0 && usage != options_.output_tokens;
  }

  const ServeBenchOptions& options_;
  HttpClient& client_;
  std::string root_;
  std::string quoted_model_;
  uint64_t seed_;
  int sent_ = 0;
  Totals totals_;
};

std::string first_model(HttpClient& client, const std::string& root) {
  std::string body;
  std::string failure;
  client.start({.path = root + "/models",
                .json = "",
                .on_body = [&](std::string_view piece) { body += piece; },
                .on_end = [&](const std::string& cause) { failure = cause; }});
  client.run();
  if (!failure.empty()) throw Error("cannot list the server's models: {}", failure);
  try {
    return nlohmann::json::parse(body).at("data").at(0).at("id").get<std::string>();
  } catch (const Json::exception&) {
    throw Error("/v1/models names no model, so give --model; it answered: {}", excerpt(body));
  }
}

// By nearest rank; null without samples.
Json percentile(std::vector<double>& samples, size_t percent) {
  if (samples.empty()) return nullptr;
  const auto nth = samples.begin() + ((samples.size() * percent + 99) / 100 - 1);
  std::ranges::nth_element(samples, nth);
  return *nth;
}

Json spread(std::vector<double>& samples) {
  return {{"median", percentile(samples, 50)}, {"p99", percentile(samples, 99)}};
}

void print_spread(std::string_view name, std::vector<double>& samples) {
  if (samples.empty()) return;
  fmt::print("{}: median {:.2f} ms, p99 {:.2f} ms\n", name, percentile(samples, 50).get<double>(),
             percentile(samples, 99).get<double>());
}

void print(const ServeBenchOptions& options, const std::string& model, uint32_t seed,
           Totals& totals) {
  const double tokens_s = static_cast<double>(totals.tokens) / totals.seconds;
  const int concurrency = std::min(options.concurrency, options.requests);
  if (options.json) {
    fmt::print("{}\n",
               to_text({{"tokens_s", tokens_s},
                        {"first_token_ms", spread(totals.first_token_ms)},
                        {"between_tokens_ms", spread(totals.between_tokens_ms)},
                        {"seconds", totals.seconds},
                        {"output_tokens", totals.tokens},
                        {"events", totals.first_token_ms.size() + totals.between_tokens_ms.size()},
                        {"failed", totals.failed},
                        {"first_failure", totals.failed > 0 ? Json(totals.first_failure) : Json()},
                        {"input", options.input_tokens},
                        {"output", options.output_tokens},
                        {"requests", options.requests},
                        {"concurrency", concurrency},
                        {"seed", seed},
                        {"model", model}}));
  } else if (totals.failed < options.requests) {
    fmt::print("output of {} requests, {} in, {} out, {} at once: {:.1f} tokens/s ({}, seed {})\n",
               options.requests, options.input_tokens, options.output_tokens, concurrency, tokens_s,
               excerpt(model), seed);
    print_spread("time to first token", totals.first_token_ms);
    print_spread("time between tokens", totals.between_tokens_ms);
  }
  std::fflush(stdout);
}

}  // namespace

void bench_serve(const ServeBenchOptions& options) {
  HttpClient client(options.url, options.api_key, std::chrono::seconds(options.timeout_seconds));
  // OpenAI's clients take a base URL that ends in /v1.
  const std::string root =
      options.url.ends_with("/v1") || options.url.ends_with("/v1/") ? "" : "/v1";
  const std::string model = options.model.empty() ? first_model(client, root) : options.model;
  const uint32_t seed = options.seed ? *options.seed : std::random_device()();

  Totals totals = Load(options, client, root, model, seed).run();
  print(options, model, seed, totals);
  if (totals.without_usage > 0) {
    log(LogLevel::kWarning, "{} answers had no usage, so each of their events counts as one token",
        totals.without_usage);
  }
  if (totals.of_other_length > 0) {
    log(LogLevel::kWarning, "{} answers were not {} tokens long; does the server heed ignore_eos?",
        totals.of_other_length, options.output_tokens);
  }
  if (totals.failed > 0) {
    throw Error("{} of {} requests failed; the first: {}", totals.failed, options.requests,
                totals.first_failure);
  }
}

}  // namespace warploom

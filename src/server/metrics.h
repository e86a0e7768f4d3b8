// One model's figures, under vLLM's names and TGI's.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/engine.h"
#include "transfer/transfer.h"

namespace warploom {

inline constexpr int kClientLeftStatus = 499;  // As nginx logs it.

class Histogram {
 public:
  static Histogram of_seconds();
  static Histogram of_tokens();

  void observe(double value, int64_t times = 1);

  // In Prometheus's text format. `labels` are as between the braces.
  std::string text(std::string_view name, std::string_view help, const std::string& labels) const;

 private:
  Histogram(std::initializer_list<double> bounds) : bounds_(bounds), counts_(bounds.size() + 1) {}

  std::vector<double> bounds_;
  std::vector<int64_t> counts_;  // Of values above the bound before, and at most their own.
  double sum_ = 0;
};

// A reply that has ended. Times are in seconds since its call arrived.
struct ReplyRecord {
  int64_t prompt_tokens = 0;
  int64_t max_tokens = 0;
  int64_t generated_tokens = 0;
  double submitted = 0;
  std::optional<double> scheduled;
  std::optional<double> first_token;
  double latest_token = 0;
};

// Not thread-safe.
class Metrics {
 public:
  // `tokens` more have come for `reply`, which does not count them yet.
  void add_tokens(const ReplyRecord& reply, int64_t tokens, double now);
  void add_reply(const ReplyRecord& reply, FinishReason finish, double now);
  void add_call(int status);

  std::string text(std::string_view model_name, const EngineStats& stats,
                   const TransferStats& transfer) const;

 private:
  Histogram first_token_ = Histogram::of_seconds();
  Histogram between_tokens_ = Histogram::of_seconds();
  Histogram mean_between_tokens_ = Histogram::of_seconds();
  Histogram whole_ = Histogram::of_seconds();
  Histogram validation_ = Histogram::of_seconds();
  Histogram queue_ = Histogram::of_seconds();
  Histogram prefill_ = Histogram::of_seconds();
  Histogram decode_ = Histogram::of_seconds();
  Histogram inference_ = Histogram::of_seconds();
  Histogram prompt_tokens_ = Histogram::of_tokens();
  Histogram generated_tokens_ = Histogram::of_tokens();
  Histogram max_tokens_ = Histogram::of_tokens();
  std::map<std::string_view, int64_t> replies_{{"abort", 0}, {"length", 0}, {"stop", 0}};
  std::map<std::string_view, int64_t> failed_calls_;
  int64_t calls_ = 0;
  int64_t good_calls_ = 0;
};

std::string_view name_of(FinishReason finish);  // As vLLM has it.

}  // namespace warploom

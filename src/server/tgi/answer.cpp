#include <algorithm>
#include <chrono>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/generation.h"
#include "server/tgi/call.h"

namespace warploom::tgi {
namespace {

using Clock = std::chrono::steady_clock;

double mean_logprob(const ReplyPiece& reply) {
  double sum = 0;
  for (const ScoredToken& scored : reply.generated) sum += finite(scored.logprob);
  return sum / static_cast<double>(std::max<size_t>(reply.generated.size(), 1));
}

std::string milliseconds(Clock::duration time) {
  return std::to_string(std::chrono::duration_cast<std::chrono::milliseconds>(time).count());
}

// Writes one call's reply: an event for each token, or everything at the end. The texts of the
// tokens that are not special add up to the generated text, since clients join them.
class Answer {
 public:
  // `model` outlives the answer.
  Answer(Call call, const TextEngine& model, std::shared_ptr<Exchange> exchange)
      : call_(std::move(call)),
        model_(model),
        tokenizer_(*model.tokenizer()),
        exchange_(std::move(exchange)),
        samples_(call_.best_of) {}

  void operator()(const Replies& replies, size_t index, ReplyPiece piece) {
    refuse_if_cancelled(piece);
    if (!scheduled_) scheduled_ = piece.scheduled;
    ReplyPiece& reply = samples_[index];
    reply.append(std::move(piece));
    if (reply.finish) settle_token_texts(reply);
    if (call_.stream) {
      stream(reply);
    } else if (replies.finished()) {
      respond();
    }
  }

 private:
  // A stop string may end within the last token, and bytes that never became a character are
  // U+FFFD only in the whole text.
  void settle_token_texts(ReplyPiece& reply) const {
    std::string_view rest = reply.text;
    std::string* last = nullptr;
    for (size_t i = 0; i < reply.generated.size(); ++i) {
      if (!tokenizer_.is_text(reply.generated[i].token)) continue;
      last = &reply.token_texts[i];
      last->resize(std::min(last->size(), rest.size()));
      rest.remove_prefix(last->size());
    }
    if (last != nullptr) *last += rest;
  }

  // Whether nothing that follows can change the text of this token or those before it.
  bool settles(const ReplyPiece& reply, size_t i) const {
    const TokenId token = reply.generated[i].token;
    return tokenizer_.is_text(token) && !reply.token_texts[i].empty() &&
           tokenizer_.token_bytes(token) == tokenizer_.token_text(token);
  }

  void stream(const ReplyPiece& reply) {
    size_t ready = reply.generated.size();
    if (!reply.finish) {
      while (ready > sent_ && !settles(reply, ready - 1)) --ready;
    } else if (ready == sent_) {
      throw Error("the reply ended without a token to carry its end");
    }
    for (; sent_ < ready; ++sent_) {
      Json event = {{"index", sent_ + 1}, {"token", token_json(reply, sent_)}};
      if (wants_top()) event["top_tokens"] = top_json(reply.generated[sent_]);
      const bool last = reply.finish && sent_ + 1 == ready;
      event["details"] = last && call_.details ? summary_json(0) : Json();
      if (last && call_.details) event["details"]["input_length"] = call_.request.prompt.size();
      event["generated_text"] = last ? Json(generated_text(reply)) : Json();
      exchange_->send_event(to_text(event));
    }
    if (reply.finish) exchange_->end_events();
  }

  void respond() const {
    const size_t best = std::ranges::max_element(samples_, {}, mean_logprob) - samples_.begin();
    Json reply = {{"generated_text", generated_text(samples_[best])}};
    if (call_.details) {
      Json& details = reply["details"] = details_json(best);
      for (size_t i = 0; i < samples_.size(); ++i) {
        if (i == best) continue;
        Json other = details_json(i);
        other["generated_text"] = generated_text(samples_[i]);
        details["best_of_sequences"].push_back(std::move(other));
      }
    }
    add_headers(std::ssize(samples_[best].generated));
    exchange_->respond(call_.in_list ? "[" + to_text(reply) + "]" : to_text(reply));
  }

  void add_headers(int64_t tokens) const {
    const Clock::time_point arrival = exchange_->request().arrival;
    const Clock::time_point now = Clock::now();
    const Clock::time_point started = scheduled_.value_or(now);
    const std::chrono::duration<double> total = now - arrival;
    exchange_->add_header("x-compute-time", std::to_string(total.count()));
    exchange_->add_header("x-total-time", milliseconds(now - arrival));
    exchange_->add_header("x-validation-time", milliseconds(validated_ - arrival));
    exchange_->add_header("x-queue-time", milliseconds(started - validated_));
    exchange_->add_header("x-inference-time", milliseconds(now - started));
    exchange_->add_header("x-time-per-token",
                          milliseconds((now - started) / std::max<int64_t>(tokens, 1)));
    exchange_->add_header("x-prompt-tokens", std::to_string(call_.request.prompt.size()));
    exchange_->add_header("x-generated-tokens", std::to_string(tokens));
  }

  bool wants_top() const { return call_.request.sampling.top_logprobs > 0; }

  std::string generated_text(const ReplyPiece& reply) const {
    return call_.return_full_text ? call_.inputs + reply.text : reply.text;
  }

  // The length comes first, even if the last token that it allows would have stopped the reply.
  std::string_view finish_reason(const ReplyPiece& reply) const {
    if (reply.finish == FinishReason::kLength ||
        call_.request.max_tokens == static_cast<int>(reply.generated.size())) {
      return "length";
    }
    if (!reply.stop_token) return reply.stop_string ? "stop_sequence" : "eos_token";
    const bool ends = std::ranges::count(model_.info().end_tokens, *reply.stop_token) > 0;
    return ends ? "eos_token" : "stop_sequence";
  }

  Json summary_json(size_t sample) const {
    const SamplingParams& sampling = call_.request.sampling;
    return {{"finish_reason", finish_reason(samples_[sample])},
            {"generated_tokens", samples_[sample].generated.size()},
            {"seed", sampling.temperature > 0 ? Json(sampling.seed + sample) : Json()}};
  }

  Json details_json(size_t sample) const {
    const ReplyPiece& reply = samples_[sample];
    Json tokens = Json::array();
    Json top = Json::array();
    for (size_t i = 0; i < reply.generated.size(); ++i) {
      tokens.push_back(token_json(reply, i));
      if (wants_top()) top.push_back(top_json(reply.generated[i]));
    }
    Json details = summary_json(sample);
    details["prefill"] = prefill_json(reply);
    details["tokens"] = std::move(tokens);
    if (!top.empty()) details["top_tokens"] = std::move(top);
    return details;
  }

  Json prefill_json(const ReplyPiece& reply) const {
    Json prefill = Json::array();
    if (!call_.request.prompt_logprobs) return prefill;
    const auto add = [&](TokenId token, const Json& logprob) {
      prefill.push_back(
          {{"id", token}, {"text", tokenizer_.token_text(token)}, {"logprob", logprob}});
    };
    add(call_.request.prompt.front(), nullptr);
    for (const ScoredToken& scored : reply.prompt) add(scored.token, finite(scored.logprob));
    return prefill;
  }

  Json token_json(TokenId token, const std::string& text, float logprob) const {
    return {{"id", token},
            {"text", text},
            {"logprob", finite(logprob)},
            {"special", !tokenizer_.is_text(token)}};
  }

  Json token_json(const ReplyPiece& reply, size_t i) const {
    return token_json(reply.generated[i].token, reply.token_texts[i], reply.generated[i].logprob);
  }

  Json top_json(const ScoredToken& scored) const {
    Json top = Json::array();
    for (const auto& [token, logprob] : scored.top) {
      top.push_back(token_json(token, tokenizer_.token_text(token), logprob));
    }
    return top;
  }

  Call call_;
  const TextEngine& model_;
  const Tokenizer& tokenizer_;
  std::shared_ptr<Exchange> exchange_;
  std::vector<ReplyPiece> samples_;  // Each so far.
  size_t sent_ = 0;                  // Tokens, in a stream.
  Clock::time_point validated_ = Clock::now();
  std::optional<Clock::time_point> scheduled_;
};

}  // namespace

void answer(Call call, Service& service, std::shared_ptr<ServedModel> model,
            const std::shared_ptr<Exchange>& exchange) {
  exchange->add_header("x-compute-type", model->text.info().device);
  exchange->add_header("x-compute-characters",
                       std::to_string(std::ranges::count_if(call.inputs, starts_character)));

  Generation generation{
      .model = std::move(model),
      .requests = {call.request},
      .options = {.samples = call.best_of, .continues_prompt = true, .keep_stop = true},
      .field_names = {{"prompt", "inputs"},
                      {"max_tokens", "parameters.max_new_tokens"},
                      {"top_logprobs", "parameters.top_n_tokens"}}};
  if (!call.stream) check_answer_size(generation);
  if (call.stream) generation.on_start = [exchange] { exchange->begin_events(); };
  generation.on_piece = Answer(std::move(call), generation.model->text, exchange);
  service.start(exchange, std::move(generation));
}

}  // namespace warploom::tgi

#include <ctime>
#include <nlohmann/json.hpp>
#include <random>

#include "server/openai/job.h"

namespace warploom::openai {
namespace {

std::string new_id(std::string_view prefix) {
  std::random_device entropy;
  return fmt::format("{}-{:08x}{:08x}{:08x}", prefix, entropy(), entropy(), entropy());
}

Json usage_json(const Usage& usage) {
  return {{"prompt_tokens", usage.prompt_tokens},
          {"completion_tokens", usage.generated_tokens},
          {"total_tokens", usage.prompt_tokens + usage.generated_tokens},
          {"prompt_tokens_details", {{"cached_tokens", usage.cached_tokens}}}};
}

// Writes one job's replies: a chunk for each piece, or everything at the end.
class Answer {
 public:
  Answer(Job job, const std::string& model_name, std::shared_ptr<Exchange> exchange)
      : job_(std::move(job)),
        exchange_(std::move(exchange)),
        head_({{"id", new_id(job_.id_prefix)},
               {"object", job_.object},
               {"created", std::time(nullptr)},
               {"model", model_name},
               {"choices", Json::array()}}),
        whole_(job_.requests.size() * job_.options.samples),
        begun_(whole_.size()) {}

  // On a reply thread, like all that follows.
  static void start(const std::shared_ptr<Answer>& self, TextEngine& model) {
    const Job& job = self->job_;
    std::weak_ptr<Replies> replies;
    try {
      replies = Replies::start(
          model, job.requests, job.options,
          [exchange = self->exchange_](Exchange::Task task) { exchange->post(std::move(task)); },
          [self](const Replies& all, size_t index, ReplyPiece piece) {
            self->job_.stream ? self->stream(all, index, piece)
                              : self->collect(all, index, std::move(piece));
          });
    } catch (const FieldError& error) {
      const auto name = job.field_names.find(error.field());
      if (name == job.field_names.end()) throw;
      throw FieldError(name->second, "{}", error.what());
    }
    self->exchange_->on_abandoned([replies] {
      if (const auto running = replies.lock()) running->cancel();
    });
    if (job.stream) self->exchange_->begin_events();
  }

 private:
  void stream(const Replies& replies, size_t index, const ReplyPiece& piece) {
    Json chunk = head_;
    if (job_.include_usage) chunk["usage"] = nullptr;
    add_choice(chunk, index, piece);
    exchange_->send_event(to_text(chunk));
    if (!replies.finished()) return;
    if (job_.include_usage) {
      head_["usage"] = usage_json(replies.usage());
      exchange_->send_event(to_text(head_));
    }
    exchange_->send_event("[DONE]");
    exchange_->end_events();
  }

  void collect(const Replies& replies, size_t index, ReplyPiece piece) {
    whole_[index].append(std::move(piece));
    if (!replies.finished()) return;
    head_["usage"] = usage_json(replies.usage());
    for (size_t i = 0; i < whole_.size(); ++i) add_choice(head_, i, whole_[i]);
    exchange_->respond(to_text(head_));
  }

  void add_choice(Json& body, size_t index, const ReplyPiece& piece) {
    const bool first = !begun_[index];
    begun_[index] = true;
    // An ordered object copies its members when it grows, so the large ones come last.
    Json choice = {{"index", index}, {"finish_reason", nullptr}};
    if (piece.finish)
      choice["finish_reason"] = piece.finish == FinishReason::kLength ? "length" : "stop";
    if (job_.return_token_ids) {
      Json& ids = choice["token_ids"] = Json::array();
      for (const ScoredToken& scored : piece.generated) ids.push_back(scored.token);
      if (first) {
        (job_.prompt_ids_in_choice ? choice : body)["prompt_token_ids"] =
            job_.requests[index / job_.options.samples].prompt;
      }
    }
    job_.write_choice(choice, index, piece, first);
    body["choices"].push_back(std::move(choice));
  }

  Job job_;
  std::shared_ptr<Exchange> exchange_;
  Json head_;                      // What every chunk repeats.
  std::vector<ReplyPiece> whole_;  // For each choice, unless streamed.
  std::vector<bool> begun_;
};

}  // namespace

void answer(Job job, TextEngine& model, const std::string& model_name,
            const std::shared_ptr<Exchange>& exchange) {
  size_t tokens = 0;
  for (const Request& request : job.requests) tokens += request.prompt.size();
  if (tokens * job.options.samples > kMaxPromptTokens) {
    throw FieldError("n", "{} prompt tokens with n = {} are more than {} in all; split the request",
                     tokens, job.options.samples, kMaxPromptTokens);
  }
  exchange->post([self = std::make_shared<Answer>(std::move(job), model_name, exchange), &model] {
    Answer::start(self, model);
  });
}

}  // namespace warploom::openai

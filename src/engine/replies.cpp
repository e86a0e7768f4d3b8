#include "engine/replies.h"

#include <algorithm>
#include <iterator>
#include <span>
#include <utility>

#include "base/error.h"

namespace warploom {
namespace {

void move_to_end(std::vector<ScoredToken>& from, std::vector<ScoredToken>& to) {
  std::ranges::move(from, std::back_inserter(to));
}

}  // namespace

void check_stop_strings(const std::vector<std::string>& strings, const Tokenizer* tokenizer) {
  if (!strings.empty() && tokenizer == nullptr) {
    throw FieldError("stop",
                     "the model has no tokenizer.json to match stop strings; use stop_token_ids");
  }
  if (strings.size() > kMaxStopStrings) {
    throw FieldError("stop", "stop has {} strings; give at most {}", strings.size(),
                     kMaxStopStrings);
  }
  for (const std::string& string : strings) {
    if (string.size() > kMaxStopStringBytes) {
      throw FieldError("stop", "a stop string has {} bytes; shorten it to {}", string.size(),
                       kMaxStopStringBytes);
    }
  }
}

void ReplyPiece::append(ReplyPiece next) {
  move_to_end(next.prompt, prompt);
  move_to_end(next.generated, generated);
  text += next.text;
  finish = next.finish;
}

Replies::Replies(Engine& engine, size_t samples, Listener listener)
    : engine_(engine), samples_(samples), listener_(std::move(listener)) {}

std::shared_ptr<Replies> Replies::start(TextEngine& model, const std::vector<Request>& requests,
                                        const ReplyOptions& options, const Post& post,
                                        Listener listener) {
  auto self = std::make_shared<Replies>(model.engine(), options.samples, std::move(listener));
  std::vector<Engine::Submission> submissions;
  for (const Request& request : requests) {
    std::span<const TokenId> context;
    if (options.continues_prompt) context = request.prompt;
    for (int sample = 0; sample < options.samples; ++sample) {
      EventSink sink = [self, post, index = self->replies_.size()](Event event) {
        post([self, index, event = std::move(event)]() mutable {
          self->receive(index, std::move(event));
        });
      };
      submissions.push_back({request, std::move(sink)});
      submissions.back().request.sampling.seed += sample;

      Reply& reply = self->replies_.emplace_back();
      reply.usage.prompt_tokens = std::ssize(request.prompt);
      if (const Tokenizer* tokenizer = model.tokenizer()) {
        reply.text.emplace(*tokenizer, request.stop_strings, context);
      }
    }
  }
  self->ids_ = model.engine().submit(std::move(submissions));
  return self;
}

void Replies::cancel() {
  for (const RequestId id : ids_) engine_.cancel(id);
}

Usage Replies::usage() const {
  Usage total;
  for (size_t i = 0; i < replies_.size(); ++i) {
    const Usage& usage = replies_[i].usage;
    total.generated_tokens += usage.generated_tokens;
    if (i % samples_ != 0) continue;
    total.prompt_tokens += usage.prompt_tokens;
    total.cached_tokens += usage.cached_tokens;
  }
  return total;
}

// Tokens after a stop string are dropped, so a reply does not depend on how soon a cancel arrives.
ReplyPiece Replies::advance(Reply& reply, Event event) {
  ReplyPiece piece{.prompt = std::exchange(reply.scored_prompt, {}), .finish = event.finish};
  for (ScoredToken& scored : event.generated) {
    const bool stop_token =
        event.finish == FinishReason::kStop && &scored == &event.generated.back();
    if (reply.text && !stop_token) piece.text += reply.text->add(scored.token);
    piece.generated.push_back(std::move(scored));
    if (reply.text && reply.text->stopped()) break;
  }
  if (reply.text && piece.finish) piece.text += reply.text->finish();
  if (reply.text && reply.text->stopped()) piece.finish = FinishReason::kStop;
  reply.usage.generated_tokens += std::ssize(piece.generated);
  return piece;
}

void Replies::receive(size_t index, Event event) {
  Reply& reply = replies_[index];
  if (reply.finished) return;
  if (event.finish == FinishReason::kError) throw Error("{}", event.error);
  reply.usage.cached_tokens = std::max<int64_t>(reply.usage.cached_tokens, event.cached_tokens);
  move_to_end(event.prompt, reply.scored_prompt);
  if (event.generated.empty() && !event.finish) return;

  const bool running = !event.finish;
  ReplyPiece piece = advance(reply, std::move(event));
  if (piece.finish) {
    if (running) engine_.cancel(ids_[index]);
    reply.finished = true;
    ++finished_;
  }
  listener_(*this, index, std::move(piece));
}

}  // namespace warploom

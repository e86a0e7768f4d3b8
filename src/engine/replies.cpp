#include "engine/replies.h"

#include <algorithm>
#include <iterator>
#include <span>
#include <utility>

#include "base/error.h"
#include "base/random_id.h"
#include "engine/validation.h"
#include "text/grammar_copies.h"
#include "text/reply_formats.h"
#include "text/reply_reader.h"

namespace warploom {
namespace {

template <typename T>
void move_to_end(std::vector<T>& from, std::vector<T>& to) {
  std::ranges::move(from, std::back_inserter(to));
}

void add_delta(ToolCallDelta delta, std::vector<ToolCallDelta>& calls) {
  if (!calls.empty() && calls.back().index == delta.index) {
    calls.back().arguments += delta.arguments;
  } else {
    calls.push_back(std::move(delta));
  }
}

std::string new_call_id(const ToolFormat& format) {
  return format.short_ids ? random_id("", kShortIdLength, kIdCharacters)
                          : random_id("call_", 24, kIdCharacters);
}

// The requests of a call differ only in their prompts and lengths, so the first speaks for all.
void check_shared_filters(const TextEngine& model, Request first, size_t replies) {
  const int vocabulary = model.info().model.vocabulary;
  validate(first, vocabulary, model.info().max_model_len);
  check_grammar_copies(first.constraint.get(), replies);
  check_first_token(std::move(first), model.info().end_tokens, vocabulary);
}

}  // namespace

void apply_chat(const TextEngine& model, const Chat& chat, Request& request,
                ReplyOptions& options) {
  options.syntax = model.prepare_chat(chat, request);
  options.continues_prompt = chat.end == PromptEnd::kOpenMessage;
}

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
  if (weight_version.empty()) weight_version = std::move(next.weight_version);
  move_to_end(next.prompt, prompt);
  move_to_end(next.generated, generated);
  move_to_end(next.token_texts, token_texts);
  reasoning += next.reasoning;
  text += next.text;
  for (ToolCallDelta& delta : next.tool_calls) add_delta(std::move(delta), tool_calls);
  scheduled = next.scheduled;
  finish = next.finish;
  stop_string = std::move(next.stop_string);
  stop_token = next.stop_token;
  called_tools = next.called_tools;
}

// One reply's way from tokens through text to pieces.
class Replies::Reply {
 public:
  Reply(const TextEngine& model, const Request& request, const StopStrings& stop_strings,
        const ReplyOptions& options)
      : format_(options.syntax.calls),
        keep_stop_(options.keep_stop),
        stop_tokens_(request.stop_tokens),
        usage_{.prompt_tokens = std::ssize(request.prompt)} {
    std::ranges::copy(model.info().end_tokens, std::back_inserter(stop_tokens_));
    if (model.tokenizer() == nullptr) return;
    std::span<const TokenId> context;
    // A format has matched the first token's space, which a new text would drop.
    const bool has_format = request.constraint && options.syntax.calls == nullptr;
    if (options.continues_prompt || has_format) context = request.prompt;
    text_.emplace(*model.tokenizer(), options.syntax, stop_strings, context,
                  ReplyTextOptions{.min_tokens = request.min_tokens,
                                   .keep_stop_string = options.keep_stop,
                                   .keep_special_tokens = options.keep_special_tokens});
  }

  const Usage& usage() const { return usage_; }
  bool finished() const { return finished_; }

  // Usually one piece. Tokens after the text's end are dropped, so a reply does not depend on how
  // soon a cancel arrives.
  std::vector<ReplyPiece> advance(Event event) {
    usage_.cached_tokens = std::max<int64_t>(usage_.cached_tokens, event.cached_tokens);
    move_to_end(event.prompt, scored_prompt_);
    if (event.generated.empty() && !event.finish) return {};

    pieces_.push_back({.prompt = std::exchange(scored_prompt_, {}),
                       .scheduled = event.scheduled,
                       .weight_version = event.weight_version});
    std::optional<TokenId> stop_token;
    for (ScoredToken& scored : event.generated) {
      if (event.finish == FinishReason::kStop && &scored == &event.generated.back() &&
          std::ranges::count(stop_tokens_, scored.token) > 0) {
        stop_token = scored.token;
      }
      add_token(std::move(scored), stop_token && !keep_stop_);
      if (text_ended()) break;
    }
    if (event.finish || text_ended()) finish(event.finish, stop_token);
    return std::exchange(pieces_, {});
  }

 private:
  bool text_ended() const { return text_ && text_->ended(); }

  void add_token(ScoredToken scored, bool without_text) {
    std::string characters;
    if (text_) {
      const bool was_reasoning = text_->in_reasoning();
      add_parts(without_text ? text_->add_without_text(scored.token) : text_->add(scored.token));
      if (!without_text && (was_reasoning || text_->in_reasoning())) ++usage_.reasoning_tokens;
      characters = text_->last_characters();
    }
    ++usage_.generated_tokens;
    pieces_.back().generated.push_back(std::move(scored));
    pieces_.back().token_texts.push_back(std::move(characters));
  }

  void add_parts(const std::vector<ReplyPart>& parts) {
    using enum ReplyPart::Kind;
    for (const ReplyPart& part : parts) {
      const bool has_calls = !pieces_.back().tool_calls.empty();
      if ((part.kind == kText && has_calls) ||
          (part.kind == kReasoning && (has_calls || !pieces_.back().text.empty()))) {
        pieces_.push_back({.scheduled = pieces_.back().scheduled});
      }
      ReplyPiece& piece = pieces_.back();
      if (part.kind == kReasoning) piece.reasoning += part.text;
      if (part.kind == kText) piece.text += part.text;
      if (part.kind == kCall)
        piece.tool_calls.push_back({calls_++, new_call_id(*format_), part.text});
      if (part.kind == kArguments) {
        add_delta({.index = calls_ - 1, .arguments = part.text}, piece.tool_calls);
      }
    }
  }

  void finish(std::optional<FinishReason> reason, std::optional<TokenId> stop_token) {
    if (text_) {
      const std::vector<ReplyPart> rest = text_->finish();
      std::vector<std::string>& texts = pieces_.back().token_texts;
      if (!texts.empty() && !stop_token) texts.back() += text_->last_characters();
      add_parts(rest);
    }
    ReplyPiece& last = pieces_.back();
    last.finish = text_ended() ? FinishReason::kStop : reason;
    if (text_) last.stop_string = text_->stop_string();
    if (!text_ended()) last.stop_token = stop_token;
    last.called_tools = last.finish == FinishReason::kStop && text_ && text_->called_tools();
    finished_ = true;
  }

  std::optional<ReplyReader> text_;  // With a tokenizer.
  const ToolFormat* format_;
  bool keep_stop_;
  std::vector<TokenId> stop_tokens_;
  Usage usage_;
  std::vector<ScoredToken> scored_prompt_;  // Until the first piece.
  std::vector<ReplyPiece> pieces_;          // During advance().
  int calls_ = 0;
  bool finished_ = false;
};

Replies::Replies(Engine& engine, size_t samples, Listener listener)
    : engine_(engine), samples_(samples), listener_(std::move(listener)) {}

Replies::~Replies() = default;

std::shared_ptr<Replies> Replies::start(TextEngine& model, const std::vector<Request>& requests,
                                        const ReplyOptions& options, const Post& post,
                                        Listener listener) {
  auto self = std::make_shared<Replies>(model.engine(), options.samples, std::move(listener));
  const Request& first = requests.at(0);
  check_shared_filters(model, first, requests.size() * options.samples);
  const StopStrings stop_strings(first.stop_strings);  // For all the requests.
  std::vector<Engine::Submission> submissions;
  for (Request request : requests) {
    request.stop_strings.clear();  // The engine never reads them.
    for (int sample = 0; sample < options.samples; ++sample) {
      EventSink sink = [self, post, index = self->replies_.size()](Event event) {
        post([self, index, event = std::move(event)]() mutable {
          self->receive(index, std::move(event));
        });
      };
      submissions.push_back({request, std::move(sink)});
      submissions.back().request.sampling.seed += sample;
      self->replies_.emplace_back(model, request, stop_strings, options);
    }
  }
  self->ids_ = model.engine().submit(std::move(submissions));
  return self;
}

void Replies::cancel() {
  for (const RequestId id : ids_) engine_.cancel(id);
}

bool Replies::finished() const { return finished_ == replies_.size(); }

Usage Replies::usage() const {
  Usage total;
  for (size_t i = 0; i < replies_.size(); ++i) {
    const Usage& usage = replies_[i].usage();
    total.generated_tokens += usage.generated_tokens;
    total.reasoning_tokens += usage.reasoning_tokens;
    if (i % samples_ != 0) continue;
    total.prompt_tokens += usage.prompt_tokens;
    total.cached_tokens += usage.cached_tokens;
  }
  return total;
}

void Replies::receive(size_t index, Event event) {
  Reply& reply = replies_[index];
  if (reply.finished()) return;
  if (event.finish == FinishReason::kError) {
    if (event.request_at_fault) throw InputError("{}", event.error);
    if (event.unavailable) throw UnavailableError("{}", event.error);
    throw Error("{}", event.error);
  }
  const bool running = !event.finish;
  for (ReplyPiece& piece : reply.advance(std::move(event))) {
    if (piece.finish) {
      if (running) engine_.cancel(ids_[index]);
      ++finished_;
    }
    listener_(*this, index, std::move(piece));
  }
}

}  // namespace warploom

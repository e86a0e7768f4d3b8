#include "server/openai/answer.h"

#include <algorithm>
#include <ctime>

#include "base/random_id.h"
#include "server/generation.h"
#include "server/openai/kv_transfer.h"

namespace warploom::openai {
namespace {

JsonText usage_json(const Usage& usage) {
  return JsonText::object(
      {{"prompt_tokens", usage.prompt_tokens},
       {"completion_tokens", usage.generated_tokens},
       {"total_tokens", usage.prompt_tokens + usage.generated_tokens},
       {"prompt_tokens_details", JsonText::object({{"cached_tokens", usage.cached_tokens}})},
       {"completion_tokens_details",
        JsonText::object({{"reasoning_tokens", usage.reasoning_tokens}})}});
}

class Answer {
 public:
  Answer(const Call& call, const Generation& generation, const Logprobs& logprobs,
         AnswerShape shape)
      : exchange_(call.exchange),
        shape_(std::move(shape)),
        logprobs_(logprobs),
        // The router would put their count of entries before the decode server's own logprobs.
        scores_prompt_(logprobs.of_prompt() && !offers_pages(generation)),
        samples_(generation.options.samples),
        stop_tokens_(generation.requests.front().stop_tokens),
        stream_(call.body["stream"].boolean(false)),
        usage_in_each_(call.body["stream_options"]["continuous_usage_stats"].boolean(false)),
        usage_at_end_(call.body["stream_options"]["include_usage"].boolean(false)),
        head_(JsonText::object({{"id", random_id(shape_.id_prefix)},
                                {"object", stream_ ? shape_.chunk_object : shape_.object},
                                {"created", std::time(nullptr)},
                                {"model", call.model_name()}})),
        begun_(generation.requests.size() * samples_),
        whole_(stream_ ? 0 : begun_.size()) {
    if (!stream_ && (usage_in_each_ || usage_at_end_)) {
      throw FieldError("stream_options", "stream_options needs stream to be true");
    }
    add_kv_transfer(generation, head_);
    if (!call.body["return_token_ids"].boolean(false)) return;
    for (const Request& request : generation.requests) {
      prompt_ids_.push_back(JsonText::list_of(request.prompt));
    }
  }

  void start() {
    if (stream_) exchange_->begin_events();
  }

  void add(const Replies& replies, size_t index, ReplyPiece piece) {
    if (!std::exchange(has_version_, true)) {
      head_.add("metadata", JsonText::object({{"weight_version", piece.weight_version}}));
    }
    if (stream_) {
      stream(replies, index, piece);
      return;
    }
    whole_[index].append(std::move(piece));
    if (!replies.finished()) return;
    JsonText choices = JsonText::list();
    for (size_t i = 0; i < whole_.size(); ++i) choices.push(choice_json(i, whole_[i]));
    head_.add("choices", choices).add("usage", usage_json(replies.usage()));
    if (!shape_.prompt_in_choice) add_prompt(head_, 0, whole_.front());
    exchange_->respond(head_.text());
  }

 private:
  void stream(const Replies& replies, size_t index, const ReplyPiece& piece) {
    // OpenAI's client needs the choices to appear in order. They open no sooner than a token is
    // there, since benchmarks take the first chunk for the first token.
    for (; shape_.opening_delta && opened_ <= index; ++opened_) {
      JsonText opening = chunk(replies, JsonText::object({{"index", opened_},
                                                          {"delta", *shape_.opening_delta},
                                                          {"logprobs", JsonText()},
                                                          {"finish_reason", JsonText()}}));
      if (opened_ == 0) add_prompt(opening, index, piece);
      exchange_->send_event(opening.text());
    }
    exchange_->send_event(chunk(replies, choice_json(index, piece)).text());
    if (!replies.finished()) return;
    if (usage_at_end_) {
      head_.add("choices", JsonText::list()).add("usage", usage_json(replies.usage()));
      exchange_->send_event(head_.text());
    }
    exchange_->send_event("[DONE]");
    exchange_->end_events();
  }

  JsonText chunk(const Replies& replies, const JsonText& choice) const {
    JsonText chunk = head_;
    chunk.add("choices", JsonText::list().push(choice));
    if (usage_in_each_ || usage_at_end_) {
      chunk.add("usage", usage_in_each_ ? usage_json(replies.usage()) : JsonText());
    }
    return chunk;
  }

  JsonText choice_json(size_t index, const ReplyPiece& piece) {
    const bool first = !begun_[index];
    begun_[index] = true;
    JsonText choice = JsonText::object({{"index", index}});
    shape_.write_choice(choice, index, piece, first);
    choice.add("finish_reason", finish_reason(piece));
    if (piece.finish) choice.add("stop_reason", stop_reason(piece));
    if (!prompt_ids_.empty()) {
      JsonText ids = JsonText::list();
      for (const ScoredToken& scored : piece.generated) ids.push(scored.token);
      choice.add("token_ids", ids);
    }
    if (first && shape_.prompt_in_choice) add_prompt(choice, index, piece);
    return choice;
  }

  void add_prompt(JsonText& to, size_t index, const ReplyPiece& first_piece) const {
    if (!prompt_ids_.empty()) to.add("prompt_token_ids", prompt_ids_[index / samples_]);
    if (scores_prompt_) {
      to.add("prompt_logprobs", logprobs_.prompt_entries(first_piece.prompt));
    }
  }

  JsonText finish_reason(const ReplyPiece& piece) const {
    if (!piece.finish) return {};
    if (piece.finish == FinishReason::kLength) return "length";
    if (piece.finish == FinishReason::kCancelled) return "abort";
    return piece.called_tools ? shape_.finish_with_calls : "stop";
  }

  // Null for an end token of the model's own.
  JsonText stop_reason(const ReplyPiece& piece) const {
    if (piece.stop_string) return *piece.stop_string;
    if (piece.stop_token && std::ranges::count(stop_tokens_, *piece.stop_token) > 0) {
      return *piece.stop_token;
    }
    return {};
  }

  std::shared_ptr<Exchange> exchange_;
  AnswerShape shape_;
  Logprobs logprobs_;
  bool scores_prompt_;
  size_t samples_;
  std::vector<TokenId> stop_tokens_;
  bool stream_;
  bool usage_in_each_;
  bool usage_at_end_;
  JsonText head_;  // What every chunk repeats.
  bool has_version_ = false;
  std::vector<JsonText> prompt_ids_;  // For each prompt, with return_token_ids.
  std::vector<bool> begun_;           // For each choice.
  std::vector<ReplyPiece> whole_;     // For each choice, unless streamed.
  size_t opened_ = 0;
};

}  // namespace

void answer(const Call& call, Generation generation, const Logprobs& logprobs, AnswerShape shape) {
  if (!call.body["stream"].boolean(false)) check_answer_size(generation);
  const auto writer = std::make_shared<Answer>(call, generation, logprobs, std::move(shape));
  generation.on_start = [writer] { writer->start(); };
  generation.on_piece = [writer](const Replies& replies, size_t index, ReplyPiece piece) {
    writer->add(replies, index, std::move(piece));
  };
  call.start(std::move(generation));
}

}  // namespace warploom::openai

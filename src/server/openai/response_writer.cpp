#include "server/openai/response_writer.h"

#include <utility>

#include "base/random_id.h"

namespace warploom::openai {
namespace {

constexpr std::string_view kInProgress = "in_progress";
constexpr std::string_view kCompleted = "completed";
constexpr std::string_view kIncomplete = "incomplete";

struct Names {
  std::string_view id_prefix;
  std::string_view delta_event;
  std::string_view done_event;
};

// By ResponseWriter::Kind.
constexpr Names kNames[] = {
    {"rs_", "response.reasoning_text.delta", "response.reasoning_text.done"},
    {"msg_", "response.output_text.delta", "response.output_text.done"},
    {"fc_", "response.function_call_arguments.delta", "response.function_call_arguments.done"},
};

const Names& names(auto kind) { return kNames[static_cast<int>(kind)]; }

JsonText usage_json(const Usage& usage) {
  return JsonText::object(
      {{"input_tokens", usage.prompt_tokens},
       {"input_tokens_details",
        JsonText::object({{"cached_tokens", usage.cached_tokens}, {"cache_write_tokens", 0}})},
       {"output_tokens", usage.generated_tokens},
       {"output_tokens_details", JsonText::object({{"reasoning_tokens", usage.reasoning_tokens}})},
       {"total_tokens", usage.prompt_tokens + usage.generated_tokens}});
}

}  // namespace

ResponseWriter::ResponseWriter(std::shared_ptr<Exchange> exchange, bool stream, JsonText head,
                               const Logprobs& logprobs)
    : exchange_(std::move(exchange)),
      stream_(stream),
      head_(std::move(head)),
      logprobs_(logprobs) {}

void ResponseWriter::start() {
  if (!stream_) return;
  exchange_->begin_events();
  JsonText response = head_;
  response.add("status", kInProgress).add("output", JsonText::list());
  response.add("incomplete_details", JsonText()).add("usage", JsonText());
  send("response.created", JsonText::object({{"response", response}}));
  send("response.in_progress", JsonText::object({{"response", response}}));
}

void ResponseWriter::add(const Replies& replies, ReplyPiece piece) {
  if (logprobs_.of_reply()) {
    if (piece.stop_token && !piece.generated.empty()) piece.generated.pop_back();
    for (ScoredToken& scored : piece.generated) unplaced_.push_back(std::move(scored));
  }
  if (!piece.reasoning.empty()) extend(Kind::kReasoning, piece.reasoning);
  if (!piece.text.empty()) extend(Kind::kMessage, piece.text);
  for (ToolCallDelta& call : piece.tool_calls) {
    if (!call.id.empty()) open(Kind::kCall, std::move(call.id), std::move(call.name));
    if (!call.arguments.empty()) extend(Kind::kCall, call.arguments);
  }
  if (piece.finish) finish(piece, replies.usage());
}

void ResponseWriter::open(Kind kind, std::string call_id, std::string name) {
  if (open_) close(kCompleted);
  open_ = Item{kind, random_id(names(kind).id_prefix), std::move(call_id), std::move(name)};
  send("response.output_item.added",
       JsonText::object({{"output_index", closed_count_}, {"item", item_json(kInProgress)}}));
  if (kind != Kind::kCall) send("response.content_part.added", place().add("part", part_json()));
}

void ResponseWriter::extend(Kind kind, const std::string& text) {
  if (!open_ || open_->kind != kind) open(kind);
  open_->text += text;
  std::vector<ScoredToken> scores = std::exchange(unplaced_, {});
  if (stream_) {
    JsonText event = place().add("delta", text);
    if (kind == Kind::kMessage) event.add("logprobs", logprobs_.chat_entries(scores));
    send(names(kind).delta_event, std::move(event));
  }
  for (ScoredToken& scored : scores) open_->scores.push_back(std::move(scored));
}

void ResponseWriter::close(std::string_view status) {
  const Item& item = *open_;
  JsonText done = place().add(item.kind == Kind::kCall ? "arguments" : "text", item.text);
  if (item.kind == Kind::kCall) done.add("name", item.name);
  if (item.kind == Kind::kMessage) done.add("logprobs", logprobs_.chat_entries(item.scores));
  send(names(item.kind).done_event, std::move(done));
  if (item.kind != Kind::kCall)
    send("response.content_part.done", place().add("part", part_json()));

  const JsonText json = item_json(status);
  send("response.output_item.done",
       JsonText::object({{"output_index", closed_count_}, {"item", json}}));
  closed_.push(json);
  ++closed_count_;
  open_.reset();
}

void ResponseWriter::finish(const ReplyPiece& last, const Usage& usage) {
  const std::string_view status = last.finish == FinishReason::kStop ? kCompleted : kIncomplete;
  if (!open_) open(Kind::kMessage);  // Clients expect at least one item.
  close(status);
  const bool too_long = last.finish == FinishReason::kLength;
  head_.add("status", status).add("output", closed_).add("usage", usage_json(usage));
  head_.add("incomplete_details",
            too_long ? JsonText::object({{"reason", "max_output_tokens"}}) : JsonText());
  if (!stream_) {
    exchange_->respond(head_.text());
    return;
  }
  send(fmt::format("response.{}", status), JsonText::object({{"response", head_}}));
  exchange_->end_events();
}

JsonText ResponseWriter::item_json(std::string_view status) const {
  JsonText item = JsonText::object({{"id", open_->id}, {"status", status}});
  if (open_->kind == Kind::kCall) {
    item.add("type", "function_call").add("call_id", open_->call_id);
    return item.add("name", open_->name).add("arguments", open_->text);
  }
  if (open_->kind == Kind::kMessage) {
    item.add("type", "message").add("role", "assistant");
  } else {
    item.add("type", "reasoning").add("summary", JsonText::list());
  }
  JsonText content = JsonText::list();
  if (status != kInProgress) content.push(part_json());
  return item.add("content", content);
}

JsonText ResponseWriter::part_json() const {
  if (open_->kind == Kind::kReasoning) {
    return JsonText::object({{"type", "reasoning_text"}, {"text", open_->text}});
  }
  return JsonText::object({{"type", "output_text"},
                           {"text", open_->text},
                           {"annotations", JsonText::list()},
                           {"logprobs", logprobs_.chat_entries(open_->scores)}});
}

JsonText ResponseWriter::place() const {
  JsonText place = JsonText::object({{"item_id", open_->id}, {"output_index", closed_count_}});
  if (open_->kind != Kind::kCall) place.add("content_index", 0);
  return place;
}

void ResponseWriter::send(std::string_view type, JsonText event) {
  if (!stream_) return;
  event.add("type", type).add("sequence_number", events_++);
  exchange_->send_named_event(type, event.text());
}

}  // namespace warploom::openai

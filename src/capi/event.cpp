#include "capi/event.h"

#include <utility>

namespace warploom::capi {
namespace {

int32_t finish_reason_of(const EventContent& content) {
  const ReplyPiece& piece = content.piece;
  if (content.error) return WARPLOOM_FINISH_ERROR;
  if (!piece.finish) return WARPLOOM_FINISH_NONE;
  if (piece.finish == FinishReason::kLength) return WARPLOOM_FINISH_LENGTH;
  if (piece.finish == FinishReason::kCancelled) {
    return content.past_deadline ? WARPLOOM_FINISH_DEADLINE : WARPLOOM_FINISH_CANCELLED;
  }
  return piece.called_tools ? WARPLOOM_FINISH_TOOL_CALLS : WARPLOOM_FINISH_STOP;
}

}  // namespace

OwnedEvent::OwnedEvent(EventContent content) : warploom_event{}, content_(std::move(content)) {
  const ReplyPiece& piece = content_.piece;
  for (const ScoredToken& scored : piece.generated) tokens_.push_back(scored.token);
  for (const ToolCallDelta& call : piece.tool_calls) {
    calls_.push_back({call.index, call.id.c_str(), call.name.c_str(), call.arguments.c_str()});
  }
  scores_.reserve(piece.generated.size() + piece.prompt.size());  // So that none moves.
  static_cast<warploom_event&>(*this) = {
      .struct_size = sizeof(warploom_event),
      .request_id = content_.id,
      .user_data = content_.user_data,
      .finish_reason = finish_reason_of(content_),
      .stop_token = piece.stop_token.value_or(-1),
      .stop_string = piece.stop_string ? piece.stop_string->c_str() : "",
      .error = content_.error.get(),
      .tokens = tokens_.data(),
      .token_count = tokens_.size(),
      .scores = content_.scores ? keep_scores(piece.generated) : nullptr,
      .text = piece.text.c_str(),
      .text_size = piece.text.size(),
      .reasoning = piece.reasoning.c_str(),
      .reasoning_size = piece.reasoning.size(),
      .tool_calls = calls_.data(),
      .tool_call_count = calls_.size(),
      .prompt_tokens = content_.prompt.data(),
      .prompt_token_count = content_.prompt.size(),
      .prompt_scores = keep_scores(piece.prompt),
      .prompt_score_count = piece.prompt.size(),
      .total_prompt_tokens = content_.usage.prompt_tokens,
      .total_cached_tokens = content_.usage.cached_tokens,
      .total_generated_tokens = content_.usage.generated_tokens,
      .total_reasoning_tokens = content_.usage.reasoning_tokens,
      .weight_version = piece.weight_version.c_str()};
}

const warploom_token_score* OwnedEvent::keep_scores(const std::vector<ScoredToken>& scored) {
  for (const ScoredToken& one : scored) {
    std::vector<warploom_token_logprob>& top = tops_.emplace_back();
    for (const auto& [token, logprob] : one.top) top.push_back({token, logprob});
    scores_.push_back({one.token, one.logprob, one.rank, top.data(), top.size()});
  }
  return scored.empty() ? nullptr : &scores_[scores_.size() - scored.size()];
}

}  // namespace warploom::capi

#pragma once

#include <memory>
#include <vector>

#include "engine/replies.h"
#include "warploom/warploom.h"

namespace warploom::capi {

struct FreeError {
  void operator()(warploom_error* error) const { warploom_error_free(error); }
};
using OwnedError = std::unique_ptr<warploom_error, FreeError>;

struct EventContent {
  uint64_t id = 0;
  void* user_data = nullptr;
  ReplyPiece piece;
  std::vector<TokenId> prompt;
  Usage usage;
  bool scores = false;
  bool past_deadline = false;  // That is why it was cancelled, if it was.
  OwnedError error;
};

// A warploom_event with all that it points to.
class OwnedEvent : public warploom_event {
 public:
  explicit OwnedEvent(EventContent content);
  OwnedEvent(const OwnedEvent&) = delete;
  OwnedEvent& operator=(const OwnedEvent&) = delete;

  bool is_final() const { return finish_reason != WARPLOOM_FINISH_NONE; }

 private:
  // Returns the first of them, or null if there are none.
  const warploom_token_score* keep_scores(const std::vector<ScoredToken>& scored);

  EventContent content_;
  std::vector<TokenId> tokens_;
  std::vector<warploom_token_score> scores_;
  std::vector<std::vector<warploom_token_logprob>> tops_;
  std::vector<warploom_tool_call> calls_;
};

}  // namespace warploom::capi

// Reads a warploom_request.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <vector>

#include "capi/caller_mask.h"
#include "engine/replies.h"
#include "warploom/warploom.h"

namespace warploom::capi {

using Clock = std::chrono::steady_clock;

// A request, with how its caller wants the reply.
struct Order {
  Request request;
  ReplyOptions reply;
  std::shared_ptr<CallerMask> mask;  // If that is the request's constraint.
  std::optional<Clock::time_point> deadline;
  bool stream = true;
  bool scores = false;  // Of the generated tokens.
  void* user_data = nullptr;
};

Clock::time_point from_now(int64_t milliseconds);  // Never overflows.

warploom_request default_request(const TextEngine& model);
Order read_order(const TextEngine& model, const warploom_request* request);  // Throws InputError.

}  // namespace warploom::capi
